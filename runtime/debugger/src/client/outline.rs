//! A session's graph or a probe's reports, as a server is to know them.

use std::collections::{HashMap, HashSet};

use rankwise_devices::ElementType;
use rankwise_runtime::{Node, ValueId};
use rankwise_watch::inspect::Report;

/// What the server understands.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Dialect {
    #[default]
    MindInsight,
    Extended,
}

/// A size, unless it is unknown, and its name.
pub(crate) type Size = (Option<usize>, String);

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub name: String,
    pub kind: &'static str,
    pub is_collective: bool,
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<(ElementType, Vec<Size>)>,
    pub attributes: String,
    pub file: String,
    pub line: u32,
}

impl Entry {
    pub fn of(node: &Node) -> Self {
        let size = |it: &rankwise_runtime::Dimension| match it.fixed() {
            Some(size) => (Some(size), String::new()),
            None => (None, it.to_string()),
        };
        let output = |fact: &rankwise_runtime::Fact| {
            (fact.element_type, fact.shape.iter().flatten().map(size).collect())
        };
        Self {
            name: node.name(),
            kind: node.kind(),
            is_collective: node.is_collective(),
            inputs: node.inputs().to_vec(),
            outputs: node.outputs().iter().map(output).collect(),
            attributes: if node.inputs().is_empty() && node.kind() != "literal" {
                String::new()
            } else {
                node.attributes()
            },
            file: node.location().file.to_string(),
            line: node.location().line,
        }
    }

    pub fn of_report(Report { name, tensor, location, .. }: &Report<'_>) -> Self {
        let shape = tensor.shape().iter().map(|&size| (Some(size), String::new())).collect();
        Self {
            name: (*name).into(),
            kind: Report::KIND,
            is_collective: false,
            inputs: Vec::new(),
            outputs: vec![(tensor.element_type(), shape)],
            attributes: String::new(),
            file: location.file().into(),
            line: location.line(),
        }
    }

    pub fn is_parameter(&self) -> bool {
        self.kind == "parameter"
    }
}

#[derive(Debug)]
pub(super) struct Outline {
    pub name: String,
    /// What sets its nodes' names apart from those of the rank's other graphs.
    prefix: String,
    pub entries: Vec<Entry>,
    /// The server's name for each entry that it has been told of.
    pub names: Vec<String>,
    places: HashMap<String, usize>,
    scopes: HashSet<String>,
}

impl Outline {
    pub fn new(kind: &str, number: usize, entries: Vec<Entry>) -> Self {
        // MindInsight can list no hits unless the name ends like this.
        let name = format!("{kind}_{number}");
        let prefix = if number == 0 { String::new() } else { format!("{name}/") };
        let (names, places, scopes) = Default::default();
        Self { name, prefix, entries, names, places, scopes }
    }

    /// Names the entries that are new.
    pub fn name_new(&mut self, dialect: Dialect) {
        let new = self.names.len()..self.entries.len();
        let names = Vec::from_iter(self.entries[new.clone()].iter().map(|it| match dialect {
            Dialect::Extended => format!("{}{}", self.prefix, it.name),
            Dialect::MindInsight => for_mindinsight(&self.prefix, it),
        }));
        for name in names.iter().filter(|_| dialect == Dialect::MindInsight) {
            self.scopes.extend(name.match_indices('/').map(|(end, _)| name[..end].to_owned()));
        }
        for (place, mut name) in new.zip(names) {
            while self.places.contains_key(&name) || self.scopes.contains(&name) {
                name += &format!("~{place}");
            }
            self.places.insert(name.clone(), place);
            self.names.push(name);
        }
    }

    /// MindInsight moves a parameter into the scope of each node that reads it.
    pub fn find(&self, name: &str, dialect: Dialect) -> Option<usize> {
        let moved = name.rsplit_once('/').filter(|_| dialect == Dialect::MindInsight);
        self.places.get(name).or_else(|| self.places.get(moved?.1)).copied()
    }
}

/// It refuses some characters, and tells weights and gradients by their names.
fn for_mindinsight(prefix: &str, entry: &Entry) -> String {
    let is_refused = |it: char| "<>\":".contains(it) || it.is_control();
    let parts = entry.name.split('/').filter(|part| !part.is_empty());
    let name = Vec::from_iter(parts).join("/").replace(is_refused, "_");
    if entry.is_parameter() {
        let name = format!("{prefix}{name}").replace('/', ".");
        let is_weight = name.ends_with(".weight") || name.ends_with(".bias");
        return if is_weight { name } else { name + ".weight" };
    }
    match name.strip_prefix("gradients/") {
        Some(rest) => format!("Gradients/{prefix}{rest}"),
        None => format!("Default/{prefix}{name}"),
    }
}
