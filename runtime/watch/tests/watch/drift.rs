//! Replicas that drift apart. A rank is told some steps later, so these loops have no end.

use rankwise_harness::Job;
use rankwise_runtime::{DType, Graph, ProcessGroup, ReduceOp, Session, TensorRef, feeds};
use rankwise_watch::{Replica, Watch, attach};

use crate::support::*;

fn watched(size: usize, watch: &str, body: impl FnOnce(&ProcessGroup)) {
    let job = Job::new(size).only("auto").env("RANKWISE_WATCH", watch);
    job.env("RANKWISE_WATCH_DIR", "off").run(|_| body(&ProcessGroup::from_env().unwrap()));
}

#[test]
fn a_session_learns_its_replicas_and_names_the_one_that_leaves_them() {
    watched(3, "drift", |world| {
        let graph = Graph::new();
        let (x, slip) = (graph.input("x", DType::F32, [1]), graph.input("slip", DType::F32, [1]));
        let (own, shared) =
            (graph.parameter("own", row(&[0.0])), graph.parameter("w", row(&[0.0])));
        let sum = x.all_reduce(ReduceOp::Sum);
        let updates = [own.assign(&(&own + &x)), shared.assign(&(&shared + &sum + &slip))];
        graph.define("train", &[("sum", &sum)], &updates).unwrap();
        graph.define("evaluate", &[("w", &shared)], &[]).unwrap();
        let mut session = Session::builder(&graph).world(world).build().unwrap();
        attach(&mut session).unwrap();
        let mut errors = (1..).filter_map(|step| {
            if world.rank() == 1 {
                _ = session.run("evaluate", &feeds! {});
            }
            let slip = row(&[f32::from(step == 41 && world.rank() == 0)]);
            let x = row(&[world.rank() as f32 + 1.0]);
            session.run("train", &feeds! { "x" => &x, "slip" => &slip }).err()
        });
        let found = finding(&errors.next().unwrap());
        assert_eq!((found.rank, found.step, &*found.node), (0, 44, "w"));
        assert_eq!(found.deed, "differs from the same on ranks 1-2");
        assert!(found.location.starts_with(file!()));
    });
}

#[test]
fn one_bit_is_found_among_the_ranks_of_a_set() {
    watched(4, "drift@head", |world| {
        let (mut replicas, rank) = (Watch::from_env().unwrap().replicas(), world.rank());
        let (mut weights, set) = (vec![rank as u32 % 2; 160 * 100], (rank % 2).to_string());
        let unwatched = row(&[rank as f32]);
        for step in 1.. {
            weights[35 * 100] ^= u32::from(step == 13 && rank == 3) << 1;
            let tensor = TensorRef::from_slice(&weights, &[160, 100]).unwrap();
            let mut all = [Replica::new("body", &unwatched), Replica::new("head/w", tensor)];
            all.iter_mut().for_each(|it| it.set = Some(&set));
            let compared = replicas.compare(step, &all).map_err(|error| error.to_string());
            if let Err(error) = compared.and_then(|()| world.barrier().map_err(|it| it.to_string()))
            {
                assert_says(&error, "rank 3, step 76: head/w (parameter, at ");
                return assert_says(error, "[30:40] from the same on rank 1 (of two ranks, either");
            }
        }
    });
}
