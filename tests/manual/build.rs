//! Puts the Rust examples of each page in `docs/` into that page's file in `pages/`.
//!
//! There a line `example!(N);` stands for the page's Nth example. So the manual needs no hidden
//! lines, which only rustdoc would hide, and all its examples are linked once.

use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

/// It names the pages whose examples are whole programs, and run as doctests.
const DOCTESTS: &str = "../../src/manual.rs";
const DOCS: &str = "../../docs";

fn main() {
    for input in [DOCTESTS, DOCS, "pages"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let doctests = fs::read_to_string(DOCTESTS).unwrap();
    let out = env::var("OUT_DIR").unwrap();
    let mut modules = String::new();
    for entry in fs::read_dir(DOCS).unwrap() {
        let file = entry.unwrap().file_name().into_string().unwrap();
        let Some(page) = file.strip_suffix(".md") else { continue };
        let examples = examples(&fs::read_to_string(Path::new(DOCS).join(&file)).unwrap());
        if examples.is_empty() || doctests.contains(&format!("/docs/{file}\"")) {
            continue;
        }
        let module = page.replace('-', "_");
        let path = format!("{out}/{module}.rs");
        fs::write(&path, fill(&format!("pages/{module}.rs"), &examples)).unwrap();
        writeln!(modules, "#[path = {path:?}] mod {module};").unwrap();
    }
    fs::write(format!("{out}/pages.rs"), modules).unwrap();
}

fn examples(page: &str) -> Vec<String> {
    let (mut lines, mut examples) = (page.lines().map(str::trim_start), Vec::new());
    while lines.any(|line| line.starts_with("```rust")) {
        let code = lines.by_ref().take_while(|line| *line != "```");
        examples.push(code.collect::<Vec<_>>().join("\n"));
    }
    examples
}

fn fill(file: &str, examples: &[String]) -> String {
    let mut code = fs::read_to_string(file)
        .unwrap_or_else(|_| panic!("a page with Rust examples needs tests/manual/{file}"));
    for (number, example) in (1..).zip(examples) {
        let place = format!("example!({number});");
        assert!(code.contains(&place), "tests/manual/{file} lacks `{place}`, for:\n{example}");
        code = code.replace(&place, example);
    }
    code
}
