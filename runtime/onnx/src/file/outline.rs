//! A model's inputs and outputs. The field numbers are those of `onnx.proto`.

use std::collections::{BTreeSet, HashSet};

use rankwise_runtime::engine::Dimension;

use super::invalid;
use super::protobuf::Value::{Bytes, Integer};
use super::protobuf::{each, fields, text};
use crate::{Result, types};

/// An input or output, as the file has it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Declared {
    pub(crate) name: String,
    pub(crate) kind: Kind,
    pub(crate) shape: Option<Vec<Dimension>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Kind {
    #[default]
    Undeclared,
    /// With the number of its element type.
    Tensor(u32),
    Other(&'static str),
}

#[derive(Debug, Default)]
pub(crate) struct Outline {
    /// Those that need a value. Old files list their weights among the inputs too.
    pub(crate) inputs: Vec<Declared>,
    /// The names of the others.
    pub(crate) defaulted: Vec<String>,
    pub(crate) outputs: Vec<Declared>,
    pub(crate) operators: BTreeSet<String>,
}

impl Outline {
    pub(crate) fn read(model: &[u8]) -> Result<Self> {
        let (mut outline, mut weights) = (Self::default(), HashSet::new());
        let mut note_weight = |tensor| {
            each(tensor, 8, |name| {
                weights.insert(name);
                Ok(())
            })
        };
        each(model, 7, |graph| {
            each(graph, 1, |node| {
                each(node, 4, |it| text(it).map(|it| outline.operators.extend([it])))
            })?;
            each(graph, 5, &mut note_weight)?;
            each(graph, 15, |sparse| each(sparse, 1, &mut note_weight))?;
            each(graph, 11, |input| declared(input).map(|it| outline.inputs.push(it)))?;
            each(graph, 12, |output| declared(output).map(|it| outline.outputs.push(it)))
        })?;
        let defaulted = outline.inputs.extract_if(.., |it| weights.contains(it.name.as_bytes()));
        outline.defaulted = defaulted.map(|input| input.name).collect();
        if outline.outputs.is_empty() {
            return Err(invalid("it is not an ONNX file, or its graph has no outputs"));
        }
        Ok(outline)
    }
}

fn declared(value_info: &[u8]) -> Result<Declared> {
    let mut found = Declared::default();
    each(value_info, 1, |name| text(name).map(|name| found.name = name))?;
    each(value_info, 2, |type_| {
        fields(type_, |number, value| {
            match (number, value) {
                (1, Bytes(tensor)) => read_tensor_type(tensor, &mut found)?,
                (4, _) => found.kind = Kind::Other("a sequence"),
                (5, _) => found.kind = Kind::Other("a map"),
                (8, _) => found.kind = Kind::Other("a sparse tensor"),
                (9, _) => found.kind = Kind::Other("an optional value"),
                _ => {}
            }
            Ok(())
        })
    })?;
    Ok(found)
}

fn read_tensor_type(tensor_type: &[u8], found: &mut Declared) -> Result<()> {
    fields(tensor_type, |number, value| {
        match (number, value) {
            (1, Integer(code @ 1..)) => found.kind = Kind::Tensor(code as u32),
            (2, Bytes(shape)) => {
                let axes = found.shape.get_or_insert_default();
                each(shape, 1, |axis| dimension(axis).map(|axis| axes.push(axis)))?;
            }
            _ => {}
        }
        Ok(())
    })
}

fn dimension(axis: &[u8]) -> Result<Dimension> {
    let mut found = Dimension::Unknown;
    fields(axis, |number, value| {
        match (number, value) {
            (1, Integer(size)) => found = types::dimension(size as i64, ""),
            (2, Bytes(name)) => found = types::dimension(-1, &String::from_utf8_lossy(name)),
            _ => {}
        }
        Ok(())
    })?;
    Ok(found)
}
