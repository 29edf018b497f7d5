//! Bytes and strings whose length the receiver does not know.

use rankwise_collectives::testing::run;
use rankwise_collectives::{Cause, Error};

use crate::cluster::{TRANSPORTS, noise, options, over_both};

/// From nothing to several pieces, and different for each pair of ranks.
fn value(round: usize, from: usize, to: usize) -> Vec<u8> {
    let len = [0, 1, 17, 5_000, 700_001][(round + 2 * from + to) % 5];
    noise(round * 100 + from * 10 + to, if round == 5 { 0 } else { len })
}

#[test]
fn every_form_delivers_each_length() {
    for size in [1, 2, 3] {
        over_both(size, |g| {
            let rank = g.rank();
            for round in 0..6 {
                let (root, ours) = (round % size, value(round, rank, 0));
                let all = Vec::from_iter((0..size).map(|from| value(round, from, 0)));
                assert!(g.broadcast_bytes(&ours, root).unwrap() == all[root]);
                assert!(g.all_gather_bytes(&ours).unwrap() == all);
                let gathered = g.gather_bytes(&ours, root).unwrap();
                assert!(gathered == if rank == root { all } else { Vec::new() });

                let sent = Vec::from_iter((0..size).map(|to| value(round, rank, to)));
                let sent = Vec::from_iter(sent.iter().map(Vec::as_slice));
                let given = if rank == root { &sent[..] } else { &[] };
                assert!(g.scatter_bytes(given, root).unwrap() == value(round, root, rank));
                let received = g.all_to_all_bytes(&sent).unwrap();
                assert!(received.into_iter().eq((0..size).map(|from| value(round, from, rank))));
            }
        });
    }
}

#[test]
fn a_string_takes_one_call() {
    over_both(3, |g| {
        let texts = ["", "größe = 1\n", "名前"];
        let ours = texts[g.rank()];
        assert_eq!(g.broadcast_string(ours, 1).unwrap(), texts[1]);
        assert_eq!(g.all_gather_string(ours).unwrap(), texts);
        assert_eq!(g.gather_string(ours, 2).unwrap(), texts[..if g.rank() == 2 { 3 } else { 0 }]);
        let calls = Vec::from_iter(g.history().iter().map(ToString::to_string));
        assert_eq!(
            calls,
            ["broadcast_string(root 1)", "all_gather_string()", "gather_string(root 2)"]
        );
    });
}

#[test]
fn bad_arguments_are_refused_and_the_group_goes_on() {
    // Zeroed pages that nobody reads cost nothing.
    let too_long = vec![0; (1 << 30) + 1];
    over_both(2, |g| {
        let errors = [
            g.broadcast_string("", 2).unwrap_err(),
            g.all_to_all_bytes(&[b"one"]).unwrap_err(),
            g.all_gather_bytes(&too_long).unwrap_err(),
        ];
        assert!(errors.iter().all(|it| matches!(it, Error::Argument(_))));
        let expected = [
            "root 2 is out of range for a group of 2",
            "the list of values has 1 elements, but must have 2",
            "the length of a value is over the limit of 1073741824",
        ];
        assert_eq!(errors.map(|it| it.to_string()), expected);
    });
}

#[test]
fn bytes_never_pass_for_a_string() {
    for transport in TRANSPORTS {
        run(3, &options(transport), |g| {
            let error = match g.rank() {
                2 => g.all_gather_bytes(b"\xff").unwrap_err(),
                _ => g.all_gather_string("text").unwrap_err(),
            };
            let failure = error.failure().unwrap();
            assert_eq!((failure.cause(), failure.ranks()), (Cause::Mismatch, &[2][..]));
            assert!(error.to_string().contains("all_gather_bytes()"), "{error}");
        });
    }
}
