//! Follows values through a graph, its branches and loops, and the functions that it calls.

use std::cell::Cell;
use std::collections::HashMap;
use std::iter;
use std::rc::Rc;

use super::call::{Attributes, Call};
use super::value::{Axis, Element, Found, MIXES, Scale, UNCLEAR, Value, no_rows, place};
use crate::file::graph::{Constant, Graph, Node, Program};

const MAX_DEPTH: usize = 32;
/// Functions that call functions can multiply a small file's nodes without bound.
const MAX_NODES: usize = 2_000_000;
/// Each pass over a loop's body forgets something of its state, or is the last.
const MAX_PASSES: usize = 16;
const TOO_LARGE: &str = "is too large or nested too deeply to follow";

/// A value, or the doubt about it, which names the node where that arose.
pub(super) type Traced = Result<Rc<Value>, Rc<str>>;

pub(super) fn model(
    program: &Program,
    inputs: Vec<(&str, Value)>,
    outputs: &[&str],
) -> Vec<Traced> {
    let nodes_left = Cell::new(MAX_NODES);
    let values = inputs.into_iter().map(|(name, value)| (name, Some(Ok(value.into())))).collect();
    let mut scope =
        Scope { program, nodes_left: &nodes_left, depth: 0, outer: None, arguments: &[], values };
    scope.run(&program.graph);
    outputs.iter().map(|name| scope.output(name)).collect()
}

struct Scope<'a> {
    program: &'a Program<'a>,
    nodes_left: &'a Cell<usize>,
    depth: usize,
    outer: Option<&'a Scope<'a>>,
    /// The attributes of the function that this is in.
    arguments: &'a Attributes<'a>,
    /// `None` is an input that the function's caller left out.
    values: HashMap<&'a str, Option<Traced>>,
}

/// Why none of a node's outputs can be trusted.
enum Doubt {
    Here(&'static str),
    Earlier(Rc<str>),
}

impl From<&'static str> for Doubt {
    fn from(what: &'static str) -> Self {
        Self::Here(what)
    }
}

impl From<Rc<str>> for Doubt {
    fn from(doubt: Rc<str>) -> Self {
        Self::Earlier(doubt)
    }
}

type Results = Result<Vec<Result<Rc<Value>, Doubt>>, Doubt>;

impl<'a> Scope<'a> {
    fn get(&self, name: &str) -> Option<Traced> {
        match (self.values.get(name), self.outer) {
            _ if name.is_empty() => None,
            (Some(value), _) => value.clone(),
            (None, Some(outer)) => outer.get(name),
            (None, None) => Some(Err(format!("{name:?} is used before it is computed").into())),
        }
    }

    fn output(&self, name: &str) -> Traced {
        self.get(name).unwrap_or_else(|| Err(format!("the output {name:?} has no value").into()))
    }

    fn run(&mut self, graph: &'a Graph<'a>) {
        for weight in &graph.weights {
            self.values.entry(&weight.name).or_insert(Some(Ok(Value::constant(weight).into())));
        }
        for node in &graph.nodes {
            let describe = |doubt: &Doubt| match doubt {
                Doubt::Earlier(doubt) => doubt.clone(),
                Doubt::Here(what) => {
                    let name =
                        iter::once(&node.name).chain(&node.outputs).find(|it| !it.is_empty());
                    let (operator, name) =
                        (node.operator[1].escape_debug(), name.unwrap_or(&node.name));
                    format!("the {operator} node {name:?} {what}").into()
                }
            };
            let results = self.node(node);
            for (place, name) in node.outputs.iter().enumerate() {
                let result = match results.as_ref().map(|results| results.get(place)) {
                    Ok(Some(Ok(value))) => Ok(value.clone()),
                    Ok(Some(Err(doubt))) | Err(doubt) => Err(describe(doubt)),
                    Ok(None) => Err(describe(&UNCLEAR.into())),
                };
                self.values.insert(name, Some(result));
            }
        }
    }

