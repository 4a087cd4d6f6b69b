//! Reads an `impl` block as an actor, or a trait as an interface, and refuses what cannot be one at the user's own line.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::visit_mut::{self, VisitMut};
use syn::{
    Attribute, Error, ExprPath, FnArg, GenericArgument, Ident, ImplItem, ItemImpl, ItemTrait, Pat,
    Path, PathArguments, Result, ReturnType, Signature, TraitItem, Type, Visibility, parse_quote,
    parse_quote_spanned,
};

use crate::options::{Lane, Options, parse_actor};

pub struct Actor {
    /// A trait has none.
    pub ty: Option<Type>,
    pub name: Ident,
    /// The traits that it implements.
    pub traits: Vec<Path>,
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
    /// With one, the parameters and the output are those of one call.
    pub batch: Option<Batch>,
    /// `on_start` or `on_stop`.
    hook: Option<Ident>,
    pub parameters: Vec<Parameter>,
    pub output: Type,
    /// Whether the output is written as a `Result`.
    pub fallible: bool,
}

pub struct Batch {
    pub limit: usize,
    pub wait_ms: u64,
    /// Whether the list of outputs is written inside a `Result`.
    pub fallible: bool,
}

impl Method {
    /// What a call names it by.
    pub fn signature(&self) -> String {
        let names = Vec::from_iter(self.parameters.iter().map(Parameter::label));
        format!("{}({})", self.name.unraw(), names.join(","))
    }
}

pub struct Parameter {
    pub name: Ident,
    /// The type that travels.
    pub owned: Type,
    /// Whether the method takes a reference to it.
    pub borrowed: bool,
}

