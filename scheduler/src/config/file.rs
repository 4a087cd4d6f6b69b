//! Reads the TOML file into values that know their line.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use toml::de::{DeTable, DeValue};

use super::load::{Given, Layer, add};
use super::table::{self, Apply, CONFIG};
use crate::ConfigError;

const LIMIT_BYTES: usize = 256 << 10;

/// Reads one byte past the limit at most, so a device or a huge file ends too.
pub(super) fn read(path: &Path) -> io::Result<Vec<u8>> {
    // A home that is no directory, or another user's, holds no file of this user's.
    let file = File::open(path).map_err(|error| match path.exists() {
        true => error,
        false => io::Error::new(io::ErrorKind::NotFound, error),
    })?;
    let mut bytes = Vec::new();
    file.take(LIMIT_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub(super) fn parse(path: &Path, bytes: &[u8]) -> Result<Layer, ConfigError> {
    let path = path.display();
    if bytes.len() > LIMIT_BYTES {
        let limit = LIMIT_BYTES >> 10;
        return Err(format!("{path} is larger than {limit} KiB; name a file of settings").into());
    }
    let (text, _, false) = encoding_rs::UTF_8.decode(bytes) else {
        return Err(format!("{path} is not text; save it as UTF-8").into());
    };
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let breaks: Vec<_> = text.match_indices('\n').map(|(offset, _)| offset).collect();
    let line = |offset: usize| breaks.partition_point(|at| *at < offset) + 1;
    let document = DeTable::parse(&text).map_err(|error| {
        let line = line(error.span().map_or(0, |span| span.start));
        let shown: String = text.lines().nth(line - 1).unwrap_or("").chars().take(80).collect();
        format!("{path}:{line}: {shown:?} is not TOML: {}", error.message())
    })?;

    let mut entries: Vec<_> = document.get_ref().iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    let mut layer = Layer::new();
    let mut seen = BTreeMap::new();
    for (key, value) in entries {
        let (at, key) = (line(key.span().start), key.get_ref());
        let setting = table::find(key).ok_or_else(|| match value.get_ref() {
            DeValue::Table(inner) if inner.keys().any(|k| table::find(k.get_ref()).is_some()) => {
                format!("{path}:{at}: {key:?} is no setting; put settings at the top, in no table")
            }
            _ => {
                let nearest = table::nearest(key).0.key;
                format!("{path}:{at}: {key:?} is no setting; the nearest is {nearest}")
            }
        })?;
        let origin = format!("{path}:{at}: {}", setting.key);
        if let Some(first) = seen.insert(setting.key, at) {
            return Err(format!("{origin} is set on line {first} too; keep one").into());
        }
        if setting.key == CONFIG {
            return Err(format!("{origin} cannot name another file; remove it").into());
        }
        match value.get_ref() {
            DeValue::Table(map) if setting.is_repeated => {
                for (name, value) in map {
                    let (at, name) = (line(name.span().start), name.get_ref());
                    let origin = format!("{path}:{at}: {}.{}", setting.key, name.escape_debug());
                    let values = match (setting.apply, value.get_ref()) {
                        (Apply::Lists(_), DeValue::Array(all)) => {
                            all.iter().map(|v| v.get_ref()).collect()
                        }
                        // A bare 4 could be a count or an id.
                        (Apply::Lists(_), _) => {
                            return Err(format!(
                                "{origin} is no list; give ids, such as [\"0\", \"1\"]"
                            )
                            .into());
                        }
                        (_, value) => vec![value],
                    };
                    for value in values {
                        let (text, name) = (scalar(value, &origin)?, Some(name.to_string()));
                        let given = Given { origin: origin.clone(), name, text };
                        layer.entry(setting.key).or_default().push(given);
                    }
                }
            }
            DeValue::Array(all) if setting.value_name == "LIST" => {
                let items = all.iter().map(|value| scalar(value.get_ref(), &origin));
                let text = items.collect::<Result<Vec<_>, _>>()?.join(",");
                add(&mut layer, setting, origin, &text);
            }
            DeValue::Array(all) if setting.is_repeated => {
                for value in all.iter() {
                    add(&mut layer, setting, origin.clone(), &scalar(value.get_ref(), &origin)?);
                }
            }
            value => add(&mut layer, setting, origin.clone(), &scalar(value, &origin)?),
        }
    }
    Ok(layer)
}

/// The value as a flag would give it.
fn scalar(value: &DeValue<'_>, origin: &str) -> Result<String, ConfigError> {
    Ok(match value {
        DeValue::String(text) => text.trim().to_owned(),
        DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
            .map_or_else(|_| number.to_string(), |number| number.to_string()),
        DeValue::Float(number) => number.as_str().to_owned(),
        DeValue::Boolean(is_on) => is_on.to_string(),
        DeValue::Datetime(time) => time.to_string(),
        DeValue::Array(_) => return Err(format!("{origin} is a list; give it one value").into()),
        DeValue::Table(_) => {
            return Err(format!(
                "{origin} is a table; give it one value, and quote a name with dots"
            )
            .into());
        }
    })
}
