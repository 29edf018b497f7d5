//! Compressed sums on real values, for placements that one machine can't form a group with.

use std::collections::{HashMap, VecDeque};

use bytemuck::{cast_slice, cast_slice_mut};
use rankwise_devices::DType;

use super::memory::{Arithmetic, Memory};
use super::{Algorithm, Depth, Step, Topology, depth, emit_in_pieces};
use crate::collective::{Collective, Parts};
use crate::kind::Kind;
use crate::reduce::{Pointers, Reducer, narrow, widen};
use crate::{Compression, ReduceOp};

#[derive(Debug)]
struct Case {
    topology: Topology,
    kind: Kind,
    dtype: DType,
    compression: Compression,
    /// Elements in a rank's result.
    len: usize,
    piece: usize,
}

struct Rank {
    steps: VecDeque<Step>,
    receives: Vec<Step>,
    /// The input, the output and scratch memory.
    buffers: [Vec<u8>; 3],
}

impl Case {
    /// Runs every rank's steps, each until it must wait for a message, and returns their results.
    fn run(&self, inputs: &[Vec<f32>], residuals: &mut [Vec<f32>]) -> Vec<Vec<f32>> {
        let Self { ref topology, kind, dtype, len, piece, .. } = *self;
        let plain = Collective::new(kind, 0, Parts::Even(len * dtype.size()));
        let collective =
            Collective { compression: Some(self.compression), has_residual: true, ..plain };
        let (reducer, mut pointers) =
            (Reducer::new(dtype, ReduceOp::Sum, inputs.len()), Pointers::default());
        let mut arithmetic = Arithmetic::new(reducer.as_ref(), inputs.len(), &mut pointers);
        let mut ranks = Vec::from_iter(inputs.iter().enumerate().map(|(rank, values)| {
            let (mut steps, mut input) = (VecDeque::new(), vec![0; values.len() * dtype.size()]);
            let sink = &mut |step| steps.push_back(step);
            emit_in_pieces(
                &collective,
                Algorithm::Ring,
                topology,
                rank,
                arithmetic.elements,
                piece,
                sink,
            );
            narrow(dtype, cast_slice(values), &mut input);
            let output = input[..len * dtype.size()].to_vec();
            let scratch = vec![0; depth(&collective, topology).scratch_bytes()];
            Rank { steps, receives: Vec::new(), buffers: [input, output, scratch] }
        }));
        let mut messages: HashMap<_, VecDeque<Vec<u8>>> = HashMap::new();
        let left = |ranks: &[Rank]| {
            ranks.iter().map(|it| 2 * it.steps.len() + it.receives.len()).sum::<usize>()
        };
        while let before @ 1.. = left(&ranks) {
            for (rank, Rank { steps, receives, buffers: [input, output, scratch] }) in
                ranks.iter_mut().enumerate()
            {
                let residual = cast_slice_mut(&mut residuals[rank]);
                let memory = &mut Memory { input, output, scratch, residual };
                receives.retain(|&step| {
                    let Step::Receive { from, into } = step else { return false };
                    let message = messages.entry((from, rank)).or_default().pop_front();
                    message.map(|it| memory.write(into).copy_from_slice(&it)).is_none()
                });
                while let Some(&step) =
                    steps.front().filter(|step| !receives.iter().any(|it| step.conflicts_with(it)))
                {
                    match step {
                        Step::Send { to, from } => {
                            messages
                                .entry((rank, to))
                                .or_default()
                                .push_back(memory.read(from).to_vec());
                        }
                        Step::Receive { .. } => receives.push(step),
                        local => arithmetic.compute(local, memory),
                    }
                    steps.pop_front();
                }
            }
            assert!(left(&ranks) < before, "a deadlock in {self:?}");
        }
        Vec::from_iter(ranks.iter().map(|Rank { buffers: [_, output, _], .. }| {
            let mut values = vec![0.0; len];
            widen(dtype, output, cast_slice_mut(&mut values));
            values
        }))
    }
}

#[test]
fn on_any_placement_a_result_and_the_residuals_add_up_to_what_was_given() {
    let mut random = fastrand::Rng::with_seed(22);
    for _ in 0..150 {
        let (size, width) = (random.usize(2..12), random.usize(2..5));
        let hosts = Vec::from_iter(
            (0..size).map(|rank| if rank < 2 { rank } else { random.usize(..width) }),
        );
        let mut topology = Topology::new(&hosts);
        topology.depth = Depth::of(random.u8(..5));
        let case = Case {
            topology,
            kind: random.choice([Kind::AllReduce, Kind::ReduceScatter]).unwrap(),
            dtype: random.choice([DType::F32, DType::F32, DType::BF16, DType::F16]).unwrap(),
            compression: *random.choice(Compression::ALL).unwrap(),
            len: random.usize(1..1500),
            piece: random.choice([8, 64, 1024, 4096, 256 << 10]).unwrap(),
        };
        let parts = if case.kind == Kind::AllReduce { 1 } else { size };
        // Sixteenths, which every dtype holds.
        let mut draw = |scale: f32| {
            let mut values =
                || (0..case.len * parts).map(|_| f32::from(random.i8(-16..=16)) * scale).collect();
            Vec::from_iter((0..size).map(|_| values()))
        };
        let (inputs, mut residuals): (Vec<Vec<f32>>, Vec<Vec<f32>>) =
            (draw(1.0 / 16.0), draw(1.0 / 256.0));
        let total = |all: &[Vec<f32>], index: usize| all.iter().map(|it| it[index]).sum::<f32>();
        let given = Vec::from_iter(
            (0..case.len * parts).map(|at| total(&inputs, at) + total(&residuals, at)),
        );

        let results = case.run(&inputs, &mut residuals);
        assert!(parts > 1 || results.iter().all(|it| *it == results[0]), "{case:?}");
        let bound = 2.5 * size as f32 * case.compression.rounding_error();
        for (index, result) in results[..parts].concat().into_iter().enumerate() {
            let owed = total(&residuals, index);
            let last_rounding = if case.dtype == DType::F32 { 0.0 } else { result.abs() / 256.0 };
            assert!(
                (result + owed - given[index]).abs() <= 1e-5 + last_rounding,
                "element {index} of {case:?}"
            );
            assert!(owed.abs() <= bound, "element {index} of {case:?}");
        }
    }
}
