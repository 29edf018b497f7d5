//! Every link in a Markdown file, and every mention of a page in any file, leads somewhere.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

use crate::shell::root;

/// Files that mark a folder of build outputs, or a Python environment.
const NOT_SOURCES: [&str; 3] = ["CACHEDIR.TAG", "pyvenv.cfg", "conda-meta"];

/// The files below `folder`. This does without git, which a copy of the sources may lack.
fn sources(folder: &Path) -> Vec<PathBuf> {
    if NOT_SOURCES.iter().any(|mark| folder.join(mark).exists()) {
        return Vec::new();
    }
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let (kind, name) = (entry.file_type().unwrap(), entry.file_name());
        if kind.is_file() {
            found.push(entry.path());
        } else if kind.is_dir() && name != "target" && !name.to_string_lossy().starts_with('.') {
            found.extend(sources(&entry.path()));
        }
    }
    found
}

/// The anchors that GitHub gives a page's headings.
fn anchors(page: &str) -> BTreeSet<String> {
    let (mut found, mut heading) = (BTreeSet::new(), String::new());
    for event in Parser::new(page) {
        match event {
            Event::Start(Tag::Heading { .. }) => heading.clear(),
            Event::Text(text) | Event::Code(text) => heading += &text,
            Event::End(TagEnd::Heading(_)) => {
                let mut name = heading.to_lowercase().replace(' ', "-");
                name.retain(|it| it.is_alphanumeric() || "-_".contains(it));
                let mut names = (1..).map(|count| format!("{name}-{count}"));
                let mut anchor = name.clone();
                while !found.insert(anchor) {
                    anchor = names.next().unwrap();
                }
            }
            _ => {}
        }
    }
    found
}

/// The relative targets of a page's links and images. A colon marks a URL or a Rust path.
fn links(page: &str) -> impl Iterator<Item = String> {
    Parser::new_ext(page, Options::ENABLE_TABLES).filter_map(|event| match event {
        Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
            (!dest_url.contains(':')).then(|| dest_url.into_string())
        }
        _ => None,
    })
}

/// The paths of pages in `text`, with their anchors. Another project's have more in front.
fn mentions(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|it: char| !it.is_alphanumeric() && !"/.-_#".contains(it));
    let paths = words.map(|word| word.trim_end_matches('.').trim_start_matches("../"));
    paths.filter(|path| path.starts_with("docs/") && split(path).0.ends_with(".md"))
}

fn split(target: &str) -> (&str, &str) {
    target.split_once('#').unwrap_or((target, ""))
}

fn exists(file: &Path, anchor: &str) -> bool {
    match anchor {
        "" => file.exists(),
        _ => fs::read_to_string(file).is_ok_and(|page| anchors(&page).contains(anchor)),
    }
}

/// A line for each link or mention below `top` that leads nowhere.
fn broken(top: &Path) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    for file in sources(top) {
        let Ok(text) = fs::read_to_string(&file) else { continue };
        let mut check = |target: &str, folder: &Path| {
            let (path, anchor) = split(target);
            if !exists(&if path.is_empty() { file.clone() } else { folder.join(path) }, anchor) {
                found.insert(format!("{}: {target}", file.strip_prefix(top).unwrap().display()));
            }
        };
        mentions(&text).for_each(|target| check(target, top));
        if file.extension().is_some_and(|it| it == "md") {
            links(&text).for_each(|target| check(&target, file.parent().unwrap()));
        }
    }
    found
}

#[test]
fn every_link_leads_somewhere() {
    let broken = Vec::from_iter(broken(root()));
    assert!(broken.is_empty(), "these lead nowhere:\n{}", broken.join("\n"));
}

#[test]
fn missing_files_and_headings_are_found() {
    let top = tempfile::tempdir().unwrap();
    // Spelt in two parts, or the test above would take these for mentions.
    let docs = "docs";
    fs::create_dir(top.path().join(docs)).unwrap();
    let page = "# The `run` command, again\n# Twice\n# Twice\n\n\
                [a](#the-run-command-again) [b](a.md#twice-1) [c](../b.rs) [d](https://example.org)\n\n\
                | [e](#twice-2) |\n|---|\n| ![f](f.svg) |\n";
    fs::write(top.path().join(docs).join("a.md"), page).unwrap();
    let source = format!("// See {docs}/a.md#twice, `{docs}/a.md#once` and {docs}/b.md.");
    fs::write(top.path().join("b.rs"), source).unwrap();
    let expected = [
        format!("b.rs: {docs}/a.md#once"),
        format!("b.rs: {docs}/b.md"),
        format!("{docs}/a.md: #twice-2"),
        format!("{docs}/a.md: f.svg"),
    ];
    assert_eq!(broken(top.path()), expected.into());
}
