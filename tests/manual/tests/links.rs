//! The links between the repository's Markdown files.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize().unwrap()
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path())
}

fn is_page(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "md")
}

fn pages_under(folder: &Path) -> Vec<PathBuf> {
    entries(folder)
        .flat_map(|path| if path.is_dir() { pages_under(&path) } else { vec![path] })
        .filter(|path| is_page(path))
        .collect()
}

/// The lines that are outside blocks of code.
fn prose(page: &str) -> impl Iterator<Item = &str> {
    let mut is_code = false;
    page.lines().filter(move |line| {
        let is_fence = line.trim_start().starts_with("```");
        is_code ^= is_fence;
        !is_code && !is_fence
    })
}

/// The targets of a page's links and pictures, other than URLs.
fn links(page: &str) -> impl Iterator<Item = &str> {
    prose(page)
        .flat_map(|line| line.split("](").skip(1))
        .filter_map(|rest| Some(rest.split_once(')')?.0))
        .filter(|target| !target.contains("://"))
}

/// The anchors that GitHub gives a page's headings.
fn anchors(page: &str) -> HashSet<String> {
    let mut counts = HashMap::new();
    prose(page)
        .filter_map(|line| line.strip_prefix('#')?.trim_start_matches('#').strip_prefix(' '))
        .map(|heading| {
            let mut anchor = heading.to_lowercase().replace(' ', "-");
            anchor.retain(|letter| letter.is_alphanumeric() || matches!(letter, '-' | '_'));
            match *counts.entry(anchor.clone()).and_modify(|count| *count += 1).or_insert(0) {
                0 => anchor,
                earlier => format!("{anchor}-{earlier}"),
            }
        })
        .collect()
}

fn resolves(page: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
    target.exists()
        && (anchor.is_empty() || anchors(&fs::read_to_string(target).unwrap()).contains(anchor))
}

#[test]
fn every_relative_link_and_anchor_resolves() {
    let mut broken = Vec::new();
    let at_the_root = entries(&root()).filter(|path| is_page(path));
    for page in at_the_root.chain(pages_under(&root().join("docs"))) {
        let text = fs::read_to_string(&page).unwrap();
        let dead = links(&text).filter(|link| !resolves(&page, link));
        broken.extend(dead.map(|link| format!("{}: {link}", page.display())));
    }
    assert!(broken.is_empty(), "these lead nowhere:\n{}", broken.join("\n"));
}

#[test]
fn a_missing_file_or_heading_does_not_resolve() {
    let readme = root().join("README.md");
    assert!(resolves(&readme, "#licence") && resolves(&readme, "CONTRIBUTING.md#testing"));
    assert!(!resolves(&readme, "#no-such-heading") && !resolves(&readme, "docs/no-such-page.md"));
}

#[test]
fn the_index_lists_every_page() {
    let docs = root().join("docs");
    let index = docs.join("README.md");
    let text = fs::read_to_string(&index).unwrap();
    let listed: HashSet<_> = links(&text).map(|link| docs.join(link)).collect();
    for page in pages_under(&docs) {
        assert!(page == index || listed.contains(&page), "the index lacks {}", page.display());
    }
}
