//! The rules of this crate's layers, checked on its source.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// From the lowest up.
const LAYERS: [&str; 4] = ["proto", "shell", "host", "api"];

/// Each file of a layer, with its code but for comments and tests.
fn sources(layer: &str) -> Vec<(PathBuf, String)> {
    let mut paths = vec![Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(layer)];
    let mut files = Vec::new();
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if !path.ends_with("tests.rs") {
            let text = std::fs::read_to_string(&path).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
            let code: Vec<_> = code.filter(|line| !line.trim_start().starts_with("//")).collect();
            files.push((path, code.join("\n")));
        }
    }
    assert!(files.len() > 5, "{layer} has moved");
    files
}

fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|it: char| !it.is_alphanumeric() && it != '_').filter(|word| !word.is_empty())
}

#[test]
fn imports_run_downwards_only() {
    for (height, layer) in LAYERS[..3].iter().enumerate() {
        let allowed = [&LAYERS[..=height], &["Error", "Result"]].concat();
        for (path, code) in sources(layer) {
            for rest in code.split("crate::").skip(1) {
                let list = rest.strip_prefix('{').and_then(|list| list.split('}').next());
                for name in list.map_or(vec![rest], |list| list.split(',').collect()) {
                    let first = words(name).next().unwrap_or("Error");
                    assert!(allowed.contains(&first), "{path:?} uses crate::{first}");
                }
            }
            let top = path.parent().unwrap().ends_with(layer) && path.ends_with("mod.rs");
            assert!(
                !code.contains(if top { "super::" } else { "super::super::super" }),
                "{path:?}"
            );
        }
    }
}

#[test]
fn the_protocol_has_no_threads_no_clock_and_no_slots() {
    let banned = ["tokio", "async", "thread", "Mutex", "Instant", "SystemTime", "Runtime", "Slot"];
    for (path, code) in sources("proto") {
        let code: String = code.split('"').step_by(2).collect();
        assert_eq!(words(&code).find(|word| banned.contains(word)), None, "in {path:?}");
    }
}

#[test]
fn no_type_has_its_methods_in_more_than_three_files() {
    let mut files = BTreeMap::<String, BTreeSet<PathBuf>>::new();
    for (path, code) in LAYERS.iter().flat_map(|layer| sources(layer)) {
        for head in code.lines().filter(|it| it.starts_with("impl") && !it.contains(" for ")) {
            let (mut depth, mut outside) = (0, String::new());
            for letter in head.chars() {
                depth += i32::from(letter == '<') - i32::from(letter == '>');
                outside.push(if depth == 0 { letter } else { ' ' });
            }
            files.entry(words(&outside).nth(1).unwrap().into()).or_default().insert(path.clone());
        }
    }
    assert_eq!(files["System"].len(), 3);
    files.retain(|_, files| files.len() > 3);
    assert!(files.is_empty(), "{files:#?}");
}
