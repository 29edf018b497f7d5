//! A network that predicts a character from the few before it.
//!
//! ```text
//! characters -> embedding -> dense, tanh -> dense, tanh -> dense, softmax -> probabilities
//!               layer 0      layer 1        layer 2        layer 3
//! ```
//!
//! A matrix is a flat `Vec<f32>`, row after row. Activations have one row for each example.

use crate::text::{CONTEXT, Context, Example};

const EMBEDDING: usize = 16;
const HIDDEN: usize = 128;
const LAST_LAYER: usize = 3;
const MOMENTUM: f32 = 0.9;

#[derive(Clone, Debug)]
pub struct Model {
    /// One matrix for each layer. The embedding has a row for each character. A dense layer has a
    /// row for each input, and then a row of biases.
    pub weights: Vec<Vec<f32>>,
    /// The optimiser's running sum of gradients, shaped like the weights.
    pub velocities: Vec<Vec<f32>>,
    /// How many numbers each layer puts out for one example.
    widths: [usize; LAST_LAYER + 1],
}

/// What the forward pass leaves for the backward pass.
#[derive(Debug)]
pub struct Pass<'a> {
    /// These examples' part of the whole batch's mean cross-entropy.
    pub loss: f32,
    examples: &'a [Example],
    /// The output of each layer but the last.
    outputs: Vec<Vec<f32>>,
    /// The gradient of the loss with respect to the last layer's output, before the softmax.
    error: Vec<f32>,
}

impl Model {
    pub fn random(alphabet_size: usize, seed: u64) -> Self {
        let widths = [CONTEXT * EMBEDDING, HIDDEN, HIDDEN, alphabet_size];
        let mut random = fastrand::Rng::with_seed(seed);
        let mut uniform = |len: usize, bound: f32| -> Vec<f32> {
            (0..len).map(|_| (2.0 * random.f32() - 1.0) * bound).collect()
        };
        let mut weights = vec![uniform(alphabet_size * EMBEDDING, 1.0)];
        for pair in widths.windows(2) {
            let (inputs, outputs) = (pair[0], pair[1]);
            weights.push(uniform((inputs + 1) * outputs, (3.0 / inputs as f32).sqrt()));
        }
        let velocities = weights.iter().map(|matrix| vec![0.0; matrix.len()]).collect();
        Self { weights, velocities, widths }
    }

    /// The probability of each character coming after `context`.
    pub fn predict(&self, context: Context) -> Vec<f32> {
        self.run_layers(&[context]).remove(LAST_LAYER)
    }

    /// Runs `examples`, which are some of a batch of `batch_size`. The losses and gradients of a
    /// batch's shares add up to those of the whole, however unevenly it is shared.
    pub fn forward<'a>(&self, examples: &'a [Example], batch_size: usize) -> Pass<'a> {
        let contexts: Vec<Context> = examples.iter().map(|example| example.context).collect();
        let mut outputs = self.run_layers(&contexts);

        // The loss is -ln p(next). Through the softmax, its gradient is p - onehot(next).
        let (mut loss, mut error) = (0.0, outputs.remove(LAST_LAYER));
        for (row, example) in error.chunks_mut(self.widths[LAST_LAYER]).zip(examples) {
            loss -= row[example.next].ln() / batch_size as f32;
            row[example.next] -= 1.0;
            row.iter_mut().for_each(|x| *x /= batch_size as f32);
        }
        Pass { loss, examples, outputs, error }
    }

    /// Calls `ready(layer, gradients)` as soon as each layer's are known, the last layer first.
    pub fn backward(&self, pass: Pass<'_>, mut ready: impl FnMut(usize, Vec<f32>)) {
        let Pass { examples, outputs, mut error, .. } = pass;
        for layer in (1..=LAST_LAYER).rev() {
            let (weights, width) = (&self.weights[layer], self.widths[layer]);
            let input = &outputs[layer - 1];

            // For y = xW + b: dW = x'dy, and b is a row of W whose input is always 1.
            let mut gradients = vec![0.0; weights.len()];
            for (x, dy) in input.chunks(self.widths[layer - 1]).zip(error.chunks(width)) {
                for (row, &x) in gradients.chunks_mut(width).zip(x.iter().chain(&[1.0])) {
                    add_scaled(row, x, dy);
                }
            }
            ready(layer, gradients);

            // dx = dy W', and then back through the tanh that made x, whose slope is 1 - x^2.
            let rows = weights.chunks(width).take(self.widths[layer - 1]);
            let dx = error.chunks(width).flat_map(|dy| rows.clone().map(|row| dot(dy, row)));
            let slope = |x: f32| if layer > 1 { 1.0 - x * x } else { 1.0 };
            error = dx.zip(input).map(|(dx, &x)| dx * slope(x)).collect();
        }

        // The embedding copied rows, so each row collects the error of its copies.
        let mut gradients = vec![0.0; self.weights[0].len()];
        let characters = examples.iter().flat_map(|example| example.context);
        for (character, dy) in characters.zip(error.chunks(EMBEDDING)) {
            add_scaled(&mut gradients[character * EMBEDDING..][..EMBEDDING], 1.0, dy);
        }
        ready(0, gradients);
    }

    /// One step of gradient descent with momentum, for one layer.
    pub fn update(&mut self, layer: usize, gradients: &[f32], learning_rate: f32) {
        for (velocity, gradient) in self.velocities[layer].iter_mut().zip(gradients) {
            *velocity = MOMENTUM * *velocity + gradient;
        }
        add_scaled(&mut self.weights[layer], -learning_rate, &self.velocities[layer]);
    }

    /// Every layer's output.
    fn run_layers(&self, contexts: &[Context]) -> Vec<Vec<f32>> {
        let row_of = |&character: &usize| &self.weights[0][character * EMBEDDING..][..EMBEDDING];
        let embedded: Vec<f32> = contexts.iter().flatten().flat_map(row_of).copied().collect();
        let mut outputs = vec![embedded];
        for layer in 1..=LAST_LAYER {
            let (weights, width) = (&self.weights[layer], self.widths[layer]);
            let input = &outputs[layer - 1];
            let mut output = vec![0.0; contexts.len() * width];
            for (x, y) in input.chunks(self.widths[layer - 1]).zip(output.chunks_mut(width)) {
                for (row, &x) in weights.chunks(width).zip(x.iter().chain(&[1.0])) {
                    add_scaled(y, x, row);
                }
                if layer == LAST_LAYER {
                    softmax(y);
                } else {
                    y.iter_mut().for_each(|y| *y = y.tanh());
                }
            }
            outputs.push(output);
        }
        outputs
    }
}

fn add_scaled(sum: &mut [f32], scale: f32, terms: &[f32]) {
    sum.iter_mut().zip(terms).for_each(|(sum, term)| *sum += scale * term);
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn softmax(row: &mut [f32]) {
    let largest = row.iter().copied().fold(f32::MIN, f32::max);
    row.iter_mut().for_each(|x| *x = (*x - largest).exp());
    let total: f32 = row.iter().sum();
    row.iter_mut().for_each(|x| *x /= total);
}
