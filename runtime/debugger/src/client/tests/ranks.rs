//! Jobs of two processes, each with a server of its own.

use std::time::Duration;

use rankwise_collectives::Cause;
use rankwise_harness::{Job, Rank};
use rankwise_runtime::{Fault, ProcessGroup, ReduceOp};

use super::*;
use crate::proto::{Health, Position};

const TIMEOUT: Duration = Duration::from_secs(2);

/// Runs two steps of an all-reduce on a thread, while `script` plays the debugger.
fn sum(me: &Rank, server: Option<Server>, script: impl FnOnce(Server)) -> Result<()> {
    let world = ProcessGroup::from_env().unwrap();
    let graph = Graph::new();
    let twice = (graph.input("x", DType::F32, [1]) * 2.0).named("twice");
    graph.define("f", &[("sum", &twice.all_reduce(ReduceOp::Sum).named("sum"))], &[])?;
    let mut session = Session::builder(&graph).world(&world).build()?;
    let x = [me.rank as f32 + 1.0];
    let feeds = feeds! { "x" => TensorRef::from_slice(&x, &[1])? };
    // The kernel is compiled before the deadline is short.
    session.run("f", &feeds)?;
    server.iter().for_each(|server| debugger(server).attach(&mut session));
    me.meet("ready", 0..2);
    world.set_timeout(TIMEOUT).unwrap();
    thread::scope(|scope| {
        let job = scope.spawn(move || (0..2).try_for_each(|_| session.run("f", &feeds).map(drop)));
        server.map(script);
        job.join().unwrap()
    })
}

#[test]
fn a_paused_rank_keeps_its_peer_waiting_which_can_be_viewed_and_stopped() {
    Job::new(2).only("auto").run(|me| {
        let script = |server: Server| {
            server.greet();
            if me.rank == 1 {
                me.wait_for("viewed", [0]);
                return thread::sleep(TIMEOUT * 2);
            }
            assert_eq!(server.run("node").1.cur_node, "twice");
            server.say(run("step"));
            let health = || server.health.lock().unwrap().clone();
            rankwise_harness::wait_until(|| {
                server.interrupt(Cmd::StopAt(Position { step: 1, order: 3 }));
                health().waits_for == [1] && health().waiting > 0.0
            });
            let Health { call, waiting, waited, elapsed, .. } = health();
            assert!(call.contains("all_reduce") && waiting <= waited && waited <= elapsed);
            server.interrupt(view("twice", "", Level::Value));
            assert_eq!(floats(server.next()), [2.0]);
            me.reach("viewed");
            assert_eq!(server.stop().1.cur_node, "sum");
            assert_eq!(server.floats("sum", ""), [6.0]);
        };
        sum(me, Some(Server::start(true)), script).unwrap();
    });
}

#[test]
fn a_rank_that_freezes_while_it_is_paused_is_blamed() {
    Job::new(2).only("auto").run(|me| {
        let script = |server: Server| {
            server.greet();
            thread::sleep(TIMEOUT / 4);
            me.freeze();
        };
        let error = sum(me, (me.rank == 1).then(|| Server::start(true)), script).unwrap_err();
        let Some(Fault::Collective(error)) = error.fault() else { panic!("{error}") };
        let failure = error.failure().unwrap();
        assert_eq!((failure.cause(), failure.rank()), (Cause::Unresponsive, 1));
        if me.rank == 0 {
            me.thaw(1);
        }
    });
}

#[test]
fn only_rank_0_attaches_to_a_server_that_knows_one_process() {
    Job::new(2).only("auto").run(|me| {
        let script = |server: Server| match me.rank {
            0 => assert_eq!((server.greet().len(), server.run("step").1.cur_step), (1, 1)),
            _ => rankwise_harness::wait_until(|| me.output(1).contains("knows only one process")),
        };
        sum(me, Some(Server::start(false)), script).unwrap();
    });
}

#[test]
fn a_lease_lapses_when_the_debugger_dies() {
    Job::new(2).only("auto").run(|me| {
        let world = ProcessGroup::from_env().unwrap();
        me.meet("joined", 0..2);
        if me.rank == 0 {
            me.wait_for("paused", [1]);
            world.set_timeout(TIMEOUT).unwrap();
            let error = world.barrier().unwrap_err();
            assert_eq!(error.failure().map(|it| (it.cause(), it.rank())), Some((Cause::Late, 1)));
            assert!(me.peek("killed").is_some(), "the deadline passed during the pause");
            return me.reach("blamed");
        }
        let server = Server::start(true);
        let mut probe = debugger(&server).group(&world).probe();
        thread::scope(|scope| {
            scope.spawn(|| probe.report_slice("x", &[1u8], &[]).and(probe.end_step()).unwrap());
            server.greet();
            me.reach("paused");
            thread::sleep(TIMEOUT * 3 / 2);
            me.post("killed", "");
            drop(server);
        });
        me.wait_for("blamed", [0]);
    });
}
