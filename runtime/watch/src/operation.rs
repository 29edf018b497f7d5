//! What a framework's hooks know of a tensor that they report.

use std::fmt;

use rankwise_devices::TensorRef;
use serde::{Deserialize, Serialize};

/// The part of a training step that a tensor belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Phase {
    /// It was fed to the model. A NaN in it may stand for a missing value.
    Input,
    /// A module keeps it, and doesn't train it.
    Buffer,
    /// A parameter, before it is used.
    Parameter,
    /// Code between modules made it, and may yet mask what is not finite.
    Intermediate,
    /// A module's output.
    Forward,
    /// What a backward pass starts from.
    Loss,
    /// A gradient on its way, which may yet be masked.
    Backward,
    /// A parameter's gradient.
    Gradient,
    /// What a rank gives to a collective, or gets from it.
    Reduction,
    /// A parameter, after the optimiser's step.
    Update,
}

impl Phase {
    /// Whether a NaN here is a fault, whatever becomes of it.
    pub(crate) fn refuses_nan(self) -> bool {
        matches!(self, Self::Parameter | Self::Forward | Self::Loss) || self.enters_parameter()
    }

    pub(crate) fn enters_parameter(self) -> bool {
        matches!(self, Self::Gradient | Self::Update)
    }

    pub(crate) fn is_given(self) -> bool {
        matches!(self, Self::Input | Self::Buffer | Self::Parameter)
    }
}

/// Its name in a dump's report.
impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// What made a tensor, for [`Probe::report_operation`](crate::Probe::report_operation).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Operation<'a> {
    /// The tensor's name, with its scopes joined by `.` or `/`. A gradient's starts with
    /// `gradients/`. What follows a `#` or a `:` tells a module's calls and outputs apart.
    pub name: &'a str,
    /// The module or parameter that a finding names. By default it is `name`.
    pub owner: &'a str,
    /// The module's class, or the operator.
    pub kind: &'a str,
    /// The part of the step.
    pub phase: Phase,
    /// The source file.
    pub file: &'a str,
    /// The line in that, from 1.
    pub line: u32,
    /// How far the step has come, by a count that is the same on all ranks.
    pub place: u64,
    /// The reports that it read, each with its value if that is still at hand. A tensor that has
    /// not been reported goes by any other name.
    pub reads: &'a [(&'a str, Option<TensorRef<'a>>)],
    /// Whether its code asks for infinities, as a mask's does.
    pub is_mask: bool,
    /// Whether a NaN that was fed may go on from here, as a missing value.
    pub passes_missing: bool,
    /// Whether any NaN may, since the tensor is a by-product such as a metric.
    pub is_by_product: bool,
    /// What the loss has been multiplied by, if the tensor has that factor too.
    pub loss_scale: Option<f64>,
}

impl<'a> Operation<'a> {
    /// One that reads nothing, at the start of its step.
    pub fn new(name: &'a str, kind: &'a str, phase: Phase, (file, line): (&'a str, u32)) -> Self {
        Self {
            name,
            owner: name,
            kind,
            phase,
            file,
            line,
            place: 0,
            reads: &[],
            is_mask: false,
            passes_missing: false,
            is_by_product: false,
            loss_scale: None,
        }
    }

    /// Whether a loss scaler is ready for what is not finite here, and will skip the step.
    pub(crate) fn expects_overflow(&self) -> bool {
        self.loss_scale.is_some_and(rankwise_collectives::expects_overflow)
    }
}
