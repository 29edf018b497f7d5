//! The kernels, and the tensors that they are called on.

use std::fmt;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use rankwise_jit::{
    DType, Expr, Jit, Kernel, Options, Program, Reduction, Scalar, TensorMut, TensorRef,
};

const WIDTH: usize = 1024;
/// In elements. PyTorch aligns its tensors to a cache line too.
const ALIGNMENT: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Case {
    MulAdd,
    BiasGelu,
    Softmax,
    Adam,
}

impl Case {
    pub fn program(self) -> rankwise_jit::Result<Program> {
        let [a, b, c, d] = [0, 1, 2, 3].map(|index| Expr::input(index, DType::F32));
        match self {
            Self::MulAdd => Program::new(a * b + c),
            Self::BiasGelu => Program::new((a + b).gelu()),
            Self::Softmax => {
                let x = a * 0.125;
                let e = (&x - x.reduce(Reduction::Max)).exp();
                Program::new(&e / e.reduce(Reduction::Sum))
            }
            Self::Adam => {
                let (m, v) = (c * 0.9 + &b * 0.1, d * 0.999 + &b * &b * 0.001);
                let p = a - Expr::scalar(0, DType::F32) * &m / (v.sqrt() + 1e-8);
                Program::builder().update(0, p).update(2, m).update(3, v).build()
            }
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.pad(value.get_name()))
    }
}

/// Four tensors of one shape, on the ordinary heap, with values from 0 to 1.
#[derive(Debug)]
pub struct Tensors {
    shape: [usize; 2],
    memory: [Vec<f32>; 4],
}

impl Tensors {
    pub fn new(elements: usize) -> Result<Self> {
        let width = elements.min(WIDTH);
        let (mut state, mut memory) = (1u32, [const { Vec::new() }; 4]);
        let mut random = || {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            (state >> 8) as f32 / (1 << 24) as f32
        };
        for values in &mut memory {
            let reserved = values.try_reserve_exact(elements + ALIGNMENT);
            reserved
                .with_context(|| format!("no memory for four tensors of {elements} elements"))?;
            values.resize_with(elements + ALIGNMENT, &mut random);
        }
        Ok(Self { shape: [elements / width, width], memory })
    }

    pub fn repeat(&mut self, case: Case, kernel: &Kernel, calls: usize) -> Result<()> {
        let shape = self.shape;
        let [a, b, c, d] = self.slices();
        let read = |values| TensorRef::from_slice::<f32>(values, &shape);
        let (inputs, outputs) = match case {
            Case::MulAdd => (vec![read(a)?, read(b)?, read(c)?], vec![d]),
            Case::BiasGelu => {
                let bias = TensorRef::from_slice(&b[b.len() - shape[1]..], &shape[1..])?;
                (vec![read(a)?, bias], vec![d])
            }
            Case::Softmax => (vec![read(a)?], vec![d]),
            Case::Adam => (vec![read(b)?], vec![a, c, d]),
        };
        let outputs = outputs.into_iter().map(|values| TensorMut::from_slice(values, &shape));
        let mut outputs = outputs.collect::<Result<Vec<_>, _>>()?;
        let scalars: &[Scalar] = if case == Case::Adam { &[Scalar::Float(1e-3)] } else { &[] };
        Ok((0..calls).try_for_each(|_| kernel.run(&inputs, scalars, &mut outputs))?)
    }

    /// What one call should leave in each tensor's last row.
    pub fn interpret_last_row(&mut self, case: Case) -> Result<[Vec<f32>; 4]> {
        let mut alone = Self::new(self.shape[1])?;
        for (copy, row) in alone.slices().into_iter().zip(self.last_rows()) {
            copy.copy_from_slice(&row);
        }
        let mut options = Options::default();
        (options.threads, options.interpret) = (Some(1), true);
        alone.repeat(case, &Jit::new(options)?.kernel(&case.program()?)?, 1)?;
        Ok(alone.last_rows())
    }

    pub fn check_last_row(&mut self, expected: &[Vec<f32>; 4]) -> Result<()> {
        ensure!(self.last_rows() == *expected, "the kernel and the interpreter disagree");
        Ok(())
    }

    fn last_rows(&mut self) -> [Vec<f32>; 4] {
        let width = self.shape[1];
        self.slices().map(|values| values[values.len() - width..].to_vec())
    }

    fn slices(&mut self) -> [&mut [f32]; 4] {
        self.memory.each_mut().map(|values| {
            let skipped = (values.as_ptr().addr() / size_of::<f32>()).wrapping_neg() % ALIGNMENT;
            &mut values[skipped..][..self.shape[0] * self.shape[1]]
        })
    }
}
