//! A text as training data. Characters are numbered by their place in its alphabet.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context as _, Result, ensure};

/// How many characters the model sees before the one that it predicts.
pub const CONTEXT: usize = 8;

pub type Context = [usize; CONTEXT];

#[derive(Clone, Copy, Debug)]
pub struct Example {
    pub context: Context,
    pub next: usize,
}

#[derive(Debug)]
pub struct Text {
    alphabet: Vec<char>,
    characters: Vec<char>,
}

impl Text {
    /// Reads a UTF-8 file, or takes the built-in story.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Self::new(include_str!("story.txt")) };
        let read = || Self::new(&std::fs::read_to_string(path)?);
        read().with_context(|| format!("cannot learn from {}", path.display()))
    }

    fn new(text: &str) -> Result<Self> {
        let characters: Vec<char> = text.chars().collect();
        let count = characters.len();
        ensure!(count > CONTEXT, "it has {count} characters, and needs more than {CONTEXT}");
        let mut alphabet = BTreeSet::new();
        alphabet.extend(&characters);
        Ok(Self { alphabet: alphabet.into_iter().collect(), characters })
    }

    pub fn alphabet_size(&self) -> usize {
        self.alphabet.len()
    }

    /// Random examples. The same seed gives the same batch, on any rank.
    pub fn batch(&self, size: usize, seed: u64) -> Vec<Example> {
        let mut random = fastrand::Rng::with_seed(seed);
        (0..size).map(|_| self.example(random.usize(..self.characters.len() - CONTEXT))).collect()
    }

    /// The text's opening, then `length` characters drawn from `predict`'s probabilities.
    pub fn continue_with(&self, length: usize, predict: impl Fn(Context) -> Vec<f32>) -> String {
        let mut random = fastrand::Rng::with_seed(0);
        let mut context = self.example(0).context;
        let mut written = String::from_iter(&self.characters[..CONTEXT]);
        for _ in 0..length {
            let mut left = random.f32();
            let next = predict(context).iter().position(|probability| {
                left -= probability;
                left < 0.0
            });
            context.rotate_left(1);
            context[CONTEXT - 1] = next.unwrap_or(self.alphabet.len() - 1);
            written.push(self.alphabet[context[CONTEXT - 1]]);
        }
        written
    }

    fn example(&self, start: usize) -> Example {
        let number = |i: usize| self.alphabet.partition_point(|&c| c < self.characters[start + i]);
        Example { context: std::array::from_fn(number), next: number(CONTEXT) }
    }
}
