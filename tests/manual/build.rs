//! Puts the Rust examples of each page in `docs/` into that page's file in `pages/`.
//!
//! There a line `example!(N);` stands for the page's Nth example. So the manual needs no hidden
//! lines, which only rustdoc would hide, and all its examples are linked once. The `main` of an
//! example that is a whole program becomes a test.

use std::fmt::Write;
use std::path::{Path, PathBuf};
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
    for page in pages(Path::new(DOCS)) {
        let examples = examples(&fs::read_to_string(&page).unwrap());
        let name = page.strip_prefix(DOCS).unwrap().display();
        if examples.is_empty() || doctests.contains(&format!("/docs/{name}\"")) {
            continue;
        }
        let module = page.file_stem().unwrap().to_str().unwrap().replace('-', "_");
        let path = format!("{out}/{module}.rs");
        fs::write(&path, fill(&format!("pages/{module}.rs"), &examples)).unwrap();
        writeln!(modules, "#[path = {path:?}] mod {module};").unwrap();
    }
    fs::write(format!("{out}/pages.rs"), modules).unwrap();
}

fn pages(folder: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            found.extend(pages(&path));
        } else if path.extension().is_some_and(|extension| extension == "md") {
            found.push(path);
        }
    }
    found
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
        code = code.replace(&place, &example.replace("#[stayput::main]", "#[stayput::test]"));
    }
    code
}
