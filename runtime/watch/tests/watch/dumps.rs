//! What a watch leaves on disk.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rankwise_runtime::DType;
use rankwise_watch::{Finding, Watch};

use crate::support::*;

#[test]
fn a_dump_of_version_1_opens() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/watch/samples/version-1");
    let found = Finding::load(folder).unwrap();
    assert_eq!((found.rank, found.step, &*found.node), (1, 7, "head/scale"));
    assert!(saved(&found, 0).iter().any(|x| x.exp().is_infinite()));
}

#[test]
fn a_dump_reads_back_as_its_finding_and_another_version_is_refused() {
    let mut job = Watched::new("nan", |_, x| x.cast(DType::BF16).named("a b.c").log());
    let found = job.run(&[-1.5]).unwrap();
    let folder = job.dumps.path().join("step-1-rank-0");
    assert_eq!(Finding::load(&folder).unwrap(), found);
    assert_eq!((&*found.tensors[0].element_type, saved(&found, 0)), ("bf16", vec![-1.5]));
    assert_says(&found, &format!("a b.c, bf16[1], is in {}/0-a-b-c.npy", folder.display()));

    let report = folder.join("report.json");
    let later = fs::read_to_string(&report).unwrap().replace("\"version\": 1", "\"version\": 2");
    fs::write(report, later).unwrap();
    assert_says(Finding::load(&folder).unwrap_err(), "its version is 2, and this release reads 1");
}

#[test]
fn only_its_user_can_read_a_dump() {
    let mut job = Watched::new("nan", |_, x| x.log());
    job.run(&[-1.0]).unwrap();
    let folder = job.dumps.path().join("step-1-rank-0");
    let files = Vec::from_iter(fs::read_dir(&folder).unwrap().map(|it| it.unwrap().path()));
    assert_eq!(files.len(), 2);
    for path in files.iter().chain([&folder]) {
        assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o77, 0, "{path:?}");
    }
}

#[test]
fn an_empty_folder_turns_dumps_off() {
    let mut job = Watched::new("nan", |_, x| x.log());
    Watch::new(options("nan", "")).unwrap().attach(&mut job.session);
    assert_says(job.run(&[-1.0]).unwrap(), "there is no dump: dumps are turned off");
}

#[test]
fn dumps_are_bounded_in_size_and_number_and_say_what_they_lack() {
    let mut job = Watched::new("nan", |_, x| x / x.abs().named("size"));
    let mut options = options("nan", &job.dumps);
    options.dump_limit = 12;
    Watch::new(options).unwrap().attach(&mut job.session);
    let found = job.run(&[0.0, 1.0]).unwrap();
    assert_eq!((saved(&found, 0), &found.tensors[1].file), (vec![0.0, 1.0], &None));
    assert_says(found, "size, f32[2], is over the dump's limit");
    let last = (0..32).map(|_| job.run(&[0.0, 1.0]).unwrap()).last().unwrap();
    assert_says(last, "it has 32 dumps already");
    assert_eq!(fs::read_dir(&job.dumps).unwrap().count(), 32);
}

#[test]
fn a_finding_that_cannot_be_saved_is_still_reported() {
    let mut job = Watched::new("nan", |_, x| x.log().named("log"));
    let file = job.dumps.path().join("file");
    fs::write(&file, "").unwrap();
    Watch::new(options("nan", file)).unwrap().attach(&mut job.session);
    let found = job.blames(&[-1.0], "log", "made a NaN from finite inputs");
    assert_says(found, "there is no dump: cannot write in ");
}

#[test]
fn a_harmless_logarithm_leaves_room_for_the_inputs_of_a_real_origin() {
    let mut job = Watched::new("nan", |_, x| x.log().exp() + (x - 1.0).sqrt().named("root"));
    let mut options = options("nan", &job.dumps);
    options.dump_limit = 16;
    Watch::new(options).unwrap().attach(&mut job.session);
    let found = job.blames(&[0.0, 2.0], "root", "made a NaN from finite inputs");
    assert_eq!(saved(&found, 0), [-1.0, 1.0]);
}
