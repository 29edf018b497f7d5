//! Optimisers whose state can be sent to another rank.

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::{Optimizer, ParamsAdamW, SGD};

/// An optimiser that shows all that it keeps between steps, so that a newcomer can be given it.
///
/// candle's `AdamW` hides its moments. A newcomer would start with fresh ones and drift away from
/// the other ranks, so it is refused:
///
/// ```compile_fail,E0277
/// fn train(_: impl rankwise_candle::OptimizerState) {}
/// train(candle_nn::AdamW::new_lr(Vec::new(), 0.1).unwrap());
/// ```
#[diagnostic::on_unimplemented(
    message = "the state of `{Self}` can't be sent to a rank that joins",
    note = "use `rankwise_candle::AdamW` in place of candle's, or implement `OptimizerState`"
)]
pub trait OptimizerState: Optimizer {
    /// What it keeps for `var`, in a fixed order. They are read and set. Counters are among them,
    /// and the learning rate is not.
    fn state_of(&self, var: &Var) -> Vec<Var>;
}

impl OptimizerState for SGD {
    fn state_of(&self, _: &Var) -> Vec<Var> {
        Vec::new()
    }
}

/// AdamW with candle's settings and results, whose moments can be [sent](OptimizerState).
#[derive(Debug)]
pub struct AdamW {
    /// Each weight, with the running means of its gradient and of that one's square.
    weights: Vec<[Var; 3]>,
    steps: Var,
    params: ParamsAdamW,
}

impl AdamW {
    /// With candle's defaults for the other settings.
    pub fn new_lr(vars: Vec<Var>, lr: f64) -> Result<Self> {
        Self::new(vars, ParamsAdamW { lr, ..ParamsAdamW::default() })
    }
}

impl Optimizer for AdamW {
    type Config = ParamsAdamW;

    fn new(vars: Vec<Var>, params: ParamsAdamW) -> Result<Self> {
        let zeros = |like: &Var| Var::zeros(like.shape(), like.dtype(), like.device());
        let floats = vars.iter().filter(|var| var.dtype().is_float());
        let weights = floats.map(|var| Ok([var.clone(), zeros(var)?, zeros(var)?]));
        let steps = Var::zeros((), DType::F64, &Device::Cpu)?;
        Ok(Self { weights: weights.collect::<Result<_>>()?, steps, params })
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        let ParamsAdamW { lr, beta1, beta2, eps, weight_decay } = self.params;
        let steps = self.steps.to_scalar::<f64>()? + 1.0;
        self.steps.set(&Tensor::new(steps, &Device::Cpu)?)?;
        // Moves a running mean, and gives it without its bias towards the first zeros.
        let follow = |mean: &Var, value: &Tensor, beta: f64| {
            mean.set(&(mean.affine(beta, 0.0)? + value.affine(1.0 - beta, 0.0)?)?)?;
            mean.affine((1.0 - beta.powf(steps)).recip(), 0.0)
        };
        for [weight, mean, square] in &self.weights {
            let Some(gradient) = gradients.get(weight) else { continue };
            let spread = follow(square, &gradient.sqr()?, beta2)?.sqrt()?.affine(1.0, eps)?;
            let change = follow(mean, gradient, beta1)?.div(&spread)?.affine(lr, 0.0)?;
            weight.set(&weight.affine(1.0 - lr * weight_decay, 0.0)?.sub(&change)?)?;
        }
        Ok(())
    }

    fn learning_rate(&self) -> f64 {
        self.params.lr
    }

    fn set_learning_rate(&mut self, lr: f64) {
        self.params.lr = lr;
    }
}

impl OptimizerState for AdamW {
    fn state_of(&self, var: &Var) -> Vec<Var> {
        let own = self.weights.iter().filter(|[weight, ..]| weight.id() == var.id());
        own.flat_map(|[_, mean, square]| [mean, square, &self.steps]).cloned().collect()
    }
}
