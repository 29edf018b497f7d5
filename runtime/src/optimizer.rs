//! Optimisers, as builders of a graph's updates. They follow `torch.optim`'s formulas and defaults.
//!
//! ```
//! use rankwise_runtime::optimizer::AdamW;
//! use rankwise_runtime::{DType, Device, Graph, ProcessGroup, ReduceOp, Session, Tensor, feeds};
//!
//! let graph = Graph::new();
//! let weights = [graph.parameter("w", Tensor::from_slice(&Device::cpu(), &[3f32, -2.0], &[2])?)];
//! let gradients = (&weights[0] * &weights[0]).sum_all().gradients(&weights)?;
//! let gradients = Vec::from_iter(gradients.iter().map(|it| it.all_reduce(ReduceOp::Avg)));
//! let rate = graph.scalar("rate", DType::F32);
//! graph.define("train", &[], &AdamW::new().weight_decay(0.0).updates(&weights, &gradients, &rate)?)?;
//!
//! let world = ProcessGroup::from_env()?;
//! let mut session = Session::builder(&graph).world(&world).build()?;
//! session.run("train", &feeds! { "rate" => 0.5 })?;
//! assert!((session.parameter("w")?.to_vec::<f32>()?[0] - 2.5).abs() < 1e-6);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The state of a weight `NAME` is in new parameters under `optimizer/NAME/`, which a second call for
//! the same weight shares. `f16` and `bf16` weights have `f32` state. It includes the `remainder` that
//! rounding leaves of each step, so that steps too small for the weight's type still add up.
//!
//! For groups of weights with different settings, call `updates` for each group and join the lists.
//! There is no dampening and no AMSGrad.

use std::borrow::Borrow;

use rankwise_devices::{DType, Device, DeviceId, Tensor};

use crate::{Error, Location, Operand, Result, Update, Value};

const SCOPE: &str = "optimizer/";
const REMAINDER: &str = "remainder";

/// The name of the weight whose state has this name, if it is state.
pub(crate) fn weight_of(name: &str) -> Option<&str> {
    Some(name.strip_prefix(SCOPE)?.rsplit_once('/')?.0)
}

/// Whether a file may lack the parameter of this name, which is then zero: its weight is exact.
pub(crate) fn is_remainder(name: &str) -> bool {
    weight_of(name).is_some() && name.rsplit('/').next() == Some(REMAINDER)
}

/// Stochastic gradient descent. With momentum, its state is `momentum`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use = "an optimiser does nothing until its `updates` are part of a function"]
pub struct Sgd {
    momentum: f64,
    nesterov: bool,
    weight_decay: f64,
}

impl Sgd {
    /// Without momentum or weight decay.
    pub fn new() -> Self {
        Self::default()
    }

