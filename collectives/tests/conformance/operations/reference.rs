//! What each rank passes in a case, and what it must hold afterwards.

use super::arithmetic::{is_close, random, reduce};
use super::case::{Case, Form, Kind};

type Tensor = Vec<u8>;

/// One rank's lists of tensors. An operation with one buffer has it as its output.
#[derive(Debug, Default)]
pub struct Script {
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
    pub expected: Vec<Tensor>,
}

/// A script for each rank.
pub fn scripts(case: &Case) -> Vec<Script> {
    let mut rng = fastrand::Rng::with_seed(case.seed);
    let mut scripts: Vec<Script> = case.styles.iter().map(|_| Script::default()).collect();
    for tensor in 0..case.tensors() {
        for (script, [input, output, expected]) in
            scripts.iter_mut().zip(serially(case, tensor, &mut rng))
        {
            script.inputs.push(input);
            script.outputs.push(output);
            script.expected.push(expected);
        }
    }
    scripts
}

/// For each rank: its input, its output before, and its output after.
fn serially(case: &Case, tensor: usize, rng: &mut fastrand::Rng) -> Vec<[Tensor; 3]> {
    let Case { kind, dtype, op, root, .. } = *case;
    let (ranks, width, counts) = (0..case.size(), dtype.size(), case.counts(tensor, 0));
    let range = |sender: usize, part: usize| {
        let counts = case.counts(tensor, sender);
        let start: usize = counts[..part].iter().sum();
        start * width..(start + counts[part]) * width
    };
    let is_omitted = |rank: usize| rank != root && case.styles[rank].omits;
    let len = |rank: usize| match kind {
        Kind::Scatter if is_omitted(rank) => 0,
        Kind::Scatter | Kind::ReduceScatter | Kind::AllToAll => {
            case.counts(tensor, rank).iter().sum()
        }
        _ => counts[rank],
    };
    let given: Vec<Tensor> = ranks.clone().map(|rank| random(dtype, len(rank), rng)).collect();
    let whole = match kind {
        _ if kind.reduces() => reduce(dtype, op, &given),
        Kind::AllGather | Kind::Gather => given.concat(),
        _ => given[root].clone(),
    };
    let script = |rank: usize| {
        let mut junk = |bytes: usize| random(dtype, bytes / width, rng);
        let own = given[rank].clone();
        let expected = match kind {
            Kind::Reduce if rank != root => return [Vec::new(), own.clone(), own],
            Kind::Barrier | Kind::Broadcast | Kind::AllReduce | Kind::Reduce => {
                return [Vec::new(), own, whole.clone()];
            }
            Kind::Gather if rank != root => {
                let ignored = junk(if is_omitted(rank) { 0 } else { whole.len() });
                return [own, ignored.clone(), ignored];
            }
            Kind::AllGather | Kind::Gather => whole.clone(),
            Kind::Scatter | Kind::ReduceScatter => whole[range(0, rank)].to_vec(),
            Kind::AllToAll => {
                let parts = ranks.clone().map(|sender| &given[sender][range(sender, rank)]);
                parts.collect::<Vec<_>>().concat()
            }
        };
        let mut output = junk(expected.len());
        if case.form == Form::InPlace {
            output[range(0, rank)].copy_from_slice(&own);
        }
        [own, output, expected]
    };
    ranks.clone().map(script).collect()
}

/// Compares a rank's outputs with its script. Unless `in_rank_order`, rounding may differ.
pub fn judge(
    case: &Case,
    rank: usize,
    script: &Script,
    outputs: &[Tensor],
    in_rank_order: bool,
) -> Result<(), String> {
    let was_reduced = case.kind.reduces() && (case.kind != Kind::Reduce || rank == case.root);
    let is_right = |(found, wanted): (&[u8], &[u8])| {
        found == wanted
            || was_reduced
                && !in_rank_order
                && is_close(case.dtype, case.op, case.size(), found, wanted)
    };
    for (tensor, (found, wanted)) in outputs.iter().zip(&script.expected).enumerate() {
        let pairs = found.chunks(case.dtype.size()).zip(wanted.chunks(case.dtype.size()));
        if found != wanted
            && let Some((index, pair)) = pairs.enumerate().find(|(_, pair)| !is_right(*pair))
        {
            return Err(format!(
                "rank {rank}, tensor {tensor}, element {index}: {:02x?} should be {:02x?}",
                pair.0, pair.1
            ));
        }
    }
    Ok(())
}
