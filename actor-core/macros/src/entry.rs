//! Expands `#[stayput::main]` and `#[stayput::test]`.

use proc_macro2::TokenStream;
use quote::quote;
use syn::{Error, ItemFn};

pub enum Kind {
    Main,
    Test,
}

pub fn expand(options: TokenStream, function: ItemFn, kind: Kind) -> TokenStream {
    let ItemFn { attrs, vis, sig, block } = function;
    let (name, output) = (&sig.ident, &sig.output);
    let fault = if !options.is_empty() {
        Some(Error::new_spanned(options, "this attribute takes no options"))
    } else if sig.asyncness.is_none() {
        Some(Error::new_spanned(sig.fn_token, "this function must be async"))
    } else if !sig.inputs.is_empty() || !sig.generics.params.is_empty() {
        Some(Error::new_spanned(&sig, "this function must have no parameters"))
    } else {
        None
    };
    if let Some(fault) = fault {
        let fault = fault.into_compile_error();
        return quote!(#vis fn #name() { #fault });
    }
    let (test, returned, run) = match kind {
        Kind::Main => (None, quote!(-> ::std::process::ExitCode), quote!(run_main(#name))),
        Kind::Test => (
            Some(quote!(#[::core::prelude::v1::test])),
            quote!(#output),
            quote!(run_test(::core::concat!(::core::module_path!(), "::", ::core::stringify!(#name)), #name)),
        ),
    };
    quote! {
        #test
        #(#attrs)*
        #vis fn #name() #returned {
            async fn #name() #output #block
            ::stayput::__generated::#run
        }
    }
}
