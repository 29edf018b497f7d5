//! Weights in files of their own. The field numbers are those of `onnx.proto`.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use super::invalid;
use super::protobuf::Value::{Bytes, Integer};
use super::protobuf::{fields, text};
use crate::Result;

/// Protocol Buffers' own limit.
const MAX_DEPTH: usize = 100;

#[derive(Clone, Copy)]
enum Message {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    SparseTensor,
    Tensor,
}

/// The files that the model's tensors name, wherever in it they are.
pub(crate) fn locations(model: &[u8]) -> Result<BTreeSet<String>> {
    let mut found = BTreeSet::new();
    search(model, Message::Model, 0, &mut found)?;
    Ok(found)
}

fn search(
    bytes: &[u8],
    message: Message,
    depth: usize,
    found: &mut BTreeSet<String>,
) -> Result<()> {
    use Message::*;
    if depth > MAX_DEPTH {
        return Err(invalid(format!("its messages nest more than {MAX_DEPTH} deep")));
    }
    if let Tensor = message {
        return location(bytes).map(|location| found.extend(location));
    }
    fields(bytes, |number, value| {
        let Bytes(bytes) = value else { return Ok(()) };
        let inner = match (message, number) {
            (Model, 7) | (Attribute, 6 | 11) => Graph,
            (Model, 25) => Function,
            (Function, 7) | (Graph, 1) => Node,
            (Function, 11) | (Node, 5) => Attribute,
            (Graph, 15) | (Attribute, 22 | 23) => SparseTensor,
            (Graph, 5) | (Attribute, 5 | 10) | (SparseTensor, 1 | 2) => Tensor,
            _ => return Ok(()),
        };
        search(bytes, inner, depth + 1, found)
    })
}

fn location(tensor: &[u8]) -> Result<Vec<String>> {
    let (mut is_external, mut locations) = (false, Vec::new());
    fields(tensor, |number, value| {
        match (number, value) {
            (14, Integer(place)) => is_external |= place != 0,
            (13, Bytes(entry)) => {
                let mut pair = [&[][..]; 2];
                fields(entry, |number, value| {
                    if let (1 | 2, Bytes(bytes)) = (number, value) {
                        pair[number as usize - 1] = bytes;
                    }
                    Ok(())
                })?;
                if pair[0] == b"location" {
                    locations.push(text(pair[1])?);
                }
            }
            _ => {}
        }
        Ok(())
    })?;
    Ok(if is_external { locations } else { Vec::new() })
}

/// Refuses a name that would lead out of a folder.
pub(crate) fn check_name(location: &str) -> Result<&Path> {
    let path = Path::new(location);
    let descends =
        path.components().all(|it| matches!(it, Component::Normal(_) | Component::CurDir));
    // To ONNX Runtime, a name with a leading star means an address in memory.
    if descends && !location.is_empty() && !location.starts_with('*') {
        Ok(path)
    } else {
        Err(outside(location))
    }
}

fn outside(location: &str) -> rankwise_runtime::engine::EngineError {
    invalid(format!("its weights are in {location:?}, which is outside the model's folder"))
}

/// The file that the model at the absolute path `model` means by `location`.
pub(crate) fn resolve(model: &Path, location: &str) -> Result<PathBuf> {
    let path = model.with_file_name(check_name(location)?);
    let real = path.canonicalize();
    let real = real.map_err(|error| invalid(format!("its weights are in {path:?}: {error}")))?;
    // In a hub's cache, the model and its weights are links into one other folder.
    let folders = [
        model.parent().and_then(|folder| folder.canonicalize().ok()),
        model.canonicalize().ok().and_then(|model| Some(model.parent()?.to_owned())),
    ];
    match folders.iter().flatten().any(|folder| real.starts_with(folder)) {
        true if real.is_file() => Ok(real),
        true => Err(invalid(format!("its weights are in {path:?}, which is not a file"))),
        false => Err(outside(location)),
    }
}