    /// The share of the last step's direction that is kept.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Whether to step along the momentum as it will be next.
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }

    /// This much of the weight is added to its gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// One step for each of `weights`, which are float parameters, at the learning `rate`, which is
    /// one number.
    ///
    /// # Errors
    /// If a setting is negative or not finite, or the operands don't fit.
    #[track_caller]
    pub fn updates(
        &self,
        weights: &[impl Borrow<Value>],
        gradients: &[impl Borrow<Value>],
        rate: &Value,
    ) -> Result<Vec<Update>> {
        check("momentum", self.momentum, f64::INFINITY)?;
        check("weight decay", self.weight_decay, f64::INFINITY)?;
        for_each_weight(weights, gradients, rate, |step| {
            let mut direction = step.gradient_with_decay(self.weight_decay);
            if self.momentum != 0.0 {
                let momentum =
                    step.update_state("momentum", |old| old * self.momentum + &direction)?;
                direction =
                    if self.nesterov { direction + momentum * self.momentum } else { momentum };
            }
            Ok(&step.weight - cast(rate, step.dtype) * direction)
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Moments {
    betas: (f64, f64),
    epsilon: f64,
    weight_decay: f64,
    is_decoupled: bool,
}

impl Moments {
    fn step(&self, step: &mut Step, rate: &Value) -> Result<Value> {
        let Self { betas: (first, second), epsilon, weight_decay, is_decoupled } = *self;
        let gradient = step.gradient_with_decay(if is_decoupled { 0.0 } else { weight_decay });
        let mean = step.update_state("mean", |old| old + (&gradient - old) * (1.0 - first))?;
        let square = step
            .update_state("square", |old| old * second + &gradient * &gradient * (1.0 - second))?;

        // Numbers are worked out in f64, where 1 - 0.999^n loses nothing that matters.
        let (count, rate) = (step.count()?.cast(DType::F64), cast(rate, DType::F64));
        let correction = |beta: f64| 1.0 - beta.beside(&count).pow(&count);
        let size = cast(&(&rate / correction(first)), step.dtype);
        let scale = cast(&correction(second).rsqrt(), step.dtype);
        let weight = match is_decoupled && weight_decay != 0.0 {
            true => &step.weight * cast(&(1.0 - rate * weight_decay), step.dtype),
            false => step.weight.clone(),
        };
        Ok(weight - size * mean / (square.sqrt() * scale + epsilon))
    }
}

macro_rules! adam {
    ($(#[$about:meta])* $name:ident, $is_decoupled:literal, $decay:literal, $about_decay:literal) => {
        $(#[$about])*
        ///
        /// Its state is `mean`, `square`, and the number of `steps` so far.
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[must_use = "an optimiser does nothing until its `updates` are part of a function"]
        pub struct $name(Moments);

        impl Default for $name {
            fn default() -> Self {
                Self::new()
            }
        }

        impl $name {
            #[doc = concat!("With betas of 0.9 and 0.999, an epsilon of 1e-8, and a weight decay of ", $decay, ".")]
            pub fn new() -> Self {
                let (betas, epsilon) = ((0.9, 0.999), 1e-8);
                Self(Moments { betas, epsilon, weight_decay: $decay, is_decoupled: $is_decoupled })
            }

            /// The shares that are kept of the running means of the gradient, and of its square.
            pub fn betas(self, first: f64, second: f64) -> Self {
                Self(Moments { betas: (first, second), ..self.0 })
            }

            /// What is added to the divisor.
            pub fn epsilon(self, epsilon: f64) -> Self {
                Self(Moments { epsilon, ..self.0 })
            }

            #[doc = $about_decay]
            pub fn weight_decay(self, weight_decay: f64) -> Self {
                Self(Moments { weight_decay, ..self.0 })
            }

            /// One step for each of `weights`, which are float parameters, at the learning `rate`,
            /// which is one number.
            ///
            /// # Errors
            /// If a setting is negative or not finite, a beta is 1 or more, or the operands don't fit.
            #[track_caller]
            pub fn updates(
                &self,
                weights: &[impl Borrow<Value>],
                gradients: &[impl Borrow<Value>],
                rate: &Value,
            ) -> Result<Vec<Update>> {
                check("first beta", self.0.betas.0, 1.0)?;
                check("second beta", self.0.betas.1, 1.0)?;
                check("epsilon", self.0.epsilon, f64::INFINITY)?;
                check("weight decay", self.0.weight_decay, f64::INFINITY)?;
                for_each_weight(weights, gradients, rate, |step| self.0.step(step, rate))
            }
        }
    };
}

adam! {
    /// Adam.
    Adam, false, 0.0, "This much of the weight is added to its gradient."
}

adam! {
    /// Adam, with a weight decay that bypasses the running means.
    AdamW, true, 0.01, "A step takes this share of the weight away, times the learning rate."
}

fn check(what: &str, value: f64, limit: f64) -> Result<()> {
    let wrong = || Error::Argument(format!("the {what} is {value}, and must be in 0..{limit}"));
    (0.0..limit).contains(&value).then_some(()).ok_or_else(wrong)
}

fn cast(value: &Value, dtype: DType) -> Value {
    if value.dtype_or_default() == dtype { value.clone() } else { value.cast(dtype) }
}

/// One weight's step, while it is built.
struct Step {
    /// That of the state, in which `weight` and `gradient` are given.
    dtype: DType,
    weight: Value,
    gradient: Value,
    shape: Vec<usize>,
    device: Device,
    scope: String,
    updates: Vec<Update>,
}

impl Step {
    fn gradient_with_decay(&self, decay: f64) -> Value {
        if decay == 0.0 { self.gradient.clone() } else { &self.gradient + &self.weight * decay }
    }

    /// The parameter of this name, which is made of zeros unless it exists.
    fn state(&self, name: &str, dtype: DType, shape: &[usize]) -> Result<Value> {
        let graph = self.weight.graph();
        graph.value(&format!("{}/{name}", self.scope)).or_else(|_| {
            // The graph keeps a first value for ever, and this one takes no memory.
            let stored = if self.device.id() == DeviceId::Cpu { &[] } else { shape };
            let zeros = Tensor::zeros(&self.device, dtype, stored)?.broadcast_to(shape)?;
            Ok(graph.parameter(name, zeros))
        })
    }

    fn update_state(&mut self, name: &str, next: impl FnOnce(&Value) -> Value) -> Result<Value> {
        let old = self.state(name, self.dtype, &self.shape)?;
        let new = next(&old);
        self.updates.push(old.assign(&new));
        Ok(new)
    }

    /// Descends from the `narrow` weight with its remainder, which is what `f32` would have held.
    fn rounded(
        &mut self,
        narrow: &Value,
        descend: impl Fn(&mut Self) -> Result<Value>,
    ) -> Result<Value> {
        let own = narrow.dtype_or_default();
        let remainder = self.state(REMAINDER, self.dtype, &self.shape)?;
        let exact = &self.weight + &remainder;
        // A weight that was set from outside may be smaller than the last one's remainder.
        self.weight = exact.cast(own).eq(narrow).select(&exact, &self.weight);
        let next = descend(self)?;
        let rounded = next.cast(own);
        self.updates.push(remainder.assign(&(next - rounded.cast(self.dtype))));
        Ok(rounded)
    }

    /// The number of this step, from 1.
    fn count(&mut self) -> Result<Value> {
        let old = self.state("steps", DType::I64, &[])?;
        let new = &old + 1;
        self.updates.push(old.assign(&new));
        Ok(new)
    }
}

/// Checks the operands, and has `descend` give each weight's next value.
#[track_caller]
fn for_each_weight(
    weights: &[impl Borrow<Value>],
    gradients: &[impl Borrow<Value>],
    rate: &Value,
    descend: impl Fn(&mut Step) -> Result<Value>,
) -> Result<Vec<Update>> {
    let refuse = |reason: String| Err(Error::Argument(reason));
    let (graph, number, caller) = (rate.graph(), rate.fact()?, Location::caller());
    if weights.len() != gradients.len() {
        return refuse(format!(
            "there are {} weights and {} gradients",
            weights.len(),
            gradients.len()
        ));
    } else if !number.is_float() || number.rank() != Some(0) {
        return refuse(format!("the learning rate must be one float, and not {number}"));
    }
    let mut updates = Vec::new();
    for (weight, gradient) in weights.iter().zip(gradients) {
        let (weight, gradient): (&Value, &Value) = (weight.borrow(), gradient.borrow());
        let (name, fact, slope) = (weight.name()?, weight.fact()?, gradient.fact()?);
        let id = graph.own(weight)?.node;
        if !(graph.definition().node(id).is_parameter() && fact.is_float()) {
            return refuse(format!("the weight {name} is not a parameter of floats"));
        } else if !(slope.is_float() && slope.has_shape_of(&fact)) {
            return refuse(format!("{name} is {fact}, and can't have a gradient of {slope}"));
        }
        let own = weight.dtype_or_default();
        let dtype = if own == DType::F64 { own } else { DType::F32 };
        let scope = format!("{SCOPE}{name}");
        let _scope = graph.enter(scope.clone(), Some(caller.clone()));
        let mut step = Step {
            dtype,
            weight: cast(weight, dtype),
            gradient: cast(gradient, dtype),
            shape: fact.fixed_shape().unwrap_or_default(),
            device: Device::open(fact.device)?,
            scope,
            updates: Vec::new(),
        };
        let next = if own == dtype { descend(&mut step)? } else { step.rounded(weight, &descend)? };
        next.id()?;
        updates.push(weight.assign(&next));
        updates.append(&mut step.updates);
    }
    Ok(updates)
}
