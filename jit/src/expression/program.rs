//! A kernel's outputs, checked and laid out as a list of distinct nodes.

use std::collections::HashMap;
use std::sync::Arc;

use rankwise_devices::{DType, float_mode};

use super::expr::{Kind, Term};
use super::op::supported;
use super::{Expr, Op, Reduction};
use crate::{Error, Result};

/// All that one kernel computes. Programs that are built alike are equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Program {
    /// Operands come before their users.
    pub(crate) nodes: Arc<[Node]>,
    /// `None` for an index that nothing reads.
    pub(crate) inputs: Vec<Option<DType>>,
    pub(crate) scalars: Vec<Option<DType>>,
    pub(crate) outputs: Vec<Output>,
    /// `None` without a reduction.
    pub(crate) axis: Option<isize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Node {
    pub source: Source,
    pub operands: Vec<usize>,
    pub dtype: DType,
    pub extent: Extent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Source {
    Input(usize),
    Scalar(usize),
    Constant(u64),
    Apply(Op),
    Cast,
    Reduce(Reduction),
}

/// What a node has one value for. A *line* is the elements that one reduction gathers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Extent {
    Call,
    Line,
    Element,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Output {
    pub node: usize,
    /// The input that it overwrites.
    pub updates: Option<usize>,
    /// Whether its shape has the axis at 1.
    pub is_reduced: bool,
}

impl Program {
    /// The most inputs, the most scalars, the most outputs and the most reductions.
    pub const MAX_ARGUMENTS: usize = 1024;
    /// The most distinct subexpressions.
    pub const MAX_NODES: usize = 65_536;

    /// A program with no output yet.
    pub fn builder() -> ProgramBuilder {
        ProgramBuilder { outputs: Vec::new(), declared: Vec::new(), axis: -1 }
    }

    /// A program with one output, which reduces along the last axis if at all.
    pub fn new(output: Expr) -> Result<Self> {
        Self::builder().output(output).build()
    }

    /// The dtype of each output, updates included.
    pub fn output_dtypes(&self) -> Vec<DType> {
        self.outputs.iter().map(|output| self.nodes[output.node].dtype).collect()
    }
}

/// Collects the outputs of a [`Program`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ProgramBuilder {
    outputs: Vec<(Expr, Option<usize>)>,
    declared: Vec<(usize, DType)>,
    axis: isize,
}

impl ProgramBuilder {
    /// Adds an output. It has the iteration shape, or, if it depends on the inputs through
    /// reductions alone, that shape with the axis at 1.
    pub fn output(mut self, value: Expr) -> Self {
        self.outputs.push((value, None));
        self
    }

    /// Adds an output that overwrites an input, which must have the whole iteration shape. Every
    /// expression sees the old values. A call passes that tensor among the outputs only.
    pub fn update(mut self, input: usize, value: Expr) -> Self {
        self.declared.push((input, value.dtype()));
        self.outputs.push((value, Some(input)));
        self
    }

    /// Declares an input that no expression needs to read. It takes part in broadcasting.
    pub fn input(mut self, index: usize, dtype: DType) -> Self {
        self.declared.push((index, dtype));
        self
    }

    /// Sets the axis of all reductions. Negative ones count from the end; the default is -1.
    pub fn axis(mut self, axis: isize) -> Self {
        self.axis = axis;
        self
    }

