//! Writes the actor's side: what decodes a call's arguments, runs its method and publishes the result.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::Path;
use syn::spanned::Spanned;

use crate::model::{Actor, Method, Parameter};

/// A variable that the user's code cannot name.
fn own(name: &str) -> Ident {
    Ident::new(name, Span::mixed_site())
}

/// The handle of an interface, which is named after it.
pub fn handle_of(interface: &Path) -> Path {
    let mut handle = interface.clone();
    if let Some(last) = handle.segments.last_mut() {
        last.ident = format_ident!("{}Handle", last.ident);
    }
    handle
}

/// Takes a parameter's argument. A constructor's may have been stored.
fn take(parameter @ Parameter { owned, .. }: &Parameter, is_stored: bool) -> TokenStream {
    let (inputs, name) = (own("inputs"), parameter.label());
    let decode = Ident::new(if is_stored { "decode_stored" } else { "decode" }, owned.span());
    quote!(<__rt::Probe<#owned>>::take(&mut #inputs, #name, __rt::Envelope::#decode::<#owned>)?)
}

/// The value in a `Result`. Its error is returned.
fn unwrapped(result: TokenStream, span: Span) -> TokenStream {
    quote_spanned! {span=>
        (match #result {
            ::core::result::Result::Ok(__value) => __value,
            ::core::result::Result::Err(__error) => {
                let __value = __rt::Probe::of(&__error).error_value(&__error);
                return ::core::result::Result::Err(__rt::failure(__error, __value));
            }
        })
    }
}

