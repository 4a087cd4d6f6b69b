//! Writes the caller's side: a handle, an actor's `spawn` function, and its entry in the registry.

use proc_macro2::{Ident, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::Visibility;
use syn::ext::IdentExt;
use syn::spanned::Spanned;

use crate::dispatch::{dispatch, handle_of, serves};
use crate::model::{Actor, Batch, Method, Parameter};
use crate::options::Lane;

pub fn actor(actor: &Actor) -> TokenStream {
    let (ty, own) = (&actor.ty, format_ident!("{}Handle", actor.name));
    let (spawn, dispatch) = (spawn(actor, &own), dispatch(actor));
    let interfaces = actor.traits.iter().map(handle_of);
    let items = quote! {
        impl #ty { #spawn }

        #dispatch

        #(impl ::core::convert::From<#own> for #interfaces {
            fn from(handle: #own) -> Self { ::stayput::ActorHandle::__from_raw(handle.0) }
        })*
    };
    handle(actor, &syn::parse_quote!(pub), items)
}

pub fn interface(interface: &Actor, vis: &Visibility) -> TokenStream {
    handle(interface, vis, serves(interface))
}

/// The handle's type, and `items` where its spec is in scope.
fn handle(actor: &Actor, vis: &Visibility, items: TokenStream) -> TokenStream {
    let (name, spec) = (&actor.name, spec(actor));
    let handle = format_ident!("{name}Handle");
    let doc = format!(
        "A handle to a `{name}` actor. Each method sends a call, and returns a ref to its result."
    );
    let calls = (0u32..).zip(&actor.methods).map(|(number, method)| call(number, method));
    let checks = actor.methods.iter().map(check_not_aliased_result);
    quote! {
        #[doc = #doc]
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        #vis struct #handle(::stayput::__generated::RawHandle);

        const _: () = {
            use ::stayput::__generated as __rt;

            #spec
            #(#checks)*
            #items

            #[allow(dead_code, clippy::too_many_arguments, clippy::wrong_self_convention, clippy::len_without_is_empty)]
            impl #handle { #(#calls)* }

            impl ::stayput::ActorHandle for #handle {
                fn __spec() -> &'static __rt::ActorSpec { &__SPEC }
                fn __from_raw(raw: __rt::RawHandle) -> Self { Self(raw) }
                fn __raw(&self) -> &__rt::RawHandle { &self.0 }
            }

            impl __rt::serde::Serialize for #handle {
                fn serialize<__S: __rt::serde::Serializer>(&self, to: __S) -> ::core::result::Result<__S::Ok, __S::Error> {
                    __rt::serde::Serialize::serialize(&self.0, to)
                }
            }

            impl<'de> __rt::serde::Deserialize<'de> for #handle {
                fn deserialize<__D: __rt::serde::Deserializer<'de>>(from: __D) -> ::core::result::Result<Self, __D::Error> {
                    __rt::serde::Deserialize::deserialize(from).map(Self)
                }
            }
        };
    }
}

