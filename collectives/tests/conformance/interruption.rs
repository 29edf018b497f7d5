//! Ending a wait from outside: by an interrupt, or by a new timeout.

use std::cell::Cell;
use std::sync::Barrier;
use std::time::Duration;

use rankwise_collectives::testing::run;
use rankwise_collectives::{Cause, Error, ProcessGroup};

use crate::cluster::{TRANSPORTS, options};

type Wait = fn(&ProcessGroup) -> Result<(), Error>;

thread_local!(static IS_INTERRUPTED: Cell<bool> = const { Cell::new(false) });

/// Rank 0 waits for rank 1, which does nothing until that is over. Both must blame alike.
fn expect_failure(wait: Wait, cause: Cause, culprit: usize) {
    for transport in TRANSPORTS {
        let (mut options, over) = (options(transport), Barrier::new(2));
        options.interrupt = Some(|| IS_INTERRUPTED.get());
        let errors = run(2, &options, |group| {
            over.wait();
            let waited = (group.rank() == 0).then(|| wait(&group));
            over.wait();
            waited.unwrap_or_else(|| group.recv(&mut [0u8], 0, 0).map(drop)).unwrap_err()
        });
        for error in errors {
            let failure = error.failure().unwrap();
            assert_eq!((failure.cause(), failure.rank()), (cause, culprit), "{error}");
        }
    }
}

fn interrupted(group: &ProcessGroup) -> &ProcessGroup {
    IS_INTERRUPTED.set(true);
    group
}

#[test]
fn an_interrupt_ends_every_kind_of_wait() {
    let waits: [Wait; 4] = [
        |group| interrupted(group).barrier(),
        |group| interrupted(group).recv(&mut [0u8], 1, 0).map(drop),
        |group| Ok(interrupted(group).start_barrier().wait_timeout(Duration::MAX).unwrap()?),
        |group| {
            // The group's thread, which nobody interrupts, takes this one.
            assert!(!group.start_barrier().wait_completed(Some(Duration::from_millis(100))));
            interrupted(group).barrier()
        },
    ];
    waits.into_iter().for_each(|wait| expect_failure(wait, Cause::Aborted, 0));
}

#[test]
fn a_new_timeout_applies_to_work_under_way() {
    let wait = |group: &ProcessGroup| {
        let work = group.start_barrier();
        assert!(group.set_timeout(Duration::ZERO).is_err());
        group.set_timeout(Duration::from_millis(50))?;
        assert_eq!(group.timeout(), Duration::from_millis(50));
        Ok(work.wait()?)
    };
    expect_failure(wait, Cause::Late, 1);
}
