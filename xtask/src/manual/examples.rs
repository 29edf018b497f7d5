//! What the code blocks of a page ask to have done. The words after the opening fence decide:
//!
//! | Words | The block |
//! |---|---|
//! | `LANGUAGE title="NAME"` | Is saved as that file in the page's folder, for a later block to use |
//! | `sh` | Is run, and must succeed |
//! | `console` | Has commands after `$ `, which must succeed and print the lines below them |
//! | `console fails` | Is the same, but its last command must fail |
//! | `python`, `rust` | Is a whole program, which must succeed. Rust with `#[test]` is tested |
//! | `text`, `LANGUAGE no_run` | Is left alone |
//!
//! Any other block is an error, so that no example goes unrun by accident.

use anyhow::{Context, Result, bail};
use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag};

#[derive(Debug, PartialEq)]
pub enum Example {
    File { name: String, text: String },
    Commands(Vec<Shown>),
    Python(String),
    Rust(String),
}

/// A shell command, and what the page says that it does.
#[derive(Debug, PartialEq)]
pub struct Shown {
    pub command: String,
    pub fails: bool,
    lines: Vec<String>,
}

impl From<&str> for Shown {
    fn from(command: &str) -> Self {
        Self { command: command.into(), fails: false, lines: Vec::new() }
    }
}

impl Shown {
    /// The first line that `output` lacks. The order is free, since ranks print side by side.
    pub fn missing(&self, output: &str) -> Option<&str> {
        let is_printed = |shown: &&str| output.lines().any(|line| matches(shown, line));
        self.lines.iter().map(String::as_str).find(|shown| !is_printed(shown))
    }
}

/// Whether `line` contains `shown`, in which `...` stands for any text, and a space for any spaces.
fn matches(shown: &str, line: &str) -> bool {
    let squeeze = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ");
    let (shown, line) = (squeeze(shown), squeeze(line));
    let rest = shown.split("...").try_fold(&line[..], |rest, part| Some(rest.split_once(part)?.1));
    rest.is_some()
}

/// A page's examples in order, each with the number of its first line.
pub fn examples(page: &str) -> Result<Vec<(usize, Example)>> {
    let mut found = Vec::new();
    let mut events = Parser::new(page).into_offset_iter();
    while let Some((event, range)) = events.next() {
        let Event::Start(Tag::CodeBlock(kind)) = event else { continue };
        let info = match &kind {
            CodeBlockKind::Fenced(info) => info,
            CodeBlockKind::Indented => "",
        };
        let mut text = String::new();
        while let Some((Event::Text(part), _)) = events.next() {
            text += &part;
        }
        let line = page[..range.start].matches('\n').count() + 1;
        let example = example(info, text).with_context(|| format!("line {line}"))?;
        found.extend(example.map(|example| (line, example)));
    }
    if let Some((line, Example::File { name, .. })) = found.last() {
        bail!("line {line}: no block below it runs {name}");
    }
    Ok(found)
}

fn example(info: &str, text: String) -> Result<Option<Example>> {
    let words = Vec::from_iter(info.split([' ', ',']).filter(|word| !word.is_empty()));
    let title = words.iter().find_map(|word| word.strip_prefix("title=\"")?.strip_suffix('"'));
    Ok(Some(match (&words[..], title) {
        _ if words.contains(&"no_run") => return Ok(None),
        ([_, _], Some(name)) => Example::File { name: name.into(), text },
        (["text"], _) => return Ok(None),
        (["sh"], _) => Example::Commands(vec![format!("set -e\n{text}").as_str().into()]),
        (["console"], _) => Example::Commands(session(&text, false)?),
        (["console", "fails"], _) => Example::Commands(session(&text, true)?),
        (["python"], _) => Example::Python(text),
        (["rust"], _) => Example::Rust(text),
        _ => bail!("a block of {info:?} can't be run; give it a title, or mark it `no_run`"),
    }))
}

fn session(text: &str, fails: bool) -> Result<Vec<Shown>> {
    let mut all: Vec<Shown> = Vec::new();
    for line in text.lines().filter(|line| !line.trim().is_empty()) {
        match (line.strip_prefix("$ "), all.last_mut()) {
            (Some(command), _) => all.push(command.into()),
            (None, Some(last)) if last.command.ends_with('\\') => {
                last.command += &format!("\n{line}");
            }
            (None, Some(last)) => last.lines.push(line.into()),
            (None, None) => break,
        }
    }
    all.last_mut().context("a `console` block must start with `$ ` and a command")?.fails = fails;
    Ok(all)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn every_page_follows_the_convention() {
        let faults = super::super::pages().unwrap().into_iter().filter_map(|page| {
            let error = examples(&fs::read_to_string(&page).unwrap()).err()?;
            Some(format!("{}: {error:#}\n", page.display()))
        });
        let faults = String::from_iter(faults);
        assert!(faults.is_empty(), "\n{faults}");
    }

    #[test]
    fn the_words_after_the_fence_say_what_a_block_is() {
        let page = "```toml title=\"a/b\"\nx\n```\n```text\nno\n```\n```sh no_run\nno\n```\n\
                    ```console fails\n$ a \\\n  b\nout\n$ c\n```\n- item\n  ```python\n  y\n  ```\n";
        let first = Shown { command: "a \\\n  b".into(), fails: false, lines: vec!["out".into()] };
        let second = Shown { command: "c".into(), fails: true, lines: vec![] };
        let expected = [
            (1, Example::File { name: "a/b".into(), text: "x\n".into() }),
            (10, Example::Commands(vec![first, second])),
            (17, Example::Python("y\n".into())),
        ];
        assert_eq!(examples(page).unwrap(), expected);
    }

    #[test]
    fn a_block_that_would_go_unrun_is_an_error() {
        for (page, reason) in [
            ("```\nls\n```", "can't be run"),
            ("```bash\nls\n```", "can't be run"),
            ("    ls\n", "can't be run"),
            ("```console\nls\n```", "must start with `$ `"),
            ("```python title=\"a.py\"\npass\n```", "no block below it runs a.py"),
        ] {
            let error = format!("{:#}", examples(page).unwrap_err());
            assert!(error.starts_with("line 1: ") && error.contains(reason), "{error}");
        }
    }

    #[test]
    fn shown_lines_are_found_in_any_order_but_each_within_one_line() {
        let shown = &session("$ x\n[1] took ... ms\n[0]  done\n...", false).unwrap()[0];
        assert_eq!(shown.missing("[0] done\n[1] took   3 ms\n"), None);
        assert_eq!(shown.missing("[0] done\n[1] took 3\n ms\n"), Some("[1] took ... ms"));
        assert_eq!(shown.missing("[1] took 3 ms\n"), Some("[0]  done"));
    }
}
