//! Writes an actor's handle, its `spawn` function and its entry in the registry.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;

use crate::model::{Actor, Method, Parameter};
use crate::options::Lane;

pub fn actor(actor: &Actor) -> TokenStream {
    let Actor { ty, name, .. } = actor;
    let handle = format_ident!("{name}Handle");
    let doc = format!(
        "A handle to a `{name}` actor. Each method sends a call, and returns a ref to its result."
    );
    let (spawn, spec, dispatch) = (spawn(actor, &handle), spec(actor), dispatch(actor));
    let calls = (0u32..).zip(&actor.methods).map(|(number, method)| call(number, method));
    let checks = actor.methods.iter().map(check_not_aliased_result);
    quote! {
        #[doc = #doc]
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        pub struct #handle(::stayput::__generated::RawHandle);

        const _: () = {
            use ::stayput::__generated as __rt;

            #spec
            #(#checks)*

            impl #ty { #spawn }

            #[allow(dead_code, clippy::too_many_arguments, clippy::wrong_self_convention, clippy::len_without_is_empty)]
            impl #handle { #(#calls)* }

            #dispatch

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
    let methods = actor.methods.iter().map(
        |Method { name, lane, exclusive, transport, retries, rebuilds, .. }| {
            let transport = match transport {
                Some(name) => quote!(::core::option::Option::Some(#name)),
                None => quote!(::core::option::Option::None),
            };
            let name = name.unraw().to_string();
            quote!(__rt::MethodSpec {
                name: #name, lane: #lane, exclusive: #exclusive, transport: #transport,
                retries: #retries, rebuilds: #rebuilds,
            })
        },
    );
    let has_stop_hook = actor.on_stop.is_some();
    let host = Ident::new(if actor.lanes.len() > 1 { "shared" } else { "local" }, ty.span());
    let (name, (interface, interface_id)) =
        (name.unraw().to_string(), crate::interface::describe(actor));
    quote! {
        static __SPEC: __rt::ActorSpec = __rt::ActorSpec {
            key: ::core::concat!(::core::module_path!(), "::", #name, "@", ::core::line!()),
            name: #name,
            interface: #interface,
            interface_id: #interface_id,
            lanes: &[#(#lanes),*],
            methods: &[#(#methods),*],
            has_stop_hook: #has_stop_hook,
        };
        __rt::register!(
            STAYPUT_ACTORS,
            __rt::ActorType,
            __rt::ActorType { spec: &__SPEC, construct: &__rt::#host::<#ty> }
        );
    }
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

/// Decodes the arguments and runs the function, with `receiver` first. It yields the value.
fn invoke(method: &Method, receiver: TokenStream) -> TokenStream {
    let Method { name, output, .. } = method;
    let inputs = Ident::new("inputs", Span::mixed_site());
    let arguments = method.parameters.iter().map(|Parameter { owned, borrowed, .. }| {
        let borrow = borrowed.then(|| quote!(&));
        let take = Ident::new("take", owned.span());
        quote!(#borrow #inputs.#take::<#owned>()?)
    });
    let wait = method.is_async.then(|| quote_spanned!(output.span()=> .await));
    let call = quote_spanned!(output.span()=> Self::#name(#receiver #(#arguments),*) #wait);
    match method.fallible {
        true => quote_spanned!(output.span()=> __rt::into_value(#call)?),
        false => call,
    }
}

pub fn dispatch(actor: &Actor) -> TokenStream {
    let ty = &actor.ty;
    let [inputs, state, number] =
        ["inputs", "state", "number"].map(|name| Ident::new(name, Span::mixed_site()));
    let construct = match &actor.constructor {
        Some(new) => invoke(new, TokenStream::new()),
        None => quote_spanned!(ty.span()=> <#ty as ::core::default::Default>::default()),
    };
    let arms = (0u32..).zip(&actor.methods).map(|(number, method)| {
        let receiver =
            if method.exclusive { quote!(&mut #state.write(),) } else { quote!(&#state.read(),) };
        let (cfgs, invoke) = (&method.cfgs, invoke(method, receiver));
        let run =
            quote_spanned!(method.output.span()=> let __value = #invoke; __rt::publish(__value));
        quote!(#(#cfgs)* #number => { #run })
    });
    let made = Ident::new("made", Span::mixed_site());
    let hook = |hook: &Option<Method>, receiver| {
        hook.as_ref().map(|hook @ Method { cfgs, output, .. }| {
            let invoke = invoke(hook, receiver);
            quote_spanned!(output.span()=> #(#cfgs)* let (): () = #invoke;)
        })
    };
    let on_start = hook(&actor.on_start, quote!(&mut #made,));
    let on_stop = hook(&actor.on_stop, quote!(&mut #state.write(),));
    let construct = match on_start {
        Some(on_start) => quote!({ let mut #made: Self = #construct; #on_start #made }),
        None => construct,
    };
    quote! {
        #[allow(unused_mut, unused_variables, clippy::all)]
        impl __rt::Dispatch for #ty {
            async fn construct(mut #inputs: __rt::Inputs) -> ::core::result::Result<Self, __rt::Failure> {
                ::core::result::Result::Ok(#construct)
            }

            async fn stop(#state: &__rt::State<Self>) -> ::core::result::Result<(), __rt::Failure> {
                #on_stop
                ::core::result::Result::Ok(())
            }

            async fn dispatch(
                #state: &__rt::State<Self>,
                #number: u32,
                mut #inputs: __rt::Inputs,
            ) -> ::core::result::Result<__rt::Envelope, __rt::Failure> {
                match #number {
                    #(#arms)*
                    _ => ::core::unreachable!("both ends have one interface"),
                }
            }
        }
    }
}
