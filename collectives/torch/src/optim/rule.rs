//! `torch.optim`'s formulas, on slices.
//!
//! Each operation is rounded by itself, so hosts with different vectors get the same bits.

use std::ops::{Add, Div, Mul, Sub};

use pyo3::prelude::*;

/// What an update is worked out in.
pub(super) trait Float:
    Copy
    + PartialOrd
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
{
    const ZERO: Self;

    fn of(value: f64) -> Self;
    fn sqrt(self) -> Self;
}

macro_rules! float {
    ($($float:ty),*) => {$(
        impl Float for $float {
            const ZERO: Self = 0.0;

            #[inline(always)]
            fn of(value: f64) -> Self {
                value as Self
            }

            #[inline(always)]
            fn sqrt(self) -> Self {
                self.sqrt()
            }
        }
    )*};
}

float!(f32, f64);

/// One parameter's step, with all that doesn't depend on the element worked out.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rule {
    rate: f64,
    /// The gradient is multiplied by this, and then has `decay` of the weight added.
    scale: f64,
    decay: f64,
    method: Method,
}

#[derive(Clone, Copy, Debug)]
enum Method {
    Plain,
    /// The buffer becomes `kept` of itself and `added` of the gradient.
    Momentum {
        kept: f64,
        added: f64,
        nesterov: Option<f64>,
    },
    /// `shrink` is what decoupled decay leaves of the weight.
    Adam {
        betas: [f64; 2],
        correction: f64,
        epsilon: f64,
        shrink: f64,
        amsgrad: bool,
    },
}

/// A group's settings, by `torch.optim`'s names.
#[derive(Clone, Copy, Debug, FromPyObject)]
#[pyo3(from_item_all)]
pub(super) struct Settings {
    lr: f64,
    weight_decay: f64,
    maximize: bool,
    #[pyo3(default)]
    momentum: f64,
    #[pyo3(default)]
    dampening: f64,
    #[pyo3(default)]
    nesterov: bool,
    /// Only Adam has them.
    #[pyo3(default)]
    betas: Option<[f64; 2]>,
    #[pyo3(default)]
    eps: f64,
    #[pyo3(default)]
    amsgrad: bool,
    #[pyo3(default)]
    decoupled_weight_decay: bool,
}

impl Rule {
    /// `steps` counts this one, and the gradient is yet to be multiplied by `scale`.
    pub(super) fn new(settings: Settings, steps: f64, scale: f64) -> Self {
        let Settings { lr: mut rate, weight_decay: mut decay, momentum, amsgrad, .. } = settings;
        let method = if let Some(betas) = settings.betas {
            let mut shrink = 1.0;
            if settings.decoupled_weight_decay {
                (shrink, decay) = (1.0 - rate * decay, 0.0);
            }
            rate /= 1.0 - betas[0].powf(steps);
            let correction = (1.0 - betas[1].powf(steps)).sqrt().recip();
            Method::Adam { betas, correction, epsilon: settings.eps, shrink, amsgrad }
        } else if momentum != 0.0 {
            let added = if steps > 1.0 { 1.0 - settings.dampening } else { 1.0 };
            Method::Momentum {
                kept: momentum,
                added,
                nesterov: settings.nesterov.then_some(momentum),
            }
        } else {
            Method::Plain
        };
        Self { rate, scale: if settings.maximize { -scale } else { scale }, decay, method }
    }

    /// How many tensors of state it has.
    pub(super) fn states(&self) -> usize {
        match self.method {
            Method::Plain => 0,
            Method::Momentum { .. } => 1,
            Method::Adam { amsgrad, .. } => 2 + usize::from(amsgrad),
        }
    }

    /// Of `first`, `second` and `third`, its [`states`](Self::states) are as long as the weights.
    /// They start as zeros.
    #[inline(always)]
    pub(super) fn apply<F: Float>(
        &self,
        weights: &mut [F],
        gradients: &[F],
        first: &mut [F],
        second: &mut [F],
        third: &mut [F],
    ) {
        let (rate, scale, decay) = (F::of(self.rate), F::of(self.scale), F::of(self.decay));
        let decays = self.decay != 0.0;
        let slope = |weight: F, gradient: F| match decays {
            true => gradient * scale + weight * decay,
            false => gradient * scale,
        };
        let pairs = weights.iter_mut().zip(gradients);
        match self.method {
            Method::Plain => {
                for (weight, &gradient) in pairs {
                    *weight = *weight - rate * slope(*weight, gradient);
                }
            }
            Method::Momentum { kept, added, nesterov } => {
                let (kept, added, ahead) =
                    (F::of(kept), F::of(added), F::of(nesterov.unwrap_or(0.0)));
                for ((weight, &gradient), buffer) in pairs.zip(first) {
                    let slope = slope(*weight, gradient);
                    *buffer = *buffer * kept + slope * added;
                    let way = if nesterov.is_some() { slope + *buffer * ahead } else { *buffer };
                    *weight = *weight - rate * way;
                }
            }
            Method::Adam { betas, correction, epsilon, shrink, amsgrad } => {
                let (pull, kept, added) =
                    (F::of(1.0 - betas[0]), F::of(betas[1]), F::of(1.0 - betas[1]));
                let (correction, epsilon, shrink) =
                    (F::of(correction), F::of(epsilon), F::of(shrink));
                let follow = |slope: F, mean: &mut F, square: &mut F| {
                    *mean = *mean + (slope - *mean) * pull;
                    *square = *square * kept + added * slope * slope;
                };
                let next = |weight: F, mean: F, square: F| {
                    weight * shrink - rate * mean / (square.sqrt() * correction + epsilon)
                };
                let all = pairs.zip(first.iter_mut().zip(second));
                if amsgrad {
                    for (((weight, &gradient), (mean, square)), largest) in all.zip(third) {
                        follow(slope(*weight, gradient), mean, square);
                        *largest = if *largest > *square { *largest } else { *square };
                        *weight = next(*weight, *mean, *largest);
                    }
                } else {
                    for ((weight, &gradient), (mean, square)) in all {
                        follow(slope(*weight, gradient), mean, square);
                        *weight = next(*weight, *mean, *square);
                    }
                }
            }
        }
    }
}
