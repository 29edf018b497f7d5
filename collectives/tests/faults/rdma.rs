//! What is particular to links through libfabric. `TEST_TRANSPORT=fabric` runs the other tests over them.
#![allow(unsafe_code)]

use std::io::Write;
use std::net::{Ipv4Addr, TcpStream};
use std::path::PathBuf;
use std::process::Command;

use rankwise_collectives::{Cause, Options, ProcessGroup, ReduceOp, Transport};

use crate::common::*;
use crate::strangers::own_sockets;
use rankwise_harness::Job;

fn over_fabric(size: usize) -> Job {
    Job::new(size).only("fabric")
}

#[test]
fn a_job_with_a_token_must_turn_encryption_off() {
    over_fabric(2).env("RANKWISE_TOKEN", "sesame").run(|_| {
        assert_mentions(ProcessGroup::from_env().unwrap_err(), "needs RANKWISE_ENCRYPT=0");
    });
}

#[test]
fn ranks_that_disagree_fail_at_start_up() {
    over_fabric(2).run(|me| {
        let mut options = Options::default();
        options.transport = [Transport::Auto, Transport::Fabric][me.rank];
        assert_mentions(ProcessGroup::from_env_with(options).unwrap_err(), "transport=fabric");
    });
}

#[test]
fn a_library_that_cannot_be_loaded_is_named() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("libfabric.so.1"), "").unwrap();
    over_fabric(2).env("LD_LIBRARY_PATH", folder.path()).run(|_| {
        assert_mentions(ProcessGroup::from_env().unwrap_err(), "libfabric cannot be loaded (");
    });
}

#[test]
#[ignore = "needs libfabric; `cargo xtask interop fabric` runs it"]
fn a_missing_provider_or_device_is_named_on_all_ranks() {
    over_fabric(2).env("FI_PROVIDER", "pigeon").run(|_| {
        let error = ProcessGroup::from_env().unwrap_err();
        assert_mentions(error, "no provider with a device here with FI_PROVIDER=pigeon");
    });
    over_fabric(3).run(|me| {
        let mut options = Options::from_env().unwrap();
        if me.rank == 1 {
            options.fabric_device = Some("loft0".into());
        }
        assert_mentions(ProcessGroup::from_env_with(options).unwrap_err(), "no device \"loft0\"");
    });
}

#[test]
#[ignore = "needs libfabric; `cargo xtask interop fabric` runs it"]
fn loading_the_library_and_its_providers_takes_no_signal() {
    const PROVIDER: &str = "#include <signal.h>\n#include <stdlib.h>\n\
        __attribute__((constructor)) void take(void) {\
            signal(SIGTERM, SIG_IGN); setenv(\"TAKEN\", \"1\", 1); }";
    let folder = tempfile::tempdir().unwrap();
    over_fabric(1).env("FI_PROVIDER_PATH", folder.path()).run(|_| {
        let folder = PathBuf::from(std::env::var_os("FI_PROVIDER_PATH").unwrap());
        std::fs::write(folder.join("greedy.c"), PROVIDER).unwrap();
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", "greedy.c", "-o", "libgreedy-fi.so"]);
        assert!(compiler.current_dir(folder).status().unwrap().success());

        // SAFETY: zeros are a valid action, and the call only fills it in.
        let handler = |signal| unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            action.sa_sigaction
        };
        let before = Vec::from_iter((1..32).map(handler));
        let world = ProcessGroup::from_env().unwrap();
        assert!(world.fabric().is_some() && std::env::var_os("TAKEN").is_some());
        assert_eq!(Vec::from_iter((1..32).map(handler)), before);
    });
}

#[test]
#[ignore = "needs libfabric; `cargo xtask interop fabric` runs it"]
fn junk_and_silence_on_the_providers_port_change_nothing() {
    over_fabric(3).env("RANKWISE_TOKEN", "sesame").env("RANKWISE_ENCRYPT", "0").run(|me| {
        let world = join(me);
        let listening = own_sockets("tcp", 9).into_iter().filter(|row| row[3] == "0A");
        let ports = listening.map(|row| u16::from_str_radix(&row[1][9..], 16).unwrap());
        let ports = Vec::from_iter(ports);
        let has_port = world.fabric().unwrap().starts_with("tcp");
        assert!(ports.len() > usize::from(has_port), "{ports:?}");

        let mut noise = [0; 4096];
        fastrand::Rng::with_seed(me.rank as u64).fill(&mut noise);
        let mut open = Vec::new();
        for port in ports {
            for junk in [&noise[..], &noise[..3], &[0; 200], &[0xff; 200], b"GET /\r\n\r\n", &[]] {
                open.push(TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap());
                open.last_mut().unwrap().write_all(junk).unwrap();
            }
        }
        me.meet("pestered", 0..3);
        sum(&world.split(0, 0).unwrap(), 100_000).unwrap();
        drop(open);
        sum(&world, 100_000).unwrap();
        world.close().unwrap();
    });
}

#[test]
#[ignore = "needs libfabric; `cargo xtask interop fabric` runs it"]
fn a_stopped_peer_holds_up_no_other_and_writes_nothing_after_the_failure() {
    over_fabric(3).run(|me| {
        let world = join(me);
        let (stuck, well) = (world.subgroup(&[0, 2]).unwrap(), world.subgroup(&[0, 1]).unwrap());
        let mut data = vec![1u32; 1 << 20];
        if me.rank == 2 {
            let _work = stuck.as_ref().unwrap().start_all_reduce(data, ReduceOp::Sum);
            me.reach("started its sum");
            me.freeze();
            return me.wait_for("checked", [0]);
        }
        me.wait_for("started its sum", [2]);
        me.wait_until_frozen(2);
        let Some(stuck) = stuck else { return sum(&well.unwrap(), 1 << 20).unwrap() };
        std::thread::scope(|scope| {
            let summing = scope.spawn(|| stuck.all_reduce(&mut data, ReduceOp::Sum));
            sum(&well.unwrap(), 1 << 20).unwrap();
            stuck.abort("enough");
            assert_eq!(
                summing.join().unwrap().unwrap_err().failure().unwrap().cause(),
                Cause::Aborted
            );
        });
        data.fill(7);
        me.thaw(2);
        std::thread::sleep(4 * MOMENT);
        assert!(data.iter().all(|&value| value == 7));
        me.reach("checked");
    });
}
