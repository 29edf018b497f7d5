//! Inside a crate, imports run one way.
//!
//! Each module has a graph, whose nodes are its children and its own code. A points to B if code in
//! or below A names something that is defined in or below B, through any number of re-exports. That
//! graph may have no cycle. These make no arrow:
//!
//! - tests, generated files, documentation, and a `pub use` of what the module doesn't use itself;
//! - a child's use of its parent's code, if the child has an `impl` of one of the parent's types.
//!   It continues that type, so the two are one unit;
//! - what a module called `error` names in a type's definition. An error holds the values that it
//!   is about, whose own functions return it.
//!
//! Nor may an item be hidden from the documentation: what another crate uses is public.

mod source;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;

use self::source::{Crate, Mention, Role};

/// How many of the names that make an arrow are shown.
const SHOWN: usize = 6;

/// The mentions behind each arrow, with the module that each stands in.
type Arrows<'c> = BTreeMap<(usize, usize), Vec<(usize, &'c Mention)>>;

/// A paragraph for each cycle and each hidden item of the crate in `folder`.
pub fn breaches(root: &Path, folder: &str) -> Result<Vec<String>> {
    let source = Crate::read(root, folder)?;
    let mut found = Vec::new();
    for (parent, arrows) in graphs(&source) {
        let name = |node: usize| match source.modules[node].name.as_str() {
            _ if node == parent => "(its own code)",
            name => name,
        };
        for cycle in cycles(&arrows) {
            let names: Vec<&str> = cycle.iter().map(|&node| name(node)).collect();
            let file = source.modules[parent].file.display();
            let mut text = format!("{file}: a cycle among {}", names.join(", "));
            for (&(from, to), mentions) in &arrows {
                if cycle.contains(&from) && cycle.contains(&to) {
                    text +=
                        &format!("\n  {} -> {}: {}", name(from), name(to), list(&source, mentions));
                }
            }
            found.push(text);
        }
    }
    for module in &source.modules {
        let file = module.file.display();
        found.extend(module.hidden.iter().map(|line| format!("{file}:{line}: a hidden item")));
    }
    Ok(found)
}

/// The graph of each module that has arrows. The module itself stands for its own code.
fn graphs(source: &Crate) -> BTreeMap<usize, Arrows<'_>> {
    let mut graphs = BTreeMap::<usize, Arrows>::new();
    let mut continuations = BTreeSet::new();
    for (user, module) in source.modules.iter().enumerate() {
        for mention in &module.mentions {
            if mention.role == Role::Field && module.name == "error" {
                continue;
            }
            let Some(home) = source.home(user, &mention.path) else { continue };
            let (above_user, above_home) = (source.lineage(user), source.lineage(home));
            let shared = above_user.iter().zip(&above_home).take_while(|(a, b)| a == b).count();
            let parent = above_user[shared - 1];
            let [from, to] =
                [above_user, above_home].map(|line| *line.get(shared).unwrap_or(&parent));
            if mention.role == Role::Implemented && to == parent {
                continuations.insert((from, to));
            }
            if from != to {
                graphs
                    .entry(parent)
                    .or_default()
                    .entry((from, to))
                    .or_default()
                    .push((user, mention));
            }
        }
    }
    for arrows in graphs.values_mut() {
        arrows.retain(|arrow, _| !continuations.contains(arrow));
    }
    graphs
}

/// The largest sets of nodes that all lead to each other.
fn cycles(arrows: &Arrows) -> BTreeSet<BTreeSet<usize>> {
    let reached_from = |start: usize| {
        let (mut reached, mut next) = (BTreeSet::new(), vec![start]);
        while let Some(node) = next.pop() {
            let targets = arrows.keys().filter(|arrow| arrow.0 == node).map(|arrow| arrow.1);
            next.extend(targets.filter(|&target| reached.insert(target)));
        }
        reached
    };
    let cycle_of = |node: usize| -> BTreeSet<usize> {
        reached_from(node)
            .into_iter()
            .filter(|&other| reached_from(other).contains(&node))
            .collect()
    };
    arrows.keys().map(|arrow| cycle_of(arrow.0)).filter(|cycle| !cycle.is_empty()).collect()
}

/// Each name once, with the first place that has it.
fn list(source: &Crate, mentions: &[(usize, &Mention)]) -> String {
    let mut seen = BTreeSet::new();
    let mut places = Vec::new();
    for &(module, Mention { path, line, .. }) in mentions {
        let name = path.iter().find(|part| part.starts_with(char::is_uppercase)).or(path.last());
        if let Some(name) = name.filter(|&name| seen.insert(name)) {
            places.push(format!("{name} ({}:{line})", source.modules[module].file.display()));
        }
    }
    if places.len() > SHOWN {
        places[SHOWN] = format!("and {} more", places.len() - SHOWN);
        places.truncate(SHOWN + 1);
    }
    places.join(", ")
}
