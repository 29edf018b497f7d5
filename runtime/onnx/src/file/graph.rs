//! A model's nodes, functions and small constants. The field numbers are those of `onnx.proto`.

use std::collections::HashMap;

use super::protobuf::Value::{Bytes, Float, Integer};
use super::protobuf::{each, fields, text};
use crate::Result;

/// Larger tensors are weights, whose values don't decide any shape.
pub(crate) const MAX_ELEMENTS: usize = 256;

#[derive(Debug, Default)]
pub(crate) struct Program<'a> {
    pub(crate) graph: Graph<'a>,
    /// The version of ONNX's own operators.
    pub(crate) opset: u64,
    /// By domain, name and overload.
    pub(crate) functions: HashMap<[String; 3], Graph<'a>>,
}

/// A graph, or the body of a function.
#[derive(Debug, Default)]
pub(crate) struct Graph<'a> {
    pub(crate) inputs: Vec<String>,
    pub(crate) outputs: Vec<String>,
    pub(crate) weights: Vec<Constant>,
    pub(crate) nodes: Vec<Node<'a>>,
    /// The values of a function's attributes that its caller leaves out.
    pub(crate) defaults: Vec<Attribute<'a>>,
}

#[derive(Debug, Default)]
pub(crate) struct Node<'a> {
    pub(crate) name: String,
    /// Its domain, name and overload.
    pub(crate) operator: [String; 3],
    pub(crate) inputs: Vec<String>,
    pub(crate) outputs: Vec<String>,
    pub(crate) attributes: Vec<Attribute<'a>>,
}

#[derive(Debug, Default)]
pub(crate) struct Attribute<'a> {
    pub(crate) name: String,
    /// In a function: the caller's attribute that gives the value.
    pub(crate) reference: String,
    pub(crate) integer: i64,
    pub(crate) integers: Vec<i64>,
    pub(crate) float: f32,
    pub(crate) floats: Vec<f32>,
    pub(crate) text: &'a [u8],
    pub(crate) tensor: Option<Constant>,
    /// For [`Graph::read`].
    pub(crate) graph: Option<&'a [u8]>,
}

/// Only a small tensor of `bool`, `int32`, `int64` or `float` has its elements here.
#[derive(Debug, Default)]
pub(crate) struct Constant {
    pub(crate) name: String,
    pub(crate) shape: Vec<i64>,
    pub(crate) integers: Vec<i64>,
    pub(crate) floats: Vec<f32>,
}

impl<'a> Program<'a> {
    pub(crate) fn read(model: &'a [u8]) -> Result<Self> {
        let mut program = Self::default();
        each(model, 7, |graph| program.graph.merge(graph))?;
        each(model, 8, |import| {
            let (mut is_onnx, mut version) = (true, 0);
            fields(import, |number, value| {
                match (number, value) {
                    (1, Bytes(domain)) => is_onnx = matches!(domain, b"" | b"ai.onnx"),
                    (2, Integer(number)) => version = number,
                    _ => {}
                }
                Ok(())
            })?;
            if is_onnx {
                program.opset = version;
            }
            Ok(())
        })?;
        each(model, 25, |bytes| function(bytes).map(|it| program.functions.extend([it])))?;
        Ok(program)
    }
}

impl<'a> Graph<'a> {
    pub(crate) fn read(bytes: &'a [u8]) -> Result<Self> {
        let mut graph = Self::default();
        graph.merge(bytes).map(|()| graph)
    }

    fn merge(&mut self, graph: &'a [u8]) -> Result<()> {
        let name = |info, names: &mut Vec<_>| each(info, 1, |it| text(it).map(|it| names.push(it)));
        each(graph, 1, |bytes| node(bytes).map(|it| self.nodes.push(it)))?;
        each(graph, 5, |bytes| constant(bytes).map(|it| self.weights.push(it)))?;
        each(graph, 11, |info| name(info, &mut self.inputs))?;
        each(graph, 12, |info| name(info, &mut self.outputs))?;
        each(graph, 15, |bytes| sparse_constant(bytes).map(|it| self.weights.push(it)))
    }
}