    fn node(&self, node: &Node) -> Results {
        self.nodes_left.set(self.nodes_left.get().checked_sub(1).ok_or(TOO_LARGE)?);
        let mut attributes = Vec::new();
        for attribute in &node.attributes {
            let given = self.arguments.iter().find(|it| it.0 == attribute.reference).map(|it| it.1);
            match given {
                _ if attribute.reference.is_empty() => {
                    attributes.push((&*attribute.name, attribute))
                }
                // Its names would mean the caller's values.
                Some(given) if given.graph.is_some() => return Err(UNCLEAR.into()),
                Some(given) => attributes.push((&*attribute.name, given)),
                None => {}
            }
        }
        let inputs = Vec::from_iter(node.inputs.iter().map(|name| self.get(name)));
        let [domain, name, _] = &node.operator;
        let operator = match (domain.as_str(), self.program.functions.get(&node.operator)) {
            ("" | "ai.onnx" | "ai.onnx.ml" | "com.microsoft", Some(_)) => {
                return Err(UNCLEAR.into());
            }
            (_, Some(function)) => {
                attributes.extend(function.defaults.iter().map(|it| (&*it.name, it)));
                let results = self.enter(function, inputs, None, &attributes)?;
                return Ok(results.into_iter().map(|it| Ok(it?)).collect());
            }
            ("" | "ai.onnx", None) => name.clone(),
            (_, None) => format!("{domain}.{name}"),
        };
        let inputs = inputs.into_iter().map(Option::transpose).collect::<Result<Vec<_>, _>>()?;
        let inputs = Vec::from_iter(inputs.iter().map(Option::as_deref));
        let outputs = node.outputs.iter().rposition(|it| !it.is_empty()).map_or(0, |last| last + 1);
        let outputs = if operator == "Split" { node.outputs.len() } else { outputs };
        let number = MAX_NODES - self.nodes_left.get();
        let call = Call::new(&operator, number, self.program.opset, &inputs, outputs, &attributes);
        match call.operator {
            "Constant" => Ok(vec![Ok(constant(&attributes).into())]),
            "If" => self.branch(&call),
            "Loop" => self.repeat(&call),
            "Scan" => self.scan(&call),
            _ => Ok(call.results()?.into_iter().map(|it| Ok(it?.into())).collect()),
        }
    }

    fn enter(
        &self,
        graph: &Graph,
        inputs: Vec<Option<Traced>>,
        outer: Option<&Scope>,
        arguments: &Attributes,
    ) -> Found<Vec<Traced>> {
        if self.depth == MAX_DEPTH || self.nodes_left.get() == 0 {
            return Err(TOO_LARGE);
        }
        let names = graph.inputs.iter().map(String::as_str);
        let values = names.zip(inputs.into_iter().chain(iter::repeat(None))).collect();
        let Self { program, nodes_left, depth, .. } = *self;
        let mut scope = Scope { program, nodes_left, depth: depth + 1, outer, arguments, values };
        scope.run(graph);
        Ok(graph.outputs.iter().map(|name| scope.output(name)).collect())
    }

    fn subgraph(&self, call: &Call, name: &str, inputs: &[Value]) -> Found<Vec<Traced>> {
        let graph = call.attribute(name).and_then(|it| Graph::read(it.graph?).ok());
        let graph = graph.filter(|graph| graph.inputs.len() == inputs.len()).ok_or(UNCLEAR)?;
        let inputs = inputs.iter().map(|input| Some(Ok(input.clone().into())));
        self.enter(&graph, inputs.collect(), Some(self), self.arguments)
    }

    fn branch(&self, call: &Call) -> Results {
        steers(call.input(0))?;
        let [then, otherwise] = match call.elements(0) {
            Some([Element::Integer(0)]) => [Some("else_branch"), None],
            Some([Element::Integer(_)]) => [Some("then_branch"), None],
            _ => [Some("then_branch"), Some("else_branch")],
        }
        .map(|name| name.map(|name| self.subgraph(call, name, &[])));
        let then = then.ok_or(UNCLEAR)??;
        let otherwise = otherwise.transpose()?.unwrap_or_else(|| then.clone());
        Ok(then.into_iter().zip(otherwise).map(|(a, b)| Ok(a?.either(&*b?)?.into())).collect())
    }

