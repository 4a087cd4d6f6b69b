//! The attribute macros of Stayput. Use them through the `stayput` crate, which documents them.

mod dispatch;
mod entry;
mod expand;
mod model;
mod options;
mod task;
#[cfg(test)]
mod tests;

use proc_macro::TokenStream;
use syn::parse_macro_input;

/// Makes an actor of the type of an `impl` block.
#[proc_macro_attribute]
pub fn actor(options: TokenStream, item: TokenStream) -> TokenStream {
    let mut block = parse_macro_input!(item as syn::ItemImpl);
    let added = match model::Actor::parse(options.into(), &mut block) {
        Ok(actor) => expand::actor(&actor),
        Err(error) => error.into_compile_error(),
    };
    // The block stays after an error too, so that the error is the only one.
    quote::quote!(#block #added).into()
}

/// Makes a trait the interface of actors.
#[proc_macro_attribute]
pub fn interface(options: TokenStream, item: TokenStream) -> TokenStream {
    let mut item = parse_macro_input!(item as syn::ItemTrait);
    let added = match model::Actor::parse_trait(options.into(), &mut item) {
        Ok(interface) => expand::interface(&interface, &item.vis),
        Err(error) => error.into_compile_error(),
    };
    // Only the actor's own thread awaits its methods, so they need not promise to be `Send`.
    quote::quote!(#[allow(async_fn_in_trait)] #item #added).into()
}

/// Makes a function callable as a task.
#[proc_macro_attribute]
pub fn task(options: TokenStream, item: TokenStream) -> TokenStream {
    let function = parse_macro_input!(item as syn::ItemFn);
    let added =
        task::expand(options.into(), &function).unwrap_or_else(syn::Error::into_compile_error);
    quote::quote!(#function #added).into()
}

/// Runs an async `main` as the driver of a cluster: its own, or the one at `STAYPUT_ADDRESS`.
#[proc_macro_attribute]
pub fn main(options: TokenStream, item: TokenStream) -> TokenStream {
    entry::expand(options.into(), parse_macro_input!(item), entry::Kind::Main).into()
}

/// Runs an async test on a local cluster of its own.
#[proc_macro_attribute]
pub fn test(options: TokenStream, item: TokenStream) -> TokenStream {
    entry::expand(options.into(), parse_macro_input!(item), entry::Kind::Test).into()
}
