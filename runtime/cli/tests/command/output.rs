//! How the ranks' output is passed on.

use std::fs;

use rustix::process::Signal;

use crate::support::*;

#[test]
fn streams_stay_apart_and_unfinished_lines_are_ended() {
    let done = finish(&mut run_script("-n 1", "printf o; printf e >&2; sleep 0.1; printf ut"));
    assert_eq!((done.stdout.as_str(), done.stderr.as_str()), ("[0] out\n", "[0] e\n"));
}

#[test]
fn bytes_that_are_not_utf8_pass_unchanged() {
    let job = Running::start(&mut run_script("-n 1", r"printf '\377\000\303\n'"));
    job.wait_for("stdout", "\n", 1);
    assert_eq!(fs::read(job.path("stdout")).unwrap(), b"[0] \xff\0\xc3\n");
}

#[test]
fn long_lines_from_many_ranks_and_both_streams_do_not_mix() {
    let rank = r#"line=$(head -c 100000 /dev/zero | tr "\0" $RANK)
        for i in 1 2 3 4 5; do echo $line; echo $line >&2; done"#;
    let done = finish(&mut shell(&format!(r#""$0" run -n 3 -- sh -c '{rank}' 2>&1 | cat"#)));
    let expected = (0..30).map(|i| format!("[{}] {}", i / 10, (i / 10).to_string().repeat(100000)));
    assert!(done.sorted_lines().into_iter().eq(expected));
}

#[test]
fn endless_output_with_no_newline_flows() {
    let done = finish(&mut shell(r#""$0" run -n 1 -- cat /dev/zero | head -c 3000000 | wc -l"#));
    assert_eq!(done.stdout.trim(), "2");
}

#[test]
fn a_closed_pipe_ends_the_job() {
    let done = finish(&mut shell(r#"("$0" run -n 2 -- yes; echo status $? >&2) | head -n 1"#));
    done.prints("] y\n").complains("killed by SIGPIPE").complains("status 141");
}

#[test]
fn lost_output_is_a_failure() {
    finish(&mut shell(r#""$0" run -n 1 -- echo hello >/dev/full"#))
        .exits(1)
        .complains("No space left");
}

#[test]
fn ranks_are_asked_to_stop_when_their_output_is_lost() {
    for redirection in [">/dev/full", ">log; ulimit -f 1"] {
        let rank = r#"trap "echo saved >&2; exit" TERM; while :; do seq 1000; done"#;
        let script = format!(r#"exec {redirection}; exec "$0" run -n 1 -- sh -c '{rank}'"#);
        finish(&mut shell(&script)).exits(1).complains("cannot write").complains("[0] saved");
    }
}

#[test]
fn a_reader_that_never_reads_does_not_keep_the_job_from_stopping() {
    let script = r#"mkfifo full; exec 3<>full
        exec "$0" run -n 1 -- sh -c 'head -c 60000 /dev/zero | tr "\0" "\n"; echo pid $$ >stdout; yes' >&3"#;
    // Those bytes fit the rank's pipe; labelled, they overfill the FIFO.
    let job = Running::start(&mut shell(script));
    let ranks = job.pids(1);
    job.signal(Signal::TERM);
    job.finish().exits(143);
    assert!(all_gone(&ranks));
}

#[test]
fn without_labels_nothing_is_added() {
    assert_eq!(finish(&mut run_script("-n 2 --no-labels", "printf x")).exits(0).stdout, "xx");
}