    fn repeat(&self, call: &Call) -> Results {
        steers(call.input(0)).and(steers(call.input(1)))?;
        let scalar = || Value::of(Vec::new());
        let carried = call.inputs.iter().skip(2).map(|it| it.cloned().ok_or(UNCLEAR));
        let condition =
            call.input(1).and_then(|it| it.shape.clone()).map_or_else(scalar, Value::of);
        let state = iter::once(Ok(condition)).chain(carried).collect::<Found<_>>()?;
        let (state, steps) = self.settle(call, state, |state| [&[scalar()][..], state].concat())?;
        steers(state.first())?;
        let stacked = steps.into_iter().map(|step| Ok(stack(&*step?, 0, Axis::Unknown)?.into()));
        Ok(state.into_iter().skip(1).map(|it| Ok(it.into())).chain(stacked).collect())
    }

    fn scan(&self, call: &Call) -> Results {
        let mut state = call.inputs.iter().map(|it| it.cloned()).collect::<Option<Vec<_>>>();
        let state = state.as_mut().filter(|_| call.opset >= 9).ok_or(UNCLEAR)?;
        let scanned = state.split_off(place(-call.integer("num_scan_inputs", 0), state.len())?);
        let axis =
            |name, index| call.integers(name).and_then(|it| it.get(index).copied()).unwrap_or(0);
        let (mut slices, mut len) = (Vec::new(), Axis::Unknown);
        for (index, input) in scanned.iter().enumerate() {
            let mut shape = input.shape.clone().filter(|_| !input.counts()).ok_or(UNCLEAR)?;
            len = shape.remove(place(axis("scan_input_axes", index), shape.len())?);
            no_rows(&[len])?;
            slices.push(input.in_shape(shape));
        }
        let (state, steps) = self.settle(call, state.clone(), |state| [state, &slices].concat())?;
        let stacked = steps
            .into_iter()
            .enumerate()
            .map(|(index, step)| Ok(stack(&*step?, axis("scan_output_axes", index), len)?.into()));
        Ok(state.into_iter().map(|it| Ok(it.into())).chain(stacked).collect())
    }

    /// What holds of a loop's state after any number of steps, and of each step's other outputs.
    fn settle(
        &self,
        call: &Call,
        mut state: Vec<Value>,
        inputs: impl Fn(&[Value]) -> Vec<Value>,
    ) -> Result<(Vec<Value>, Vec<Traced>), Doubt> {
        for _ in 0..MAX_PASSES {
            let mut results = self.subgraph(call, "body", &inputs(&state))?.into_iter();
            let next = |old: &Value| Ok(old.either(&*results.next().ok_or(UNCLEAR)??)?);
            let next = state.iter().map(next).collect::<Result<Vec<_>, Doubt>>()?;
            if next == state {
                return Ok((state, results.collect()));
            }
            state = next;
        }
        Err(UNCLEAR.into())
    }
}

/// Every batch must take the same way through the graph.
fn steers(value: Option<&Value>) -> Found<()> {
    if value.is_none_or(|it| it.is_shared() && it.scale == Scale::None) {
        Ok(())
    } else {
        Err(MIXES)
    }
}

/// The outputs of a loop's steps, along a new axis.
fn stack(step: &Value, axis: i128, len: Axis) -> Found<Value> {
    let Some(mut shape) = step.shape.clone() else { return Ok(step.clone()) };
    shape.insert(place(axis, shape.len() + 1)?, len);
    if step.counts() { Err(UNCLEAR) } else { Ok(step.in_shape(shape)) }
}

fn constant(attributes: &Attributes) -> Value {
    let Some(&(name, given)) = attributes.first() else { return Value::default() };
    let (shape, integers, floats) = match name {
        "value_int" => (vec![], vec![given.integer], vec![]),
        "value_ints" => (vec![given.integers.len() as i64], given.integers.clone(), vec![]),
        "value_float" => (vec![], vec![], vec![given.float]),
        "value_floats" => (vec![given.floats.len() as i64], vec![], given.floats.clone()),
        _ => return given.tensor.as_ref().map(Value::constant).unwrap_or_default(),
    };
    Value::constant(&Constant { shape, integers, floats, name: String::new() })
}