/// Runs `owner`'s function with `receiver` first, and yields its value.
fn invoke(
    owner: &TokenStream,
    method @ Method { name, output, .. }: &Method,
    receiver: TokenStream,
    argument: impl Fn(usize, &Parameter) -> TokenStream,
) -> TokenStream {
    let arguments = method.parameters.iter().enumerate().map(|(position, parameter)| {
        let (borrow, argument) =
            (parameter.borrowed.then(|| quote!(&)), argument(position, parameter));
        quote!(#borrow #argument)
    });
    let wait = method.is_async.then(|| quote_spanned!(output.span()=> .await));
    // An error in the call's type is shown at the output's.
    let owner = owner.clone().into_iter().map(|mut token| {
        token.set_span(token.span().located_at(output.span()));
        token
    });
    let call = quote_spanned!(output.span()=> #(#owner)*::#name(#receiver #(#arguments),*) #wait);
    let fallible = method.batch.as_ref().map_or(method.fallible, |batch| batch.fallible);
    if fallible { unwrapped(call, output.span()) } else { call }
}

fn run_batch(owner: &TokenStream, method: &Method, receiver: TokenStream) -> TokenStream {
    let [inputs, batch, row, columns] = ["inputs", "batch", "row", "columns"].map(own);
    let takes = method.parameters.iter().map(|parameter| take(parameter, false));
    let positions = Vec::from_iter((0..method.parameters.len()).map(syn::Index::from));
    let lists = positions.iter().map(|_| quote!(::std::vec::Vec::new()));
    let column = |position: usize, _: &Parameter| {
        let position = &positions[position];
        quote!(#columns.#position)
    };
    let (invoke, span) = (invoke(owner, method, receiver, column), method.output.span());
    let value = if method.fallible { unwrapped(quote!(__each), span) } else { quote!(__each) };
    let publish = quote_spanned!(span=> |__each| __rt::publish(#value));
    quote! {
        let (mut #batch, mut #columns) = (#inputs.into_batch(), (#(#lists,)*));
        for #row in #batch.take(|mut #inputs| ::core::result::Result::Ok((#(#takes,)*))) {
            #(#columns.#positions.push(#row.#positions);)*
        }
        if #columns.0.is_empty() {
            return #batch.finish(::std::vec::Vec::new());
        }
        let __values = #invoke;
        #batch.finish(__values.into_iter().map(#publish).collect())
    }
}

/// The function `dispatch` for the methods of `owner`, on a `State<actor>`. `others` takes any other.
fn methods(of: &Actor, owner: TokenStream, actor: TokenStream, others: TokenStream) -> TokenStream {
    let [inputs, state, number] = ["inputs", "state", "number"].map(own);
    let arms = (0u32..).zip(&of.methods).map(|(number, method)| {
        let receiver =
            if method.exclusive { quote!(&mut #state.write(),) } else { quote!(&#state.read(),) };
        let (cfgs, span) = (&method.cfgs, method.output.span());
        let run = if method.batch.is_some() {
            run_batch(&owner, method, receiver)
        } else {
            let invoke = invoke(&owner, method, receiver, |_, parameter| take(parameter, false));
            quote_spanned!(span=> let __value = #invoke; __rt::publish(__value))
        };
        quote!(#(#cfgs)* #number => { #run })
    });
    quote! {
        async fn dispatch(
            #state: &__rt::State<#actor>,
            mut #number: u32,
            mut #inputs: __rt::Inputs,
        ) -> __rt::Returned {
            use __rt::{NotSerde as _, Take as _};
            match #number {
                #(#arms)*
                _ => { #others ::core::result::Result::Err(__rt::left_out()) }
            }
        }
    }
}

fn allow() -> TokenStream {
    quote!(#[allow(unused, clippy::all)])
}

/// For a trait's handle.
pub fn serves(interface: &Actor) -> TokenStream {
    let (name, handle) = (&interface.name, format_ident!("{}Handle", interface.name));
    let dispatch = methods(interface, quote!(<__A as #name>), quote!(__A), TokenStream::new());
    let (bounds, sharing) = match interface.lanes.len() {
        1 => (quote!(), quote!(None)),
        _ => (quote!(+ ::core::marker::Send + ::core::marker::Sync), quote!(Some(__rt::shared))),
    };
    let allow = allow();
    quote! {
        #allow
        impl<__A: #name + __rt::Dispatch #bounds> __rt::Serves<__A> for #handle {
            fn sharing() -> ::core::option::Option<__rt::Share<__A>> {
                ::core::option::Option::#sharing
            }

            #dispatch
        }
    }
}

pub fn dispatch(actor: &Actor) -> TokenStream {
    let (ty, owner) = (&actor.ty, quote!(Self));
    let [inputs, state, number, made] = ["inputs", "state", "number", "made"].map(own);
    let invoke =
        |method: &Method, receiver| invoke(&owner, method, receiver, |_, it| take(it, true));
    let construct = match &actor.constructor {
        Some(new) => invoke(new, TokenStream::new()),
        None => quote_spanned!(ty.span()=> <#ty as ::core::default::Default>::default()),
    };
    let hook = |hook: Option<&Method>, receiver| {
        hook.map(|hook: &Method| {
            let Method { cfgs, output, .. } = hook;
            let invoke = invoke(hook, receiver);
            quote_spanned!(output.span()=> #(#cfgs)* let (): () = #invoke;)
        })
    };
    let on_start = hook(actor.on_start.as_ref(), quote!(&mut #made,));
    let on_stop = hook(actor.on_stop.as_ref(), quote!(&mut #state.write(),));
    let construct = match on_start {
        Some(on_start) => quote!({ let mut #made: Self = #construct; #on_start #made }),
        None => construct,
    };

    let handles = Vec::from_iter(actor.traits.iter().map(handle_of));
    let count = actor.methods.len() as u32;
    let others = quote! {
        #number = #number.wrapping_sub(#count);
        #(
            let __count = <#handles as ::stayput::ActorHandle>::__spec().methods.len() as u32;
            if #number < __count {
                return <#handles as __rt::Serves<Self>>::dispatch(#state, #number, #inputs).await;
            }
            #number -= __count;
        )*
    };
    let (dispatch, allow) = (methods(actor, owner.clone(), owner.clone(), others), allow());
    let sharing = match actor.lanes.len() {
        1 => quote!(None #(.or(<#handles as __rt::Serves<Self>>::sharing()))*),
        _ => quote_spanned!(ty.span()=> Some(__rt::shared::<#ty>)),
    };
    quote! {
        #allow
        impl __rt::Dispatch for #ty {
            fn sharing() -> ::core::option::Option<__rt::Share<Self>> {
                ::core::option::Option::#sharing
            }

            async fn construct(mut #inputs: __rt::Inputs) -> ::core::result::Result<Self, __rt::Failure> {
                use __rt::{NotSerde as _, Take as _};
                ::core::result::Result::Ok(#construct)
            }

            async fn stop(#state: &__rt::State<Self>) -> ::core::result::Result<(), __rt::Failure> {
                use __rt::NotSerde as _;
                #on_stop
                ::core::result::Result::Ok(())
            }

            #dispatch
        }
    }
}
