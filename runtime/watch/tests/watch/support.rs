use std::fs::File;
use std::path::Path;

use rankwise_runtime::{DType, Device, Graph, Session, Tensor, TensorRef, Value, feeds, npy};
use rankwise_watch::{Error, Finding, Options, Watch};
use tempfile::TempDir;

pub const INF: f32 = f32::INFINITY;

pub fn options(watch: &str, folder: impl AsRef<Path>) -> Options {
    let mut options = Options::default();
    (options.watch, options.folder) = (Some(watch.into()), folder.as_ref().into());
    options
}

pub fn row(numbers: &[f32]) -> Tensor {
    Tensor::from_slice(&Device::cpu(), numbers, &[numbers.len()]).unwrap()
}

#[track_caller]
pub fn finding(error: &rankwise_runtime::Error) -> Finding {
    Error::of(error).and_then(Error::finding).unwrap_or_else(|| panic!("{error}")).clone()
}

pub fn saved(finding: &Finding, index: usize) -> Vec<f32> {
    let path = finding.folder.as_ref().unwrap().join(finding.tensors[index].file.as_ref().unwrap());
    let mut reader = npy::Reader::new(File::open(path).unwrap()).unwrap();
    let rows = 0..finding.tensors[index].shape[0];
    reader.read_rows(rows, &Device::cpu()).unwrap().to_vec().unwrap()
}

#[track_caller]
pub fn assert_says(text: impl ToString, words: &str) {
    assert!(text.to_string().contains(words), "{words:?} is not in {:?}", text.to_string());
}

/// A watched session, whose function takes a row `x`.
pub struct Watched {
    pub session: Session<'static>,
    pub dumps: TempDir,
}

impl Watched {
    pub fn new(watch: &str, build: impl FnOnce(&Graph, &Value) -> Value) -> Self {
        let graph = Graph::new();
        let y = build(&graph, &graph.input("x", DType::F32, ["n"]));
        graph.define("f", &[("y", &y)], &[]).unwrap();
        Self::of(watch, &graph)
    }

    pub fn of(watch: &str, graph: &Graph) -> Self {
        let (mut session, dumps) = (Session::new(graph).unwrap(), TempDir::new().unwrap());
        Watch::new(options(watch, &dumps)).unwrap().attach(&mut session);
        Self { session, dumps }
    }

    pub fn run(&mut self, x: &[f32]) -> Option<Finding> {
        let feeds = feeds! { "x" => TensorRef::from_slice(x, &[x.len()]).unwrap() };
        self.session.run("f", &feeds).err().map(|error| finding(&error))
    }

    #[track_caller]
    pub fn passes(&mut self, x: &[f32]) {
        assert_eq!(self.run(x), None);
    }

    #[track_caller]
    pub fn blames(&mut self, x: &[f32], node: &str, what: &str) -> Finding {
        let finding = self.run(x).expect("nothing was found");
        assert_eq!((&*finding.node, &*finding.deed), (node, what));
        finding
    }
}
