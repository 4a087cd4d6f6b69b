//! Expands `#[stayput::task]`: a type with the function's name, which is an actor with one method.

use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::parse::Parser;
use syn::spanned::Spanned;
use syn::{Expr, FnArg, ItemFn, ItemImpl, Pat, Result, parse_quote};

use crate::dispatch::dispatch;
use crate::expand::{check_not_aliased_result, sending, spec, value};
use crate::model::{Actor, ONLY_METHODS_YIELD, ends_in, fault};
use crate::options::Given;

pub fn expand(options: TokenStream, ItemFn { vis, sig, .. }: &ItemFn) -> Result<TokenStream> {
    let (mut needs, mut retries) = (Vec::new(), quote!(rebuild));
    let mut given = Given::default();
    let parser = syn::meta::parser(|meta| {
        match given.add(&meta)?.as_str() {
            "retries" => {
                let count: syn::LitInt = meta.value()?.parse()?;
                retries = quote!(rebuild, retries = #count);
            }
            "cpus" | "gpus" => {
                let (option, amount): (_, Expr) = (&meta.path, meta.value()?.parse()?);
                let span = amount.span();
                needs.push(
                    quote_spanned!(span=> .#option(::core::convert::Into::<f64>::into(#amount))),
                );
            }
            _ => {
                return Err(
                    meta.error("a task's options are `cpus = N`, `gpus = N` and `retries = N`")
                );
            }
        }
        Ok(())
    });
    parser.parse2(options)?;
    if let Some(generic) = sig.generics.params.first() {
        return fault(generic, "a task cannot be generic");
    }

    let (mut names, mut types) = (Vec::new(), Vec::new());
    for (position, input) in sig.inputs.iter().enumerate() {
        let FnArg::Typed(typed) = input else {
            return fault(input, "a task is a free function; make the type an actor");
        };
        if ends_in(&typed.ty, "Yield") {
            return fault(&typed.pat, ONLY_METHODS_YIELD);
        }
        types.push(&typed.ty);
        names.push(match &*typed.pat {
            Pat::Ident(pattern) => pattern.ident.clone(),
            _ => format_ident!("argument_{position}"),
        });
    }
    let (name, output, asyncness) = (&sig.ident, &sig.output, &sig.asyncness);
    let wait = asyncness.map(|_| quote!(.await));
    // The parameters get other names, since one may hide the function's.
    let hidden: Vec<_> =
        (0..names.len()).map(|position| format_ident!("__argument_{position}")).collect();
    let mut block: ItemImpl = parse_quote! {
        impl #name {
            #[stayput(#retries)]
            #asyncness fn run(&self, #(#hidden: #types),*) #output { #name(#(#hidden),*) #wait }
        }
    };
    let mut actor = Actor::parse(TokenStream::new(), &mut block)?;
    let method = &mut actor.methods[0];
    method
        .parameters
        .iter_mut()
        .zip(&names)
        .for_each(|(parameter, name)| parameter.name = name.clone());
    let (spec, dispatch, method) = (spec(&actor), dispatch(&actor), &actor.methods[0]);
    let ((parameters, arguments), value) = (sending(&method.parameters), value(method));
    let check = check_not_aliased_result(method);
    let run = if asyncness.is_some() { quote!(run_async_task) } else { quote!(run_task) };
    let doc = format!("Runs the function `{name}` as a task.");
    Ok(quote! {
        #[doc = #doc]
        #[allow(non_camel_case_types)]
        #[derive(Default)]
        #vis struct #name {}

        #[allow(dead_code, clippy::too_many_arguments)]
        const _: () = {
            use ::stayput::__generated as __rt;

            #spec
            #check
            #block
            #dispatch

            impl #name {
                /// What the task needs unless it is told otherwise.
                #vis fn needs() -> ::stayput::Needs {
                    ::stayput::Needs::new() #(#needs)*
                }

                /// Starts the task, and returns a ref to its result.
                #vis fn call(#parameters) -> ::stayput::ObjectRef<#value> {
                    __rt::#run(&__SPEC, Self::needs(), #arguments)
                }

                /// Like `call`, with other needs.
                #vis fn call_with(__needs: ::stayput::Needs, #parameters) -> ::stayput::ObjectRef<#value> {
                    __rt::#run(&__SPEC, __needs, #arguments)
                }
            }
        };
    })
}
