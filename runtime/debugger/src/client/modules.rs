//! Grows a graph from a probe's reports. A framework's module is a scope there, with its output
//! and its parameters in it.

use std::collections::HashMap;

use rankwise_devices::TensorRef;
use rankwise_watch::inspect::Report;
use rankwise_watch::{Operation, Phase};

use super::outline::{Entry, Outline};

/// An origin's operands are named by the program, which could make up ever more names.
const MAX_OPERANDS: usize = 4096;

/// Which node each name stands for.
#[derive(Debug, Default)]
pub(super) struct Modules {
    reports: HashMap<String, usize>,
    /// The optimiser's step on each parameter's node.
    updates: HashMap<usize, usize>,
    operands: HashMap<(usize, String), usize>,
}

impl Modules {
    /// The report's node, which has the edges of all steps so far. For an update, that of its
    /// parameter too.
    pub fn add(&mut self, outline: &mut Outline, report: &Report<'_>) -> (usize, Option<usize>) {
        let entry = |name: String, kind: &str| Entry::of_report(name, kind, report);
        let own = match (self.reports.get(report.name), report.operation) {
            (Some(&known), _) => known,
            (None, None) => outline.add(entry(report.name.into(), Report::KIND)),
            (None, Some(it)) if is_parameter(it) => outline.add(entry(scoped(it), "parameter")),
            (None, Some(it)) => outline.add(entry(scoped(it), it.kind)),
        };
        if !self.reports.contains_key(report.name) {
            self.reports.insert(report.name.into(), own);
        }
        outline.fit(own, report.tensor);
        let Some(operation) = report.operation else { return (own, None) };
        let (mut node, mut parameter) = (own, None);
        if operation.phase == Phase::Update {
            let new = || entry(format!("optimizer/{}", scoped(operation)), operation.kind);
            node = *self.updates.entry(own).or_insert_with(|| outline.add(new()));
            parameter = Some(own);
        }
        let reads = operation.reads.iter().filter_map(|it| self.reports.get(it.0).copied());
        reads.chain(parameter).for_each(|input| outline.link(input, node));
        (node, parameter)
    }

    pub fn is_trained(&self, parameter: usize) -> bool {
        self.updates.contains_key(&parameter)
    }

    /// The node of something that `reader` has read. What was never reported gets one beside it.
    pub fn operand(
        &mut self,
        outline: &mut Outline,
        reader: usize,
        label: &str,
        tensor: TensorRef<'_>,
    ) -> Option<usize> {
        let key = (reader, label.to_owned());
        if let Some(&known) = self.reports.get(label).or(self.operands.get(&key)) {
            return Some(known);
        }
        let Entry { name, file, line, .. } = &outline.entries[reader];
        let name = format!("{name} reads {}", label.replace('/', "."));
        let entry = Entry::of_tensor(name, "operand", tensor, (file, *line));
        let node = (self.operands.len() < MAX_OPERANDS).then(|| outline.add(entry))?;
        outline.link(node, reader);
        self.operands.insert(key, node);
        Some(node)
    }
}

fn is_parameter(operation: &Operation<'_>) -> bool {
    matches!(operation.phase, Phase::Parameter | Phase::Update)
}

/// Whether it is reported only for an overflow that a loss scaler expects. Sooner or later every
/// operator of the backward pass has one, and they would crowd the modules out of the graph.
pub(super) fn is_clutter(Report { operation, blame, .. }: &Report<'_>) -> bool {
    blame.is_some_and(|it| it.is_expected)
        && operation.is_some_and(|it| it.phase == Phase::Backward && !is_output(split(it.name).1))
}

/// A name's module or parameter, and the rest.
fn split(name: &str) -> (&str, &str) {
    name.split_at(name.find(['#', ':']).unwrap_or(name.len()))
}

fn is_output(rest: &str) -> bool {
    rest.bytes().all(|it| it.is_ascii_digit() || b"#:".contains(&it))
}

/// `blocks.0.mlp#2` is the output of that module's second call: `blocks/0/mlp/output#2`.
fn scoped(Operation { name, phase, .. }: &Operation<'_>) -> String {
    let (path, rest) = split(name);
    let (path, rest) = (path.replace('.', "/"), rest.replace('/', "."));
    let is_output = is_output(&rest);
    match phase {
        Phase::Input => format!("inputs/{}", name.replace('/', ".")),
        Phase::Forward | Phase::Backward if is_output => format!("{path}/output{rest}"),
        _ if is_output => path + &rest,
        _ => format!("{path}/{}", rest.trim_start_matches(':')),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_module_is_a_scope() {
        for (name, phase, expected) in [
            ("blocks.0", Phase::Forward, "blocks/0/output"),
            ("blocks.0.mlp#2:1", Phase::Forward, "blocks/0/mlp/output#2:1"),
            ("blocks.0.mlp.weight", Phase::Update, "blocks/0/mlp/weight"),
            ("blocks.0:scores:31", Phase::Intermediate, "blocks/0/scores:31"),
            ("gradients/blocks.0", Phase::Backward, "gradients/blocks/0/output"),
            ("gradients/head.bias", Phase::Gradient, "gradients/head/bias"),
            ("Net:input0", Phase::Input, "inputs/Net:input0"),
            ("loss:1", Phase::Loss, "loss:1"),
        ] {
            assert_eq!(scoped(&Operation::new(name, "", phase, ("", 1))), expected);
        }
    }
}
