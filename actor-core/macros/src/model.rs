//! Reads an `impl` block as an actor, and refuses what cannot be one at the user's own line.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident};
use syn::spanned::Spanned;
use syn::visit_mut::{self, VisitMut};
use syn::{
    Attribute, Error, ExprPath, FnArg, Ident, ImplItem, ImplItemFn, ItemImpl, Pat, Result,
    ReturnType, Type, Visibility, parse_quote, parse_quote_spanned,
};

use crate::options::{Lane, Options, parse_lanes};

pub struct Actor {
    pub ty: Type,
    pub name: Ident,
    /// The default lane, then the user's.
    pub lanes: Vec<Lane>,
    /// With none, the type's `Default` is used.
    pub constructor: Option<Method>,
    pub methods: Vec<Method>,
    pub on_start: Option<Method>,
    pub on_stop: Option<Method>,
}

pub const ONLY_METHODS_YIELD: &str = "only an actor's method can take a `Yield`";

/// How often a call that is safe to run again is, unless it says.
const DEFAULT_RETRIES: u32 = 3;

pub struct Method {
    pub name: Ident,
    pub vis: Visibility,
    pub docs: Vec<Attribute>,
    pub cfgs: Vec<Attribute>,
    pub is_async: bool,
    pub exclusive: bool,
    pub lane: usize,
    pub transport: Option<String>,
    pub retries: u32,
    pub rebuilds: bool,
    /// `on_start` or `on_stop`.
    hook: Option<Ident>,
    pub parameters: Vec<Parameter>,
    pub output: Type,
    /// Whether the output is written as a `Result`.
    pub fallible: bool,
}

pub struct Parameter {
    pub name: Ident,
    /// The type that travels.
    pub owned: Type,
    /// Whether the method takes a reference to it.
    pub borrowed: bool,
}

impl Parameter {
    pub fn is_yield(&self) -> bool {
        !self.borrowed && ends_in(&self.owned, "Yield")
    }
}

pub fn fault<T>(at: impl ToTokens, message: impl std::fmt::Display) -> Result<T> {
    Err(Error::new_spanned(at, message))
}

impl Actor {
    /// Takes this macro's own attributes out of `block`, whether or not it is an actor.
    pub fn parse(options: TokenStream, block: &mut ItemImpl) -> Result<Self> {
        let mut functions = Vec::new();
        for item in &mut block.items {
            if let ImplItem::Fn(function) = item {
                let ours: Vec<_> =
                    function.attrs.extract_if(.., |attr| attr.path().is_ident("stayput")).collect();
                functions.push((&*function, ours));
            }
        }
        if let Some((_, path, _)) = &block.trait_ {
            return fault(path, "put #[stayput::actor] on a plain impl block, not a trait's");
        }
        let name = match &*block.self_ty {
            Type::Path(ty) if block.generics.params.is_empty() => {
                ty.path.segments.last().filter(|s| s.arguments.is_none())
            }
            _ => None,
        };
        let Some(name) = name.map(|segment| segment.ident.clone()) else {
            return fault(
                &block.self_ty,
                "an actor cannot be generic; name one type with `type Name = ...;` and use that",
            );
        };

        let ty = Type::clone(&block.self_ty);
        let (constructor, methods, on_start, on_stop) = Default::default();
        let mut actor = Self {
            ty,
            name,
            lanes: parse_lanes(options)?,
            constructor,
            methods,
            on_start,
            on_stop,
        };
        for (function, attrs) in functions {
            let name = &function.sig.ident;
            if name == "spawn" {
                return fault(
                    name,
                    "`spawn` is the function that starts the actor; give this one another name",
                );
            } else if function.sig.receiver().is_some() {
                actor.add(actor.method(function, &attrs)?)?;
            } else if let Some(attr) = attrs.first() {
                return fault(attr, "only a method that takes `self` can have options");
            } else if name == "new" {
                let new = actor.method(function, &[])?;
                if let Some(out) = new.parameters.iter().find(|parameter| parameter.is_yield()) {
                    return fault(&out.name, ONLY_METHODS_YIELD);
                }
                actor.constructor = Some(new);
            }
        }
        Ok(actor)
    }

    fn add(&mut self, method: Method) -> Result<()> {
        let mut yields = method.parameters.iter().filter(|parameter| parameter.is_yield());
        if let Some(first) = yields.next().filter(|_| method.retries > 0) {
            return fault(
                &first.name,
                "a method that yields cannot be retried: its items would repeat",
            );
        }
        if let Some(second) = yields.next() {
            return fault(&second.name, "a method has one `Yield`; yield an enum");
        }
        let Some(hook) = method.hook.clone() else {
            self.methods.push(method);
            return Ok(());
        };
        if let Some(parameter) = method.parameters.first() {
            return fault(&parameter.name, "a hook takes no arguments");
        }
        let place = if hook == "on_start" { &mut self.on_start } else { &mut self.on_stop };
        match place.replace(method) {
            Some(earlier) => {
                fault(&hook, format!("`{}` is the `{hook}` hook already", earlier.name))
            }
            None => Ok(()),
        }
    }

