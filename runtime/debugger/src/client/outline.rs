//! A session's graph or a probe's reports, as a server is to know them.

use std::collections::{HashMap, HashSet};

use rankwise_devices::{ElementType, TensorRef};
use rankwise_runtime::{Node, NodeId, ValueId};
use rankwise_watch::Phase;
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
    pub kind: String,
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
            kind: node.kind().into(),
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

    pub fn of_report(name: String, kind: &str, report: &Report<'_>) -> Self {
        let Report { tensor, location, operation, .. } = *report;
        let site = operation.map_or((location.file(), location.line()), |it| (it.file, it.line));
        let is_collective = operation.is_some_and(|it| it.phase == Phase::Reduction);
        Self { is_collective, ..Self::of_tensor(name, kind, tensor, site) }
    }

    pub fn of_tensor(name: String, kind: &str, tensor: TensorRef<'_>, site: (&str, u32)) -> Self {
        let shape = tensor.shape().iter().map(|&size| (Some(size), String::new())).collect();
        Self {
            name,
            kind: kind.into(),
            is_collective: false,
            inputs: Vec::new(),
            outputs: vec![(tensor.element_type(), shape)],
            attributes: String::new(),
            file: site.0.into(),
            line: site.1,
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
    /// Whether the server's copy is out of date.
    pub has_changed: bool,
    places: HashMap<String, usize>,
    scopes: HashSet<String>,
}

impl Outline {
    pub fn new(kind: &str, number: usize, entries: Vec<Entry>) -> Self {
        // MindInsight can list no hits unless the name ends like this.
        let name = format!("{kind}_{number}");
        let prefix = if number == 0 { String::new() } else { format!("{name}/") };
        let (names, places, scopes) = Default::default();
        Self { name, prefix, has_changed: !entries.is_empty(), entries, names, places, scopes }
    }

    pub fn add(&mut self, entry: Entry) -> usize {
        self.has_changed = true;
        self.entries.push(entry);
        self.entries.len() - 1
    }

    pub fn link(&mut self, input: usize, reader: usize) {
        let (value, entry) = (NodeId(input).into(), &mut self.entries[reader]);
        if input != reader && !entry.is_parameter() && !entry.inputs.contains(&value) {
            entry.inputs.push(value);
            self.has_changed = true;
        }
    }

    /// A size that differs from step to step becomes unknown.
    pub fn fit(&mut self, node: usize, tensor: TensorRef<'_>) {
        for ((known, _), &size) in self.entries[node].outputs[0].1.iter_mut().zip(tensor.shape()) {
            self.has_changed |= known.take_if(|known| *known != size).is_some();
        }
    }

    /// The entries, each after those that it reads. A probe's branch that is first taken in a
    /// later step is thus in its place. Edges of several steps may close a cycle, which is cut.
    pub fn in_order(&self) -> Vec<usize> {
        let (mut order, mut is_met) = (Vec::new(), vec![false; self.entries.len()]);
        let mut open = Vec::from_iter((0..self.entries.len()).rev().map(|node| (node, false)));
        while let Some((node, is_ready)) = open.pop() {
            if is_ready {
                order.push(node);
            } else if !std::mem::replace(&mut is_met[node], true) {
                open.push((node, true));
                open.extend(self.entries[node].inputs.iter().rev().map(|it| (it.node.0, false)));
            }
        }
        order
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