fn function(bytes: &[u8]) -> Result<([String; 3], Graph<'_>)> {
    let (mut key, mut body) = (<[String; 3]>::default(), Graph::default());
    fields(bytes, |number, value| {
        match (number, value) {
            (10, Bytes(it)) => key[0] = text(it)?,
            (1, Bytes(it)) => key[1] = text(it)?,
            (13, Bytes(it)) => key[2] = text(it)?,
            (4, Bytes(it)) => body.inputs.push(text(it)?),
            (5, Bytes(it)) => body.outputs.push(text(it)?),
            (7, Bytes(it)) => body.nodes.push(node(it)?),
            (11, Bytes(it)) => body.defaults.push(attribute(it)?),
            _ => {}
        }
        Ok(())
    })?;
    Ok((key, body))
}

fn node(bytes: &[u8]) -> Result<Node<'_>> {
    let mut node = Node::default();
    fields(bytes, |number, value| {
        match (number, value) {
            (1, Bytes(it)) => node.inputs.push(text(it)?),
            (2, Bytes(it)) => node.outputs.push(text(it)?),
            (3, Bytes(it)) => node.name = String::from_utf8_lossy(it).into(),
            (7, Bytes(it)) => node.operator[0] = text(it)?,
            (4, Bytes(it)) => node.operator[1] = text(it)?,
            (8, Bytes(it)) => node.operator[2] = text(it)?,
            (5, Bytes(it)) => node.attributes.push(attribute(it)?),
            _ => {}
        }
        Ok(())
    })?;
    Ok(node)
}

fn attribute(bytes: &[u8]) -> Result<Attribute<'_>> {
    let mut found = Attribute::default();
    fields(bytes, |number, value| {
        match (number, value) {
            (1, Bytes(it)) => found.name = text(it)?,
            (2, Float(it)) => found.float = it,
            (3, Integer(it)) => found.integer = it as i64,
            (4, Bytes(it)) => found.text = it,
            (5, Bytes(it)) => found.tensor = Some(constant(it)?),
            (6, Bytes(it)) => found.graph = Some(it),
            (7, _) => found.floats.extend(value.floats()),
            (8, _) => found.integers.extend(value.integers()),
            (21, Bytes(it)) => found.reference = text(it)?,
            (22, Bytes(it)) => found.tensor = Some(sparse_constant(it)?),
            _ => {}
        }
        Ok(())
    })?;
    Ok(found)
}

fn constant(tensor: &[u8]) -> Result<Constant> {
    let (mut found, mut code, mut data) = (Constant::default(), 0, Vec::new());
    fields(tensor, |number, value| {
        match (number, value) {
            (1, _) => found.shape.extend(value.integers()),
            (2, Integer(it)) => code = it,
            (8, Bytes(it)) => found.name = text(it)?,
            // A varint takes up to 10 bytes.
            (_, Bytes(it)) if it.len() > 10 * MAX_ELEMENTS => {}
            (4 | 5 | 7 | 9, _) if data.len() <= MAX_ELEMENTS => data.push((number, value)),
            _ => {}
        }
        Ok(())
    })?;
    for (number, value) in data {
        let integers = &mut found.integers;
        match (code, number, value) {
            (1, 4 | 9, _) => found.floats.extend(value.floats()),
            (6 | 9, 5, _) | (7, 7, _) => integers.extend(value.integers()),
            (6, 9, Bytes(raw)) => {
                integers.extend(raw.as_chunks().0.iter().map(|it| i32::from_le_bytes(*it) as i64));
            }
            (7, 9, Bytes(raw)) => {
                integers.extend(raw.as_chunks().0.iter().map(|it| i64::from_le_bytes(*it)));
            }
            (9, 9, Bytes(raw)) => integers.extend(raw.iter().map(|&it| i64::from(it != 0))),
            _ => {}
        }
    }
    Ok(found)
}

fn sparse_constant(sparse: &[u8]) -> Result<Constant> {
    let mut found = Constant::default();
    fields(sparse, |number, value| {
        match (number, value) {
            (1, Bytes(values)) => found.name = constant(values)?.name,
            (3, _) => found.shape.extend(value.integers()),
            _ => {}
        }
        Ok(())
    })?;
    Ok(found)
}
