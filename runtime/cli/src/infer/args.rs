//! The arguments of `rankwise infer`.

use std::ffi::OsString;
use std::num::NonZero;
use std::path::PathBuf;

use crate::place::Place;
use crate::run;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The model's .onnx file.
    pub model: PathBuf,

    /// Start this many local ranks. Without it, be one rank of the launcher's job.
    #[arg(short = 'n', long, value_name = "N", value_parser = run::count)]
    pub ranks: Option<usize>,

    /// An input, as a .npy, .npz or safetensors file. NAME= may be left out if the model has one
    /// input, or the file has the inputs under their names.
    #[arg(long = "input", value_name = "NAME=FILE", num_args = 1..)]
    pub inputs: Vec<OsString>,

    /// The folder that gets NAME.npy for each output.
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,

    /// Write only these outputs.
    #[arg(long, value_name = "NAME", num_args = 1..)]
    pub only: Vec<String>,

    /// Rows in one run of the model [default: 32]
    #[arg(long, visible_alias = "batch", value_name = "ROWS")]
    pub batch_size: Option<NonZero<usize>>,

    /// Whether to split the inputs along their first axis.
    #[arg(long, ignore_case = true, default_value = "auto")]
    pub split: Split,

    /// Where the model runs: cpu, cuda:N, or cuda for each host's GPUs in turn.
    #[arg(long, default_value = "cpu")]
    pub device: Place,

    /// Threads for each rank [default: the host's cores, shared among its ranks]
    #[arg(long, value_name = "N", value_parser = run::count)]
    pub threads: Option<usize>,

    /// Print the files and the time as one line of JSON.
    #[arg(long)]
    pub json: bool,

    /// Marks the ranks that -n started.
    #[arg(long, hide = true)]
    pub as_rank: bool,
}

impl Args {
    pub fn batch_rows(&self) -> usize {
        self.batch_size.map_or(32, usize::from)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Split {
    /// If the model's graph shows that rows don't affect each other.
    Auto,
    /// Even if it doesn't.
    Always,
    /// Run the model once, on the whole input.
    Never,
}
