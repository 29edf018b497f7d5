//! A rank's graph, reduced to what the page shows.

use std::collections::HashMap;

use bytes::Bytes;
use serde::Serialize;

pub struct Graph {
    /// A digest of the graph as it was sent.
    pub id: String,
    pub name: String,
    /// For the page: an array of [`Node`].
    pub json: Bytes,
    pub nodes: HashMap<String, Label>,
}

/// What a hit says of its node.
#[derive(Clone, Default, Serialize)]
pub struct Label {
    pub op: String,
    pub source: Option<Frame>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Frame {
    pub file: String,
    pub line: u32,
    pub code: String,
}

#[derive(Default, Serialize)]
pub struct Node {
    pub name: String,
    pub op: String,
    /// Places in the array.
    pub inputs: Vec<usize>,
    pub outputs: Vec<String>,
    pub attributes: Vec<(String, String)>,
    pub frames: Vec<Frame>,
    pub collective: bool,
}

impl Graph {
    pub fn new(id: String, name: String, nodes: Vec<Node>) -> Result<Self, String> {
        let json = serde_json::to_vec(&nodes).map_err(|error| error.to_string())?;
        let labels = nodes
            .into_iter()
            .map(|node| (node.name, Label { op: node.op, source: node.frames.into_iter().next() }));
        Ok(Self { id, name, json: json.into_boxed_slice().into(), nodes: labels.collect() })
    }

    /// The labels take no more than the JSON does.
    pub fn memory(&self) -> usize {
        2 * self.json.len()
    }
}
