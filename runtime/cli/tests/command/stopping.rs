//! Failures and signals, and that no process outlives the launcher.

use rustix::process::{Signal, kill_process, kill_process_group};

use crate::support::*;

const AWAIT_GO: &str = "until [ -e go ]; do sleep 0.02; done";

#[test]
fn a_failure_stops_the_rest_and_is_reported_last() {
    let script = format!("if [ $RANK = 1 ]; then {AWAIT_GO}; printf why >&2; exit 3; fi; {FAMILY}");
    let job = Running::start(&mut run_script("-n 3", &script));
    let pids = job.pids(4);
    job.touch("go");
    let done = job.finish().exits(3);
    let lines: Vec<_> = done.stderr.lines().collect();
    assert_eq!(lines[..2], ["[1] why", "rankwise: stopping ranks 0,2"]);
    assert!(lines[2].starts_with("rankwise: rank 1 failed first: exited with status 3 (pid "));
    assert!(all_gone(&pids));
}

#[test]
fn a_killed_rank_is_blamed_although_survivors_exit_at_once() {
    // Survivors read a FIFO that only the last rank holds open, as they would its sockets.
    let script = format!(
        "if [ $RANK = 3 ]; then mkfifo link; exec 3<>link; touch go; echo pid $$; exec sleep 900; fi
        {AWAIT_GO}; exec <link; echo ready; read nothing; echo peer lost >&2; exit 1"
    );
    for _ in 0..10 {
        let job = Running::start(&mut run_script("-n 4", &script));
        job.wait_for("stdout", "ready", 3);
        kill_process(job.pids(1)[0], Signal::KILL).unwrap();
        job.finish()
            .exits(137)
            .complains("[0] peer lost")
            .complains("ranks 0-2 failed too: exited with status 1")
            .complains("rank 3 failed first: killed by SIGKILL");
    }
}

#[test]
fn a_stopped_rank_gets_to_handle_term_and_a_deaf_one_is_killed() {
    let script = format!(
        "case $RANK in
            0) trap 'echo saved; exit' TERM; echo pid $$; kill -STOP $$;;
            1) trap '' TERM; {FAMILY};;
            2) {AWAIT_GO}; exit 1;;
        esac"
    );
    let job = Running::start(&mut run_script("-n 3 --kill-after 3", &script));
    let pids = job.pids(3);
    eventually("rank 0 to stop", || pids.iter().any(|&pid| state(pid) == Some('T')));
    job.touch("go");
    job.finish().exits(1).prints("[0] saved").complains("killing rank 1 after 3s");
    assert!(all_gone(&pids));
}

#[test]
fn what_a_successful_rank_leaves_behind_is_stopped() {
    let done = finish(&mut run_script("-n 1", "setsid sleep 900 & echo pid $!")).exits(0);
    let pids = pids_in(&done.stdout);
    assert!(pids.len() == 1 && all_gone(&pids));
}

#[test]
fn with_keep_going_survivors_finish_their_work() {
    let script = format!("[ $RANK = 0 ] && kill -KILL $$; {AWAIT_GO}; sleep 3; echo finished");
    let job = Running::start(&mut run_script("-n 2 --keep-going", &script));
    job.wait_for("stderr", "rank 0 failed: killed by SIGKILL", 1);
    job.touch("go");
    job.finish().exits(137).prints("[1] finished");
}

#[test]
fn fatal_signals_are_passed_on() {
    for (signal, name) in [(Signal::INT, "INT"), (Signal::TERM, "TERM"), (Signal::HUP, "HUP")] {
        let script = format!("trap 'echo got {name}; exit' {name}; echo pid $$; {AWAIT_GO}");
        // Whoever runs the tests may have these signals ignored, and ranks would inherit that.
        let launch = r#"exec env --default-signal "$0" run -n 2 -- sh -c "$1""#;
        let job = Running::start(shell(launch).arg(script));
        job.pids(2);
        // A terminal signals the whole foreground group.
        kill_process_group(job.pid(), signal).unwrap();
        let done = job.finish().exits(128 + signal.as_raw());
        assert_eq!(done.stdout.matches(&format!("got {name}")).count(), 2, "{done:?}");
        assert!(!done.stderr.contains("failed"), "{done:?}");
    }
}

#[test]
fn a_second_interrupt_kills() {
    let script = format!("trap 'echo no' INT; echo pid $$; {AWAIT_GO}");
    let job = Running::start(&mut run_script("-n 1 --kill-after 1e18", &script));
    let pids = job.pids(1);
    job.signal(Signal::INT);
    job.wait_for("stdout", "no", 1);
    job.signal(Signal::INT);
    job.finish().exits(130);
    assert!(all_gone(&pids));
}

#[test]
fn hangups_under_nohup_and_user_signals_leave_the_job_running() {
    let script = format!("trap 'touch go' USR1; echo pid $$; {AWAIT_GO}");
    let job = Running::start(shell(r#"exec nohup "$0" run -n 1 -- sh -c "$1""#).arg(script));
    job.pids(1);
    job.signal(Signal::HUP);
    job.signal(Signal::USR1);
    job.finish().exits(0);
}

#[test]
fn suspending_the_launcher_suspends_the_ranks() {
    let job = Running::start(&mut run_script("-n 2", "echo pid $$; exec sleep 900"));
    let pids = [job.pids(2), vec![job.pid()]].concat();
    job.signal(Signal::TSTP);
    eventually("all to stop", || pids.iter().all(|&pid| state(pid) == Some('T')));
    job.signal(Signal::CONT);
    eventually("all to go on", || pids.iter().all(|&pid| state(pid) == Some('S')));
}

#[test]
fn killing_the_launcher_and_its_group_leaves_nothing() {
    let job = Running::start(&mut run_script("-n 2", &format!("trap '' TERM; {FAMILY}")));
    let mut pids = job.pids(4);
    pids.extend(pids.clone().into_iter().map(supervisor_of));
    kill_process_group(job.pid(), Signal::KILL).unwrap();
    eventually("every process to go", || all_gone(&pids));
}

#[test]
fn killing_the_supervisor_leaves_nothing() {
    let job = Running::start(&mut run_script("-n 1", &format!("echo pid $$; {FAMILY}")));
    let pids = job.pids(3);
    kill_process(supervisor_of(pids[0]), Signal::KILL).unwrap();
    job.finish().exits(1).complains("was killed by SIGKILL");
    assert!(all_gone(&pids));
}

#[test]
fn ranks_die_even_if_both_of_the_launchers_processes_are_killed() {
    let job = Running::start(&mut run_script("-n 2", "echo pid $$; exec sleep 900"));
    let pids = job.pids(2);
    job.signal(Signal::STOP);
    eventually("the launcher to stop", || state(job.pid()) == Some('T'));
    kill_process(supervisor_of(pids[0]), Signal::KILL).unwrap();
    job.signal(Signal::KILL);
    eventually("the ranks to go", || all_gone(&pids));
}

#[test]
fn a_child_that_the_launcher_inherited_is_left_alone() {
    let done = finish(&mut shell(r#"sleep 900 & echo pid $!; exec "$0" run -n 1 -- true"#));
    let pids = pids_in(&done.exits(0).stdout);
    assert!(!all_gone(&pids));
    kill_process(pids[0], Signal::KILL).unwrap();
}
