//! The settings of a model.

/// How a model is run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The threads of one run, the caller's included. The default, 0, means one for each core.
    pub threads: usize,
    /// Whether the shapes that the file declares for its outputs, and the names of its axes, are
    /// true. By default they are taken to be, and outputs go straight into the graph's memory.
    /// Without it, each output's shape is unknown until it has been computed.
    pub trust_shapes: bool,
    /// Whether a GPU may round the operands of `f32` products and convolutions to 10 bits of
    /// fraction, for speed. The default is `false`, unlike the library's own.
    pub allow_tf32: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { threads: 0, trust_shapes: true, allow_tf32: false }
    }
}