    /// Checks the expressions, and merges equal parts.
    pub fn build(self) -> Result<Program> {
        if self.outputs.is_empty() {
            return Err(Error::NoOutput);
        }
        limit("outputs", self.outputs.len(), Program::MAX_ARGUMENTS)?;
        let mut list = List::default();
        let mut outputs: Vec<Output> = Vec::new();
        for &(ref value, updates) in &self.outputs {
            if let Some(index) = updates.filter(|_| outputs.iter().any(|o| o.updates == updates)) {
                return Err(Error::UpdatedTwice { index });
            }
            let node = list.add(value)?;
            let is_reduced = updates.is_none() && list.nodes[node].extent == Extent::Line;
            outputs.push(Output { node, updates, is_reduced });
        }
        for &(index, dtype) in &self.declared {
            declare(&mut list.inputs, ("input", "inputs"), index, supported(dtype)?)?;
        }
        let List { nodes, inputs, scalars, .. } = list;
        let reductions = nodes.iter().filter(|node| matches!(node.source, Source::Reduce(_)));
        let reductions = reductions.count();
        limit("reductions", reductions, Program::MAX_ARGUMENTS)?;
        let axis = (reductions > 0).then_some(self.axis);
        Ok(Program { nodes: nodes.into(), inputs, scalars, outputs, axis })
    }
}

#[derive(Default)]
struct List {
    nodes: Vec<Node>,
    by_content: HashMap<Node, usize>,
    by_address: HashMap<*const Term, usize>,
    inputs: Vec<Option<DType>>,
    scalars: Vec<Option<DType>>,
}

impl List {
    /// Visits each shared term once, with a stack of its own, since a chain may be very long.
    fn add(&mut self, root: &Expr) -> Result<usize> {
        let mut stack = vec![(&*root.0, Vec::new())];
        let mut index = 0;
        while let Some((term, mut operands)) = stack.pop() {
            if let Some(&known) = self.by_address.get(&std::ptr::from_ref(term)) {
                index = known;
            } else if let Some(next) = term.operands.get(operands.len()) {
                stack.extend([(term, operands), (&*next.0, Vec::new())]);
                continue;
            } else {
                index = self.insert(term, std::mem::take(&mut operands))?;
                self.by_address.insert(term, index);
            }
            if let Some((_, siblings)) = stack.last_mut() {
                siblings.push(index);
            }
        }
        Ok(index)
    }

    fn insert(&mut self, term: &Term, operands: Vec<usize>) -> Result<usize> {
        let dtype = supported(term.dtype)?;
        let widest = operands.iter().map(|&operand| self.nodes[operand].extent).max();
        let widest = widest.unwrap_or(Extent::Call);
        let (source, extent) = match term.kind {
            Kind::Input(index) => {
                declare(&mut self.inputs, ("input", "inputs"), index, dtype)?;
                (Source::Input(index), Extent::Element)
            }
            Kind::Scalar(index) => {
                declare(&mut self.scalars, ("scalar", "scalars"), index, dtype)?;
                (Source::Scalar(index), Extent::Call)
            }
            Kind::Constant(value) => {
                (Source::Constant(float_mode::standard(|| value.bits(dtype))?), Extent::Call)
            }
            Kind::Apply(op) => {
                op.result_dtype(&Vec::from_iter(term.operands.iter().map(Expr::dtype)))?;
                (Source::Apply(op), widest)
            }
            Kind::Cast => (Source::Cast, widest),
            Kind::Reduce(reduction) => {
                reduction.result_dtype(dtype)?;
                (Source::Reduce(reduction), Extent::Line)
            }
        };
        let node = Node { source, operands, dtype, extent };
        let index = *self.by_content.entry(node).or_insert_with_key(|node| {
            self.nodes.push(node.clone());
            self.nodes.len() - 1
        });
        limit("distinct subexpressions", self.nodes.len(), Program::MAX_NODES)?;
        Ok(index)
    }
}

fn declare(
    dtypes: &mut Vec<Option<DType>>,
    (what, plural): (&'static str, &'static str),
    index: usize,
    dtype: DType,
) -> Result<()> {
    limit(plural, index.saturating_add(1), Program::MAX_ARGUMENTS)?;
    dtypes.resize(dtypes.len().max(index + 1), None);
    match *dtypes[index].get_or_insert(dtype) {
        first if first == dtype => Ok(()),
        first => Err(Error::TwoTypes { what, index, first, second: dtype }),
    }
}

fn limit(what: &'static str, count: usize, limit: usize) -> Result<()> {
    if count > limit { Err(Error::TooLarge { what, limit }) } else { Ok(()) }
}
