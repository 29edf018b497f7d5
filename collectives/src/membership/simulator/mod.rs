//! Seeded jobs that run the real state machine under a virtual clock, through every kind of fault.
//!
//! `MEMBERSHIP_SEED` and `MEMBERSHIP_COUNT` choose the seeds, and `MEMBERSHIP_RANKS` gives them all
//! one size. With `MEMBERSHIP_TRACE`, every message is printed.
//!
//! A seed is a job of 3 to 100 ranks, mostly under 9, that shrinks after each error. A fifth of the
//! seeds have one fault. Two fifths have up to twelve, with one-way partitions and messages that
//! overtake each other. A fifth have a lasting partition, and a fifth grow during their faults.
//! `cargo xtask soak membership` runs 100,000 seeds, and a failure prints its replay command.
//!
//! The checker demands that:
//!
//! - all ranks that learn how a group has shrunk learn the same members, who asked to go on and are
//!   a majority of those still there;
//! - nobody goes on in a larger group that the members have not decided for;
//! - after a single fault, every other rank names the same culprit and finishes the job;
//! - no rank that is alive and not frozen waits for ever.

mod checker;
mod network;
mod plan;
mod program;
mod races;
mod world;

use checker::{Checker, Violation};
use fastrand::Rng;
use plan::{Disruption, FOR_EVER, Plan, Sabotage};
use world::World;

fn plan_of(seed: u64, size: Option<usize>) -> (Plan, Rng) {
    let mut random = Rng::with_seed(seed);
    let size = size.unwrap_or(Plan::size(&mut random));
    let kinds = [Plan::single, Plan::many, Plan::many, Plan::split, Plan::growing];
    (kinds[seed as usize % kinds.len()](&mut random, size), random)
}

fn run((plan, random): (Plan, Rng), is_traced: bool) -> Result<(Checker, usize), Violation> {
    let run = || World::new(plan, random, is_traced).run();
    std::panic::catch_unwind(run).unwrap_or(Err(Violation::Panicked))
}

#[test]
fn random_faults_never_split_mislead_or_hang_a_job() {
    let variable = |name| std::env::var(name).ok().map(|it| it.parse::<u64>().unwrap());
    let first = variable("MEMBERSHIP_SEED").unwrap_or(0);
    let count = variable("MEMBERSHIP_COUNT").unwrap_or(5000);
    let size = variable("MEMBERSHIP_RANKS").map(|size| size as usize);
    let is_traced = variable("MEMBERSHIP_TRACE").is_some();
    let (mut decisions, mut growths, mut largest) = (0, 0, 0);
    for seed in first..first + count {
        let (checker, _) = run(plan_of(seed, size), is_traced).unwrap_or_else(|violation| {
            let (plan, _) = plan_of(seed, size);
            let replay = format!("--seed {seed} --count 1 --ranks {} --trace", plan.size);
            panic!("seed {seed}: {violation:?}\nin {plan:?}\ncargo xtask soak membership {replay}")
        });
        decisions += checker.decisions.len();
        growths += usize::from(checker.has_grown());
        largest = checker.outcomes.len().max(largest);
    }
    println!(
        "from seed {first}: {count} jobs of up to {largest} ranks, with {} shrinks and {growths} growths",
        decisions - growths
    );
}

#[test]
fn hundreds_of_ranks_name_a_frozen_one_and_go_on_without_it() {
    let mut random = Rng::with_seed(0);
    let mut plans = std::iter::repeat_with(|| Plan::single(&mut random, 300));
    let is_frozen =
        |plan: &Plan| matches!(plan.injections[0].disruption, Disruption::Freeze(FOR_EVER));
    let plan = plans.find(|plan| is_frozen(plan) && plan.timeout.as_secs() == 2).unwrap();
    let (checker, _) = run((plan, random), false).unwrap();
    assert_eq!(checker.groups[&1].len(), 299);
}

#[test]
fn every_rank_gets_a_late_ranks_stack_and_goes_on_if_that_is_lost() {
    let mut random = Rng::with_seed(0);
    let plans = (3..24).cycle().map(|size| Plan::single(&mut random, size));
    let is_late = |plan: &Plan| matches!(plan.injections[0].disruption, Disruption::Delay(_));
    for (seed, plan) in (0..20).zip(plans.filter(is_late)) {
        run((plan.clone(), Rng::with_seed(seed)), false).unwrap();
        let sabotaged = Plan { sabotage: Some(Sabotage::LostStack), ..plan };
        let violation = run((sabotaged, Rng::with_seed(seed)), false).unwrap_err();
        assert!(matches!(violation, Violation::NoEvidence { .. }), "{violation:?}");
    }
}

#[test]
fn a_seed_replays() {
    for seed in 0..50 {
        let size = plan_of(seed, None).0.size;
        assert_eq!(run(plan_of(seed, None), false), run(plan_of(seed, Some(size)), false));
    }
}

#[test]
fn the_checks_notice_a_broken_protocol() {
    let notices = |sabotage, is_expected: fn(Violation) -> bool| {
        let plans = (0..1000).map(|seed| plan_of(seed, None));
        let mut runs = plans.map(|(plan, random)| run((Plan { sabotage, ..plan }, random), false));
        assert!(runs.any(|result| result.is_err_and(is_expected)), "{sabotage:?}");
    };
    notices(Some(Sabotage::SilenceIsDeath), |it| matches!(it, Violation::TwoSides { .. }));
    notices(Some(Sabotage::SilenceIsDeath), |it| matches!(it, Violation::Minority { .. }));
    notices(Some(Sabotage::LostCensus), |it| matches!(it, Violation::WrongBlame { .. }));
    notices(Some(Sabotage::EagerNewcomer), |it| it == Violation::Uninvited);
    notices(Some(Sabotage::NoTimers), |it| matches!(it, Violation::Stuck { .. }));
}
