//! Programs that must not compile, each with its error at the user's own line.
//!
//! In a program, comments that start with `//~` give what the error on the line below them must
//! say. Any other error fails the test. rustc is called directly, on the libraries that were built
//! for this test, since cargo would build them all again.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use serde_json::Value;

#[test]
fn mistakes_are_reported_at_the_users_line() {
    let library = library();
    let programs = files_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/rejected"));
    assert!(!programs.is_empty());
    for program in programs {
        let (name, expected, errors) =
            (program.display(), expected(&program), errors(&program, &library));
        assert!(!expected.is_empty(), "{name} has no `//~` comment");
        let all: String = errors.iter().map(|(_, text)| text.as_str()).collect();
        let lines = errors.iter().map(|(line, _)| *line);
        assert!(
            lines.eq(expected.keys().copied().map(Some)),
            "{name} must have one error at each of the lines {:?}, but has:\n{all}",
            expected.keys()
        );
        for ((_, text), phrases) in errors.iter().zip(expected.values()) {
            // An error may quote the comments themselves.
            let said: String = text.lines().filter(|line| !line.contains("//~")).collect();
            for phrase in phrases {
                assert!(said.contains(phrase), "{name} must say {phrase:?}, but says:\n{text}");
            }
        }
    }
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// There is one for each set of features that has been built. Cargo has just brought this test's
/// up to date, so any that is newer is of the same sources.
fn library() -> PathBuf {
    let is_stayput = |path: &PathBuf| {
        let name = path.file_name().unwrap().to_string_lossy();
        name.starts_with("libstayput-") && name.ends_with(".rlib")
    };
    let built = files_in(env::current_exe().unwrap().parent().unwrap());
    let libraries = built.into_iter().filter(is_stayput);
    let newest = libraries.max_by_key(|path| path.metadata().unwrap().modified().unwrap());
    newest.expect("cargo puts the library beside this test")
}

/// What each line's error must say.
fn expected(program: &Path) -> BTreeMap<u64, Vec<String>> {
    let (mut expected, mut phrases) = (BTreeMap::new(), Vec::new());
    for (number, line) in (1..).zip(fs::read_to_string(program).unwrap().lines()) {
        if let Some(phrase) = line.trim_start().strip_prefix("//~ ") {
            phrases.push(phrase.to_owned());
        } else if !phrases.is_empty() {
            expected.insert(number, std::mem::take(&mut phrases));
        }
    }
    expected
}

/// Each error's line, if that is in the program, and its text.
fn errors(program: &Path, library: &Path) -> Vec<(Option<u64>, String)> {
    let output = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()))
        .args(["--edition=2024", "--emit=metadata", "--error-format=json"])
        .arg(format!("--out-dir={}", env!("CARGO_TARGET_TMPDIR")))
        .arg(format!("--extern=stayput={}", library.display()))
        .arg(format!("-Ldependency={}", library.parent().unwrap().display()))
        .arg(program)
        .output()
        .expect("rustc runs");
    let mut errors = Vec::new();
    for line in String::from_utf8(output.stderr).unwrap().lines() {
        let message: Value = serde_json::from_str(line).expect(line);
        let text = message["rendered"].as_str().unwrap();
        if message["level"] == "error" && !text.starts_with("error: aborting") {
            let mut spans = message["spans"].as_array().unwrap().iter();
            let primary = spans.find(|span| span["is_primary"] == true);
            errors.push((primary.and_then(|span| line_in(program, span)), text.to_owned()));
        }
    }
    errors.sort();
    errors
}

/// An error inside one of the standard library's macros is shown where that was called.
fn line_in(program: &Path, span: &Value) -> Option<u64> {
    if span["file_name"].as_str()? == program.to_str()? {
        return span["line_start"].as_u64();
    }
    line_in(program, &span["expansion"]["span"])
}
