//! Random graphs give the same bits with and without the passes, observed or not, saved or not.

use fastrand::Rng;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rankwise_runtime::*;

use crate::support::*;

/// A node that may not fit its operands, in which case it is thrown away.
fn grow(graph: &Graph, pool: &[Value], random: &mut Rng) -> Value {
    // Recent values are likelier, which makes chains.
    let mut any =
        || &pool[pool.len() - 1 - random.usize(..pool.len()).min(random.usize(..pool.len()))];
    let (a, b, c) = (any(), any(), any());
    let axis = random.isize(-2..2);
    let reduction = *random.choice(Reduction::ALL).unwrap();
    match random.u8(..26) {
        0..4 => a + b,
        4..6 => a * b,
        6 => a - f64::from(random.u8(..2)),
        7..9 => a.tanh(),
        9 => a.maximum(b).pow_const(random.u8(..3).into()),
        10 => a.gt(b).select(c, 0.5),
        11 => a.cast(DType::F16).cast(DType::F32),
        12..14 => a.reduce(reduction, axis),
        14 => a - a.reduce(reduction, axis).abs().sqrt(),
        15 => a.reduce_all(reduction),
        16 => a.softmax(axis),
        17..19 => a.matmul(b),
        19 => a.t(),
        20 => a.slice(axis, random.isize(..2).max(0)..),
        21 => graph.concat(&[a, b], axis).slice_by(axis, .., 2),
        22 => a.reshape(shape![.., 4]),
        23 => a.broadcast_like(b).stop_gradient() / a.size(-1, DType::F32),
        24 => a.gt(0.0).t().cast(DType::F32).unsqueeze(axis),
        _ => a.all_reduce(ReduceOp::Sum),
    }
}

fn random_graph(seed: u64, size: usize) -> Graph {
    let (graph, mut random) = (Graph::new(), Rng::with_seed(seed));
    let shapes: [&[usize]; 5] = [&[4, 4], &[4, 4], &[4], &[4, 1], &[]];
    let parameter =
        |at: usize| graph.parameter(&format!("p{at}"), self::random(shapes[at], at as u64));
    let mut pool = Vec::from_iter((0..shapes.len()).map(parameter));
    pool.extend([graph.scalar("k", DType::F32), graph.input("x", DType::F32, [4, 4])]);
    while pool.len() < size {
        let value = grow(&graph, &pool, &mut random);
        let is_usable =
            |fact: Fact| fact.fixed_shape().is_some_and(|it| it.len() < 5 && !it.contains(&0));
        pool.extend(value.fact().is_ok_and(is_usable).then_some(value));
    }
    let parameters = graph.parameters();
    pool.extend(pool[size - 1].sum_all().gradients(&parameters).unwrap());
    let mut updates = Vec::new();
    for parameter in &parameters {
        let fits = Vec::from_iter(pool.iter().filter(|it| it.fact().ok() == parameter.fact().ok()));
        let value = *random.choice(&fits).unwrap();
        match random.u8(..4) {
            0 => {}
            1 => updates.push(parameter.assign(value)),
            _ => updates.push(parameter.assign(&(parameter - value * 0.5))),
        }
    }
    let outputs = Vec::from_iter((0..random.usize(1..6)).map(|_| random.choice(&pool).unwrap()));
    define(&outputs, &updates, &graph);
    graph
}

struct Watcher(Rng);

impl Observer for Watcher {
    fn step_started(&mut self, step: &mut Step<'_>) -> Result<(), Stop> {
        (0..3).for_each(|_| step.watch(NodeId(self.0.usize(..step.nodes().len()))));
        Ok(())
    }

    fn after(&mut self, event: &Event<'_>) -> Result<(), Stop> {
        let (makers, mut replayed) = (event.non_finite_makers()?, Vec::new());
        event.replay(|operation| {
            let floats = operation.outputs().iter().flat_map(|it| it.tensor.to_vec::<f32>());
            replayed.extend(floats.flatten().any(f32::is_nan).then(|| operation.node().id()));
        })?;
        // The reverse doesn't hold: a NaN may be passed on, or selected away.
        let is_sound = |&(node, is_nan): &(&Node, bool)| !is_nan || replayed.contains(&node.id());
        assert!(makers.iter().all(is_sound), "{event:?}");
        Ok(())
    }
}

/// All that two runs give and leave. NaNs may differ in their payloads.
fn outcome(builder: SessionBuilder<'_>) -> Vec<(Vec<usize>, Vec<u32>)> {
    let (mut session, x) = (builder.build().unwrap(), random(&[4, 4], 9));
    let mut tensors = Vec::new();
    for k in [0.5, -2.0] {
        tensors.extend(session.run("f0", &feeds!["x" => &x, "k" => k]).unwrap().into_vec());
    }
    tensors.extend((0..5).map(|at| session.parameter(&format!("p{at}")).unwrap()));
    let bits = |x: f32| if x.is_nan() { u32::MAX } else { x.to_bits() };
    tensors
        .iter()
        .map(|it| (it.shape().to_vec(), floats(it).into_iter().map(bits).collect()))
        .collect()
}

pub fn check(seed: u64, size: usize) {
    static WORLD: std::sync::LazyLock<ProcessGroup> = std::sync::LazyLock::new(alone);
    let graph = random_graph(seed, size);
    let loaded = Graph::from_bytes(&graph.to_bytes().unwrap(), &[]).unwrap();
    let on = |graph| builder(graph).world(&*WORLD);
    let expected = outcome(on(&graph).optimize(false));
    assert_eq!(outcome(on(&graph)), expected);
    assert_eq!(outcome(on(&loaded).observer(Watcher(Rng::with_seed(seed)))), expected);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 400, rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn passes_observers_and_saving_change_no_bit(seed: u64, size in 8usize..50) {
        check(seed, size);
    }
}

#[test]
fn compiled_kernels_give_the_same_bits() {
    let (world, jit) = (alone(), jit(false, 2));
    for seed in 0..4 {
        let graph = random_graph(seed, 30);
        let expected = outcome(builder(&graph).world(&world).optimize(false));
        assert_eq!(outcome(Session::builder(&graph).world(&world).jit(jit.clone())), expected);
    }
    assert!(jit.stats().kernels > 10 && jit.stats().interpreted == 0, "{:?}", jit.stats());
}