impl Parameter {
    /// Its name between builds, which is the same whether or not it is used.
    pub fn label(&self) -> String {
        let name = self.name.unraw().to_string();
        name.strip_prefix('_').filter(|rest| !rest.is_empty()).unwrap_or(&name).to_owned()
    }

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
                let ours = take_ours(&mut function.attrs);
                functions.push((&*function, ours));
            }
        }
        if let Some((_, path, _)) = &block.trait_ {
            return fault(
                path,
                "put #[stayput::actor(implements(TRAIT))] on a plain impl block, not a trait's",
            );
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

        let mut actor = Self::new(Some(Type::clone(&block.self_ty)), name, options)?;
        for (function, attrs) in functions {
            let (name, parts) =
                (&function.sig.ident, (&function.sig, &function.vis, &*function.attrs));
            if name == "spawn" {
                return fault(
                    name,
                    "`spawn` is the function that starts the actor; give this one another name",
                );
            } else if function.sig.receiver().is_some() {
                actor.add(actor.method(parts, &attrs)?)?;
            } else if let Some(attr) = attrs.first() {
                return fault(attr, "only a method that takes `self` can have options");
            } else if name == "new" {
                let new = actor.method(parts, &[])?;
                if let Some(out) = new.parameters.iter().find(|parameter| parameter.is_yield()) {
                    return fault(&out.name, ONLY_METHODS_YIELD);
                }
                actor.constructor = Some(new);
            }
        }
        Ok(actor)
    }

    fn new(ty: Option<Type>, name: Ident, options: TokenStream) -> Result<Self> {
        let (constructor, methods, on_start, on_stop) = Default::default();
        let (lanes, traits) = parse_actor(options)?;
        Ok(Self { ty, name, traits, lanes, constructor, methods, on_start, on_stop })
    }

    /// Like [`parse`](Self::parse), for a trait.
    pub fn parse_trait(options: TokenStream, item: &mut ItemTrait) -> Result<Self> {
        let ours = |item: &mut TraitItem| match item {
            TraitItem::Fn(function) => take_ours(&mut function.attrs),
            _ => Vec::new(),
        };
        let ours = Vec::from_iter(item.items.iter_mut().map(ours));
        if let Some(generic) = item.generics.params.first() {
            return fault(generic, "an interface cannot be generic");
        }
        let mut actor = Self::new(None, item.ident.clone(), options.clone())?;
        if !actor.traits.is_empty() || !actor.lanes[0].ordered {
            return fault(options, "an interface has only lanes; give this option to its actors");
        }
        for (member, attrs) in item.items.iter().zip(ours) {
            match member {
                TraitItem::Fn(function) if function.sig.receiver().is_some() => {
                    let method =
                        actor.method((&function.sig, &item.vis, &function.attrs), &attrs)?;
                    if let Some(hook) = &method.hook {
                        return fault(hook, "a hook goes in the actor's own impl block");
                    }
                    actor.add(method)?;
                }
                _ if attrs.is_empty() => {}
                _ => return fault(&attrs[0], "only a method that takes `self` can have options"),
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

    fn method(
        &self,
        (sig, vis, others): (&Signature, &Visibility, &[Attribute]),
        attrs: &[Attribute],
    ) -> Result<Method> {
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

        let Options { lane, transport, retries, rebuilds, batch, hook } =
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
            let owned = match batch {
                Some(_) => element(
                    &owned,
                    "a parameter of a batch is a `Vec` or a slice, with an element for each call",
                )?,
                None => owned,
            };
            if batch.is_some() && ends_in(&owned, "Yield") {
                return fault(&typed.ty, "a batch cannot yield; call it from a method that does");
            }
            Ok(Parameter { name, owned: self.portable(owned)?, borrowed })
        };
        let mut output = match &sig.output {
            ReturnType::Default => parse_quote!(()),
            ReturnType::Type(_, ty) => self.portable(Type::clone(ty))?,
        };
        let mut batched = None;
        if let Some((limit, wait_ms)) = batch {
            let whole = inside(&output, "Result").cloned();
            batched = Some(Batch { limit, wait_ms, fallible: whole.is_some() });
            if sig.inputs.len() == 1 {
                return fault(
                    &sig.ident,
                    "a batch needs a parameter, with an element for each call",
                );
            }
            output = element(
                &whole.unwrap_or(output),
                "a batch returns a `Vec`, with a result for each call",
            )?;
        }
        let named =
            |name| others.iter().filter(|attr| attr.path().is_ident(name)).cloned().collect();
        Ok(Method {
            name: sig.ident.clone(),
            vis: vis.clone(),
            docs: named("doc"),
            cfgs: named("cfg"),
            is_async: sig.asyncness.is_some(),
            exclusive,
            lane,
            transport,
            retries: retries.unwrap_or(if rebuilds { DEFAULT_RETRIES } else { 0 }),
            rebuilds,
            batch: batched,
            hook,
            parameters: typed.enumerate().map(parameter).collect::<Result<_>>()?,
            fallible: ends_in(&output, "Result"),
            output,
        })
    }

    /// The type as it can be written outside the block, if it can cross processes.
    fn portable(&self, mut ty: Type) -> Result<Type> {
        struct Rewrite<'a>(Option<&'a Type>, Result<()>);
        impl VisitMut for Rewrite<'_> {
            fn visit_type_mut(&mut self, ty: &mut Type) {
                match ty {
                    Type::Path(path)
                        if self.0.is_none() && path.path.segments[0].ident == "Self" =>
                    {
                        self.1 = fault(ty, "an interface's callers do not know `Self`; name a type")
                    }
                    Type::Path(path) if path.path.is_ident("Self") => {
                        *ty = self.0.expect("see above").clone()
                    }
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
        let mut rewrite = Rewrite(self.ty.as_ref(), Ok(()));
        rewrite.visit_type_mut(&mut ty);
        rewrite.1.map(|()| ty)
    }
}

fn take_ours(attrs: &mut Vec<Attribute>) -> Vec<Attribute> {
    attrs.extract_if(.., |attr| attr.path().is_ident("stayput")).collect()
}

/// The first parameter of a type with this name.
fn inside<'a>(ty: &'a Type, name: &str) -> Option<&'a Type> {
    let last = match ty {
        Type::Group(group) => return inside(&group.elem, name),
        Type::Path(ty) => ty.path.segments.last().filter(|last| last.ident == name)?,
        _ => return None,
    };
    let PathArguments::AngleBracketed(generics) = &last.arguments else { return None };
    if let GenericArgument::Type(first) = generics.args.first()? { Some(first) } else { None }
}

fn element(list: &Type, or_else: &str) -> Result<Type> {
    inside(list, "Vec").cloned().map_or_else(|| fault(list, or_else), Ok)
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