pub fn spec(actor: &Actor) -> TokenStream {
    let Actor { ty, name, .. } = actor;
    let lanes = actor.lanes.iter().enumerate().map(|(position, Lane { name, limit, threads, ordered })| {
        // Only a method that blocks its thread needs one for each call.
        let blocks = actor.methods.iter().any(|method| method.lane == position && !method.is_async);
        let threads = threads.unwrap_or(if blocks { *limit } else { 1 });
        quote!(__rt::LaneSpec { name: #name, limit: #limit, threads: #threads, ordered: #ordered })
    });
    let methods = actor.methods.iter().map(|method| {
        let Method { name, lane, exclusive, transport, retries, rebuilds, batch, .. } = method;
        let (name, signature) = (name.unraw().to_string(), method.signature());
        // Another method may have its name where this one is left out.
        let cfgs = &method.cfgs;
        let [name, signature] = [name, signature].map(|text| match cfgs.is_empty() {
            true => quote!(#text),
            false => {
                quote!(match () { #(#cfgs)* () => #text, #[allow(unreachable_patterns)] () => "" })
            }
        });
        let transport = option(transport.as_ref().map(|name| quote!(#name)));
        let batch = option(batch.as_ref().map(|Batch { limit, wait_ms, .. }| {
            quote!((#limit, ::core::time::Duration::from_millis(#wait_ms)))
        }));
        quote!(__rt::MethodSpec {
            name: #name, signature: #signature, lane: #lane, exclusive: #exclusive,
            transport: #transport, retries: #retries, rebuilds: #rebuilds, batch: #batch,
        })
    });
    let (name, has_stop_hook) = (name.unraw().to_string(), actor.on_stop.is_some());
    let interfaces = actor.traits.iter().map(handle_of);
    // FNV-1a, which is the same under every compiler.
    let constructor_id = (actor.constructor.iter().flat_map(|new| new.signature().into_bytes()))
        .fold(0x811c_9dc5, |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    let register = ty.as_ref().map(|ty| {
        quote!(__rt::register!(
            STAYPUT_ACTORS,
            __rt::ActorType,
            __rt::ActorType { spec: &__SPEC, construct: &__rt::construct::<#ty> }
        );)
    });
    quote! {
        static __SPEC: __rt::ActorSpec = __rt::ActorSpec {
            key: ::core::concat!(::core::module_path!(), "::", #name, "@", ::core::line!()),
            name: #name,
            constructor_id: #constructor_id,
            lanes: &[#(#lanes),*],
            methods: &[#(#methods),*],
            interfaces: &[#(<#interfaces as ::stayput::ActorHandle>::__spec),*],
            has_stop_hook: #has_stop_hook,
        };
        #register
    }
}

fn option(value: Option<TokenStream>) -> TokenStream {
    value.map_or(
        quote!(::core::option::Option::None),
        |it| quote!(::core::option::Option::Some(#it)),
    )
}

/// The parameters of a function that sends a call, and the expression that encodes them.
pub fn sending(parameters: &[Parameter]) -> (TokenStream, TokenStream) {
    let names: Vec<_> = parameters.iter().map(|parameter| &parameter.name).collect();
    let types: Vec<_> = parameters.iter().map(|parameter| &parameter.owned).collect();
    (
        quote!(#(#names: impl ::stayput::Arg<#types>),*),
        quote!(<__rt::Arguments as ::core::default::Default>::default() #(.with::<#types>(#names))*),
    )
}

fn spawn(actor: &Actor, handle: &Ident) -> TokenStream {
    let (parameters, arguments) =
        sending(actor.constructor.as_ref().map_or(&[], |new| &new.parameters));
    let vis = actor.constructor.as_ref().map_or(quote!(pub), |Method { vis, .. }| quote!(#vis));
    quote! {
        /// Starts this actor in a process of its own. The arguments go to its constructor.
        #[allow(dead_code, clippy::too_many_arguments)]
        #vis fn spawn(#parameters) -> ::stayput::Spawn<#handle> {
            __rt::spawn(#arguments)
        }
    }
}

/// The type that a method's caller gets.
pub fn value(Method { output, fallible, .. }: &Method) -> TokenStream {
    match fallible {
        true => quote_spanned!(output.span()=> <#output as __rt::Fallible>::Value),
        false => quote!(#output),
    }
}

fn call(number: u32, method: &Method) -> TokenStream {
    let Method { name, vis, docs, cfgs, .. } = method;
    let (parameters, arguments) = sending(&method.parameters);
    let value = value(method);
    if let Some(Parameter { name: out, owned, .. }) =
        method.parameters.iter().find(|it| it.is_yield())
    {
        let others = method.parameters.iter().filter(|parameter| !parameter.is_yield());
        let others =
            others.map(|Parameter { name, owned, .. }| quote!(#name: impl ::stayput::Arg<#owned>));
        let call = quote_spanned!(method.output.span()=> call::<#value>);
        return quote! {
            #(#docs)*
            #(#cfgs)*
            #vis fn #name(&self, #(#others),*) -> ::stayput::RefStream<<#owned as __rt::Yields>::Item> {
                self.0.stream(|#out| self.0.#call(&__SPEC, #number, #arguments))
            }
        };
    }
    quote! {
        #(#docs)*
        #(#cfgs)*
        #vis fn #name(&self, #parameters) -> ::stayput::ObjectRef<#value> {
            self.0.call(&__SPEC, #number, #arguments)
        }
    }
}

pub fn check_not_aliased_result(Method { output, fallible, cfgs, .. }: &Method) -> TokenStream {
    if *fallible {
        return TokenStream::new();
    }
    let check = quote_spanned! {output.span()=>
        ::core::assert!(
            !<__rt::Probe<#output>>::IS_RESULT,
            "write this type as `Result<..>`, so that its error reaches the caller as an error"
        )
    };
    quote! {
        #(#cfgs)*
        const _: () = {
            #[allow(unused_imports)]
            use __rt::NotResult as _;
            #check;
        };
    }
}
