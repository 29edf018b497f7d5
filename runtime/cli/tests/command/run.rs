//! What ranks are started with.

use std::ffi::OsStr;
use std::net::TcpListener;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use rankwise_transport::net::HostPort;
use rankwise_transport::store::{Store, TcpStore};

use crate::support::*;

#[test]
fn ranks_get_the_variables_of_torchrun() {
    let script = "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE \
        $GROUP_RANK/$GROUP_WORLD_SIZE $ROLE_RANK/$ROLE_WORLD_SIZE $MASTER_ADDR \
        $TORCHELASTIC_USE_AGENT_STORE $TORCHELASTIC_RESTART_COUNT $OMP_NUM_THREADS";
    let done = finish(run_script("-n 2", script).env("RANK", "7")).exits(0);
    assert_eq!(
        done.sorted_lines(),
        ["[0] 0/2 0/2 0/1 0/2 127.0.0.1 True 0 1", "[1] 1/2 1/2 0/1 1/2 127.0.0.1 True 0 1"]
    );
    assert_eq!(done.stderr, "");
}

#[test]
fn each_job_gets_a_token_unless_the_user_chose_one() {
    let job = || run_script("-n 2 --no-labels", "echo $RANKWISE_TOKEN");
    let (first, second) = (finish(&mut job()), finish(&mut job()));
    let tokens = first.sorted_lines();
    assert_eq!((tokens[0].len(), tokens[0]), (32, tokens[1]));
    assert_ne!(first.stdout, second.stdout);
    assert_eq!(finish(job().env("RANKWISE_TOKEN", "mine")).stdout, "mine\nmine\n");
}

#[test]
fn the_store_is_served_on_loopback_alone() {
    let job = Running::start(&mut run_script("-n 1 --no-labels", "echo $MASTER_PORT; sleep 900"));
    job.wait_for("stdout", "\n", 1);
    let port = job.read("stdout").trim().parse().unwrap();
    let address = HostPort::new("127.0.0.1", port).unwrap();
    let store = TcpStore::connect(&address, Duration::from_secs(60)).unwrap();
    assert_eq!(store.add("counter", 5).unwrap(), 5);
    // A listener on every interface would hold this address too.
    TcpListener::bind(("127.0.0.2", port)).unwrap();
}

#[test]
fn arguments_reach_the_program_untouched() {
    let odd = OsStr::from_bytes(b"a b'$HOME\xff");
    let done = finish(rankwise("run -n 1 printf <%s> -n --help").arg(odd)).exits(0);
    assert_eq!(done.stdout, "[0] <-n><--help><a b'$HOME\u{fffd}>\n");
}

#[test]
fn only_rank_0_reads_standard_input() {
    let done = finish(&mut shell(r#"printf 'a\nb\n' | "$0" run -n 3 -- cat"#)).exits(0);
    assert_eq!(done.stdout, "[0] a\n[0] b\n");
}

#[test]
fn many_ranks_start_under_the_usual_descriptor_limit() {
    // No rank ends before all have begun.
    let script = r#"ulimit -n 1024; mkfifo gate; exec 3<>gate
        exec "$0" run -n 256 -- sh -c 'echo limit $(ulimit -n); read line <&3'"#;
    let job = Running::start(&mut shell(script));
    job.wait_for("stdout", "limit 1024\n", 256);
    std::fs::write(job.path("gate"), "\n".repeat(256)).unwrap();
    job.finish().exits(0).prints("[  0] ").prints("[255] ");
}

#[test]
fn a_soft_descriptor_limit_binds_only_the_ranks_and_a_hard_one_is_explained() {
    let job = r#""$0" run -n 40 -- sh -c 'ulimit -n'"#;
    finish(&mut shell(&format!("ulimit -S -n 64; {job}"))).exits(0).prints("[39] 64\n");
    finish(&mut shell(&format!("ulimit -n 64; {job}"))).exits(1).complains("the limit is 64");
}

#[test]
fn a_program_that_cannot_start_is_named() {
    finish(&mut rankwise("run -n 2 -- ./absent")).exits(127).complains("cannot start ./absent");
    finish(&mut rankwise("run -n 2 -- ./stdout")).exits(126).complains("Permission denied");
}

#[test]
fn a_port_in_use_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    finish(&mut rankwise(&format!("run -n 1 --master-port {port} -- true")))
        .exits(1)
        .complains(&format!("127.0.0.1:{port}"));
}

#[test]
fn times_take_units() {
    finish(&mut rankwise("run -n 1 --timeout 1h --kill-after 30s -- true")).exits(0);
}

#[test]
fn bad_usage_is_status_2() {
    for (arguments, complaint) in [
        ("run -n 2", "PROGRAM"),
        ("run -- true", "--ranks"),
        ("run -n 0 -- true", "from 1 to"),
        ("run -n 2 --kill-after nan -- true", "a duration such as"),
        ("run -n 2 --node-rank 1 -- true", "less than --nnodes 1"),
        ("run -n 2 --nnodes 2 --node-rank 1 -- true", "needs --master-addr"),
        ("run -n 2 --nnodes 2 --master-addr 127.0.0.1 -- true", "needs --node-rank"),
        ("run -n 2 --master-addr localhost:1 -- true", "with no port"),
    ] {
        finish(&mut rankwise(arguments)).exits(2).complains(complaint);
    }
}
