//! `--pin`. How CPUs are divided is tested in `rankwise-settings`, on hosts that have more of them.

use rankwise_settings::host::{allowed_cores, shares};

use crate::support::*;

const PLACE: &str =
    "echo $RANK $OMP_NUM_THREADS $(sed -n 's/Cpus_allowed_list://p' /proc/$$/status)";

/// The rank, threads and CPUs in each line that [`PLACE`] printed, in order.
fn places(done: &Finished) -> Vec<(usize, usize, Vec<usize>)> {
    let number = |text: &str| text.parse::<usize>().unwrap();
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        number(first)..=number(last)
    };
    let mut places = Vec::from_iter(done.stdout.lines().map(|line| {
        let [rank, threads, cpus] = Vec::from_iter(line.split(' '))[..] else { panic!("{line}") };
        (number(rank), number(threads), cpus.split(',').flat_map(range).collect())
    }));
    places.sort();
    places
}

fn expected(ranks: usize) -> Vec<(usize, usize, Vec<usize>)> {
    let places = shares(ranks).into_iter().enumerate().map(|(rank, mut share)| {
        share.cpus.sort_unstable();
        (rank, share.threads, share.cpus)
    });
    places.collect()
}

#[test]
fn ranks_get_their_shares_only_when_asked() {
    let run = |options: &str| run_script(&format!("--no-labels {options}"), PLACE);
    for ranks in [1, 2, allowed_cores().len() + 1] {
        let done = finish(&mut run(&format!("--pin -n {ranks}"))).exits(0);
        assert_eq!(places(&done), expected(ranks));
    }
    assert_eq!(places(&finish(&mut run("-n 2")))[1], (1, 1, allowed_cores()));
    assert_eq!(places(&finish(run("-n 1 --pin").env("OMP_NUM_THREADS", "77")))[0].1, 77);
}

#[test]
fn a_process_that_starts_again_gets_the_same_cpus() {
    let script = format!("[ $TORCHELASTIC_RESTART_COUNT = 1 ] && {PLACE}");
    let done = finish(&mut run_script("-n 2 --pin --replace 1 --no-labels", &script)).exits(0);
    assert_eq!(places(&done), expected(2));
}

#[test]
fn pinned_ranks_are_crowded_only_if_they_outnumber_the_cpus() {
    let cpus = std::thread::available_parallelism().unwrap().get();
    for ranks in [cpus, cpus + 1] {
        let done = finish(rankwise(&format!("run -n {ranks} --pin --")).args([RANKWISE, "doctor"]));
        assert_eq!(done.exits(0).stdout.contains("start fewer ranks"), ranks > cpus);
    }
}

#[test]
fn a_benchmark_can_be_pinned() {
    finish(&mut rankwise("bench allreduce -n 2 --pin --sizes 8")).exits(0).prints(" ok\n");
}
