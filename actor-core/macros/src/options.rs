//! Reads the options of an actor and of its methods.

use proc_macro2::TokenStream;
use syn::meta::ParseNestedMeta;
use syn::parse::Parser;
use syn::{Attribute, Ident, LitInt, LitStr, Result};

use crate::model::fault;

pub struct Lane {
    pub name: String,
    pub limit: usize,
    pub threads: Option<usize>,
    pub ordered: bool,
}

/// What the `#[stayput(..)]` attributes of one method say.
#[derive(Default)]
pub struct Options {
    pub lane: usize,
    pub transport: Option<String>,
    pub retries: Option<u32>,
    pub rebuilds: bool,
    /// `on_start` or `on_stop`.
    pub hook: Option<Ident>,
}

/// The options that have been read, so that none can replace another in silence.
#[derive(Default)]
pub struct Given(Vec<Ident>);

impl Given {
    /// Notes the next option, and gives its name.
    pub fn add(&mut self, meta: &ParseNestedMeta<'_>) -> Result<String> {
        let name = meta.path.require_ident()?;
        if self.0.contains(name) {
            return fault(name, format!("`{name}` is given twice"));
        }
        self.0.push(name.clone());
        Ok(name.to_string())
    }
}

impl Options {
    pub fn parse(attrs: &[Attribute], lanes: &[Lane], exclusive: bool) -> Result<Self> {
        let (mut options, mut given) = (Self::default(), Given::default());
        for attr in attrs {
            attr.parse_nested_meta(|meta| {
                match given.add(&meta)?.as_str() {
                    "lane" => options.lane = find_lane(&meta.value()?.parse()?, lanes, exclusive)?,
                    "transport" => {
                        options.transport = Some(meta.value()?.parse::<LitStr>()?.value())
                    }
                    "retries" => {
                        options.retries = Some(meta.value()?.parse::<LitInt>()?.base10_parse()?)
                    }
                    "rebuild" => options.rebuilds = true,
                    "on_start" | "on_stop" => options.hook = meta.path.get_ident().cloned(),
                    _ => {
                        return Err(meta.error(
                            "a method's options are `lane = NAME`, `transport = \"NAME\"`, \
                             `retries = N`, `rebuild`, `on_start` and `on_stop`",
                        ));
                    }
                }
                Ok(())
            })?;
        }
        match options.hook.as_ref().and_then(|hook| given.0.iter().find(|other| *other != hook)) {
            Some(other) => fault(other, "a hook takes no other option"),
            None => Ok(options),
        }
    }
}

fn find_lane(name: &Ident, lanes: &[Lane], exclusive: bool) -> Result<usize> {
    match lanes.iter().position(|lane| *name == lane.name) {
        None => {
            fault(name, format!("declare this lane: #[stayput::actor(lane({name}, limit = N))]"))
        }
        Some(1..) if exclusive => {
            fault(name, "a `&mut self` method runs alone, on the default lane; take `&self` here")
        }
        Some(position) => Ok(position),
    }
}

/// The default lane, then the user's.
pub fn parse_lanes(options: TokenStream) -> Result<Vec<Lane>> {
    let mut lanes =
        vec![Lane { name: "default".into(), limit: 1, threads: Some(1), ordered: true }];
    let parser = syn::meta::parser(|meta| {
        if meta.path.is_ident("unordered") {
            lanes[0].ordered = false;
        } else if meta.path.is_ident("lane") {
            let lane = parse_lane(&meta)?;
            if lanes.iter().any(|other| other.name == lane.name) {
                return Err(meta.error(format!("there is already a lane `{}`", lane.name)));
            }
            lanes.push(lane);
        } else {
            return Err(meta.error("an actor's options are `lane(NAME, ...)` and `unordered`"));
        }
        Ok(())
    });
    parser.parse2(options)?;
    Ok(lanes)
}

fn parse_lane(outer: &ParseNestedMeta<'_>) -> Result<Lane> {
    let mut lane = Lane { name: String::new(), limit: 1, threads: None, ordered: true };
    let mut given = Given::default();
    outer.parse_nested_meta(|meta| {
        let count = || {
            let literal: LitInt = meta.value()?.parse()?;
            literal.base10_parse().and_then(|n| {
                if n > 0 { Ok(n) } else { fault(&literal, "this must be at least 1") }
            })
        };
        if lane.name.is_empty() {
            if meta.input.peek(syn::Token![=]) {
                return Err(meta.error("a lane starts with its name: `lane(NAME, limit = N)`"));
            }
            lane.name = meta.path.require_ident()?.to_string();
            return Ok(());
        }
        match given.add(&meta)?.as_str() {
            "limit" => lane.limit = count()?,
            "threads" => lane.threads = Some(count()?),
            "unordered" => lane.ordered = false,
            _ => {
                return Err(
                    meta.error("a lane's options are `limit = N`, `threads = N` and `unordered`")
                );
            }
        }
        Ok(())
    })?;
    Ok(lane)
}
