//! Saving and resuming.

use std::fs;
use std::path::Path;
use std::time::Duration;

use rankwise_elastic::{Config, Error, Result};
use rankwise_harness::{Job, wait_until};

use crate::trainer::{Model, Trainer, config, group_of_one};

fn saving_in(folder: &Path) -> Config {
    let mut config = config();
    config.checkpoints = Some(folder.into());
    config
}

fn resume(folder: &Path) -> Result<Trainer> {
    Trainer::start(Some(group_of_one()), saving_in(folder), Model::new())
}

fn files(folder: &Path) -> Vec<String> {
    let names =
        fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
    let mut names = Vec::from_iter(names);
    names.sort();
    names
}

/// Returns the step that it resumed at.
fn train_to(folder: &Path, steps: u64) -> u64 {
    let mut trainer = resume(folder).unwrap();
    let first = trainer.job.step();
    trainer.run(steps, |_, _| {}).unwrap();
    trainer.finish();
    first
}

#[test]
fn a_job_whose_ranks_all_died_resumes() {
    Job::new(2).run_and_check(
        |rank| {
            let (folder, mut has_saved) = (rank.path("saved"), false);
            let mut config = saving_in(&folder);
            config.checkpoint_interval = Some(Duration::ZERO);
            let mut trainer = Trainer::of(rank, 2, config, Model::new()).unwrap();
            while !has_saved {
                trainer.step(|_, _| {}).unwrap();
                has_saved = files(&folder).iter().any(|it| it.ends_with(".ckpt"));
            }
            rank.die();
        },
        |board| {
            let folder = board.path("saved");
            wait_until(|| {
                [0, 1].iter().all(|&rank| {
                    let stat = fs::read_to_string(format!("/proc/{}/stat", board.pid(rank)));
                    stat.is_ok_and(|stat| stat.contains(") Z "))
                })
            });
            let first = resume(&folder).unwrap().job.step();
            assert!(first > 0);
            assert_eq!(train_to(&folder, first + 1000), first);
            assert!(files(&folder).iter().all(|it| it.ends_with(".ckpt")), "{:?}", files(&folder));
        },
    );
}

#[test]
fn ranks_that_all_leave_save_their_last_step() {
    Job::new(3).run_and_check(
        |rank| {
            let mut trainer =
                Trainer::of(rank, 3, saving_in(&rank.path("saved")), Model::new()).unwrap();
            // The notices come a step apart.
            trainer.run(if rank.rank == 0 { 3 } else { 4 }, |_, _| {}).unwrap();
            trainer.job.leave();
            let ended = trainer.run(99, |_, _| {});
            assert!(matches!(ended, Err(Error::Left(_))), "{ended:?}");
            rank.post(format!("left-{}", rank.rank), trainer.job.step());
        },
        |board| {
            let last = (0..3).map(|rank| board.read(format!("left-{rank}")).parse().unwrap()).max();
            assert_eq!(Some(train_to(&board.path("saved"), 9)), last);
        },
    );
}

#[test]
fn a_damaged_one_is_passed_over_but_never_for_a_fresh_start() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    assert_eq!([2, 4, 6].map(|steps| train_to(folder, steps)), [0, 2, 4]);
    let names = files(folder);
    assert_eq!(names, ["step-000000004.ckpt", "step-000000006.ckpt"]);

    let mut other = saving_in(folder);
    other.batch_size = 8;
    let error =
        Trainer::start(Some(group_of_one()), other, Model::new()).err().unwrap().to_string();
    assert!(error.contains("6.ckpt has batch_size=16, but"), "{error}");

    let whole = fs::read(folder.join(&names[1])).unwrap();
    for place in (12..whole.len()).step_by(97) {
        let mut flipped = whole.clone();
        flipped[place] ^= 0x40;
        for damaged in [&whole[..place - 12], &flipped] {
            fs::write(folder.join(&names[1]), damaged).unwrap();
            assert_eq!(resume(folder).unwrap().job.step(), 4);
        }
    }
    fs::remove_file(folder.join(&names[0])).unwrap();
    let error = resume(folder).err().unwrap().to_string();
    assert!(error.ends_with("6.ckpt: it is damaged or incomplete"), "{error}");

    fs::write(folder.join(&names[1]), [&whole[..8], &[3], &whole[9..]].concat()).unwrap();
    assert!(resume(folder).err().unwrap().to_string().contains("it has version 3"));
}

#[test]
fn version_1_resumes() {
    let (folder, name) = (tempfile::tempdir().unwrap(), "step-000000007.ckpt");
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/elastic/samples").join(name);
    fs::copy(sample, folder.path().join(name)).unwrap();
    assert_eq!(train_to(folder.path(), 20), 7);
}
