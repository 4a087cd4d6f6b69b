//! Reads the options of an actor and of its methods.

use proc_macro2::TokenStream;
use syn::meta::ParseNestedMeta;
use syn::parse::Parser;
use syn::punctuated::Punctuated;
use syn::{Attribute, Ident, LitInt, LitStr, Path, Result, Token};

use crate::model::fault;

/// For how long a batch waits for more calls, unless it says.
const DEFAULT_BATCH_WAIT_MS: u64 = 2;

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
    /// How many calls, and within how many milliseconds.
    pub batch: Option<(usize, u64)>,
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
        let mut wait: Option<LitInt> = None;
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
                    "batch" => options.batch = Some((count(&meta)?, DEFAULT_BATCH_WAIT_MS)),
                    "batch_wait_ms" => wait = Some(meta.value()?.parse()?),
                    "rebuild" => options.rebuilds = true,
                    "on_start" | "on_stop" => options.hook = meta.path.get_ident().cloned(),
                    _ => {
                        return Err(meta.error(
                            "a method's options are `lane = NAME`, `transport = \"NAME\"`, \
                             `retries = N`, `rebuild`, `batch = N`, `batch_wait_ms = N`, \
                             `on_start` and `on_stop`",
                        ));
                    }
                }
                Ok(())
            })?;
        }
        match (&mut options.batch, wait) {
            (Some((_, time)), Some(wait)) => *time = wait.base10_parse::<u32>()?.into(),
            (None, Some(wait)) => return fault(wait, "`batch_wait_ms` needs `batch = N`"),
            (_, None) => {}
        }
        match options.hook.as_ref().and_then(|hook| given.0.iter().find(|other| *other != hook)) {
            Some(other) => fault(other, "a hook takes no other option"),
            None => Ok(options),
        }
    }
}

fn count(meta: &ParseNestedMeta<'_>) -> Result<usize> {
    let literal: LitInt = meta.value()?.parse()?;
    let count = literal.base10_parse()?;
    if count > 0 { Ok(count) } else { fault(&literal, "this must be at least 1") }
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

/// The default lane, then the user's; and the traits that it implements.
pub fn parse_actor(options: TokenStream) -> Result<(Vec<Lane>, Vec<Path>)> {
    let mut traits = Vec::new();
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
        } else if meta.path.is_ident("implements") {
            let list;
            syn::parenthesized!(list in meta.input);
            traits.extend(Punctuated::<Path, Token![,]>::parse_terminated(&list)?);
        } else {
            return Err(meta.error(
                "an actor's options are `lane(NAME, ...)`, `unordered` and `implements(TRAIT, ...)`",
            ));
        }
        Ok(())
    });
    parser.parse2(options)?;
    Ok((lanes, traits))
}

fn parse_lane(outer: &ParseNestedMeta<'_>) -> Result<Lane> {
    let mut lane = Lane { name: String::new(), limit: 1, threads: None, ordered: true };
    let mut given = Given::default();
    outer.parse_nested_meta(|meta| {
        if lane.name.is_empty() {
            if meta.input.peek(syn::Token![=]) {
                return Err(meta.error("a lane starts with its name: `lane(NAME, limit = N)`"));
            }
            lane.name = meta.path.require_ident()?.to_string();
            return Ok(());
        }
        match given.add(&meta)?.as_str() {
            "limit" => lane.limit = count(&meta)?,
            "threads" => lane.threads = Some(count(&meta)?),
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