    fn method(&self, function: &ImplItemFn, attrs: &[Attribute]) -> Result<Method> {
        let sig = &function.sig;
        if let Some(generic) = sig.generics.params.first() {
            return fault(
                generic,
                "an actor's method cannot be generic; move a helper to another impl block",
            );
        }
        if let Some(unsafety) = sig.unsafety {
            return fault(
                unsafety,
                "an actor's method cannot be unsafe; move a helper to another impl block",
            );
        }
        let receiver = sig.receiver();
        if let Some(receiver) = receiver.filter(|receiver| receiver.reference.is_none()) {
            return fault(receiver, "an actor's method takes `&self` or `&mut self`");
        }
        let exclusive = receiver.is_some_and(|receiver| receiver.mutability.is_some());

        let Options { lane, transport, retries, rebuilds, hook } =
            Options::parse(attrs, &self.lanes, exclusive)?;

        let typed = sig
            .inputs
            .iter()
            .filter_map(|input| if let FnArg::Typed(typed) = input { Some(typed) } else { None });
        let parameter = |(position, typed): (usize, &syn::PatType)| {
            let name = match &*typed.pat {
                Pat::Ident(pattern) => pattern.ident.clone(),
                _ => format_ident!("argument_{position}", span = Span::mixed_site()),
            };
            let (owned, borrowed) = owned(&typed.ty)?;
            Ok(Parameter { name, owned: self.portable(owned)?, borrowed })
        };
        let output = match &sig.output {
            ReturnType::Default => parse_quote!(()),
            ReturnType::Type(_, ty) => self.portable(Type::clone(ty))?,
        };
        let named = |name| {
            function.attrs.iter().filter(|attr| attr.path().is_ident(name)).cloned().collect()
        };
        Ok(Method {
            name: sig.ident.clone(),
            vis: function.vis.clone(),
            docs: named("doc"),
            cfgs: named("cfg"),
            is_async: sig.asyncness.is_some(),
            exclusive,
            lane,
            transport,
            retries: retries.unwrap_or(if rebuilds { DEFAULT_RETRIES } else { 0 }),
            rebuilds,
            hook,
            parameters: typed.enumerate().map(parameter).collect::<Result<_>>()?,
            fallible: ends_in(&output, "Result"),
            output,
        })
    }

    /// The type as it can be written outside the block, if it can cross processes.
    fn portable(&self, mut ty: Type) -> Result<Type> {
        struct Rewrite<'a>(&'a Type, Result<()>);
        impl VisitMut for Rewrite<'_> {
            fn visit_type_mut(&mut self, ty: &mut Type) {
                match ty {
                    Type::Path(path) if path.path.is_ident("Self") => *ty = self.0.clone(),
                    Type::ImplTrait(_) => {
                        self.1 = fault(ty, "name the type: `impl Trait` cannot cross processes")
                    }
                    Type::Reference(reference) if reference.lifetime.is_none() => {
                        self.1 = fault(ty, "a reference cannot cross processes; use an owned type");
                    }
                    _ => visit_mut::visit_type_mut(self, ty),
                }
            }

            /// A constant such as the `Self::LEN` of an array's length.
            fn visit_expr_path_mut(&mut self, constant: &mut ExprPath) {
                let (actor, mut segments) = (self.0, constant.path.segments.iter());
                if segments.next().is_some_and(|first| first.ident == "Self") && segments.len() > 0
                {
                    *constant = parse_quote!(<#actor> #(::#segments)*);
                }
                visit_mut::visit_expr_path_mut(self, constant);
            }
        }
        let mut rewrite = Rewrite(&self.ty, Ok(()));
        rewrite.visit_type_mut(&mut ty);
        rewrite.1.map(|()| ty)
    }
}

pub fn ends_in(ty: &Type, name: &str) -> bool {
    match ty {
        Type::Group(group) => ends_in(&group.elem, name),
        Type::Path(ty) => ty.path.segments.last().is_some_and(|segment| segment.ident == name),
        _ => false,
    }
}

/// The type that travels for a parameter, and whether the parameter borrows it.
fn owned(ty: &Type) -> Result<(Type, bool)> {
    let Type::Reference(reference) = ty else { return Ok((ty.clone(), false)) };
    if reference.mutability.is_some() {
        return fault(ty, "the caller would not see a change; take the value and return it");
    }
    let span = ty.span();
    let owned = match &*reference.elem {
        Type::Slice(syn::TypeSlice { elem, .. }) => {
            parse_quote_spanned!(span=> ::std::vec::Vec<#elem>)
        }
        elem if ends_in(elem, "str") => parse_quote_spanned!(span=> ::std::string::String),
        elem if ends_in(elem, "Path") => parse_quote_spanned!(span=> ::std::path::PathBuf),
        elem => elem.clone(),
    };
    Ok((owned, true))
}
