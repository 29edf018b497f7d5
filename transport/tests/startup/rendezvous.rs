//! Rendezvous among threads.

use std::net::TcpStream;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use rankwise_transport::net::{accept, deadline_after, listen};
use rankwise_transport::rendezvous::{Config, RendezvousError, Roster, from_store};
use rankwise_transport::store::{FileStore, MemoryStore, Store, StoreError};

use crate::support::*;

type Outcome = Result<Roster, RendezvousError>;

fn config(timeout: Duration) -> Config {
    let mut config = Config::default();
    config.timeout = timeout;
    config
}

fn in_threads<T: Send>(count: usize, run: impl Fn(usize) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let run = &run;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || run(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Checks that these are the ranks of one job and reach each other, and returns the job's name.
fn assert_formed(outcomes: Vec<Outcome>) -> [u8; 16] {
    let rosters: Vec<Roster> = outcomes.into_iter().map(Result::unwrap).collect();
    for (rank, roster) in rosters.iter().enumerate() {
        assert_eq!((roster.rank, roster.members.len()), (rank, rosters.len()));
        assert_eq!((roster.job, roster.key), (rosters[0].job, rosters[0].key));
        assert!(roster.listener.local_addr().unwrap().ip().is_loopback());
        let next = (rank + 1) % rosters.len();
        let stream = TcpStream::connect(&roster.members[next].addresses[..]).unwrap();
        let (_, peer) = accept(&rosters[next].listener, deadline_after(LONG)).unwrap();
        assert_eq!(peer, stream.local_addr().unwrap());
    }
    rosters[0].job
}

/// The error that all of `outcomes` share.
#[track_caller]
fn common_error(outcomes: Vec<Outcome>) -> String {
    let errors: Vec<String> = outcomes.into_iter().map(|o| o.unwrap_err().to_string()).collect();
    assert!(errors.iter().all(|error| *error == errors[0]), "{errors:#?}");
    errors[0].clone()
}

/// The first error of `join` that mentions `part`, which takes another thread to have arrived.
fn until_mentioned(part: &str, join: impl Fn() -> Outcome) -> String {
    let deadline = deadline_after(LONG);
    loop {
        let error = join().unwrap_err().to_string();
        if error.contains(part) {
            return error;
        }
        assert!(std::time::Instant::now() < deadline, "{error}");
    }
}

#[test]
fn jobs_with_names_or_tokens_of_their_own_share_a_store() {
    let store = MemoryStore::new();
    let mut outcomes = in_threads(8, |index| {
        let mut config = config(LONG);
        config.job = (index & 2 != 0).then(|| "sweep".into());
        config.token = (index & 4 != 0).then(|| "sesame".into());
        from_store(&store, index & 1, 2, &config)
    });
    let jobs = (0..4).map(|job| assert_formed(outcomes.split_off(6 - 2 * job)));
    assert_eq!(std::collections::HashSet::<_>::from_iter(jobs).len(), 4);
}

#[test]
fn junk_in_the_list_of_waiters_changes_nothing() {
    let store = MemoryStore::new();
    for junk in [vec![0xff; 100], vec![0; 100], vec![1; 1 << 20]] {
        store.set("rankwise/visitors", &junk).unwrap();
        assert_formed(in_threads(2, |rank| from_store(&store, rank, 2, &config(LONG))));
    }
}

#[test]
fn ranks_learn_about_each_other() {
    let store = MemoryStore::new();
    for size in [1, 2, 9] {
        let outcomes = in_threads(size, |rank| {
            let mut config = config(Duration::MAX);
            config.attachment = vec![rank as u8; rank];
            from_store(&store, rank, size, &config)
        });
        for (rank, member) in outcomes[size - 1].as_ref().unwrap().members.iter().enumerate() {
            assert_eq!((member.host, member.pid), (0, std::process::id()));
            assert_eq!(member.attachment, vec![rank as u8; rank]);
        }
        assert_formed(outcomes);
    }
}

#[test]
fn any_store_serves_one_attempt_after_another_with_no_pause_between() {
    let (folder, server) = (tempfile::tempdir().unwrap(), server());
    let file = FileStore::open(folder.path().join("store")).unwrap();
    for store in [&MemoryStore::new() as &dyn Store, &file, &client(&server)] {
        let mut by_rank = in_threads(3, |rank| {
            (0..20).map(|_| from_store(store, rank, 3, &config(LONG))).collect::<Vec<_>>()
        });
        let mut last = || by_rank.iter_mut().map(|outcomes| outcomes.pop().unwrap()).collect();
        let jobs: std::collections::HashSet<_> = (0..20).map(|_| assert_formed(last())).collect();
        assert_eq!(jobs.len(), 20);
    }
}

#[test]
fn missing_ranks_are_named_when_the_first_timeout_runs_out() {
    for impatient in [0, 1] {
        let store = MemoryStore::new();
        let error = common_error(in_threads(2, |rank| {
            from_store(&store, rank, 6, &config(if rank == impatient { LONG / 60 } else { LONG }))
        }));
        assert_eq!(error, "ranks 2-5 of 6 did not join within 2s");
    }
    let alone = from_store(&MemoryStore::new(), 1, 2, &config(SHORT)).unwrap_err();
    assert_eq!(alone.to_string(), "rank 0 of 2 did not join within 30ms");
}

#[test]
fn an_old_attempt_is_not_mistaken_for_a_live_one() {
    let store = MemoryStore::new();
    assert_formed(in_threads(2, |rank| from_store(&store, rank, 2, &config(LONG))));
    let late = from_store(&store, 1, 2, &config(SHORT)).unwrap_err();
    assert_mentions(late, &["rank 0 of 2 did not join", "earlier attempt went ahead", "as rank 1"]);
}

#[test]
fn different_settings_are_shown_and_an_immediate_retry_forms() {
    let store = MemoryStore::new();
    let (failed, retried) = (in_threads(3, |rank| {
        let mut odd = config(LONG);
        odd.settings = format!("reproducible={}", rank == 2);
        (from_store(&store, rank, 3, &odd), from_store(&store, rank, 3, &config(LONG)))
    }))
    .into_iter()
    .unzip();
    assert_mentions(
        common_error(failed),
        &["`reproducible=false`", "rank 2", "`reproducible=true`"],
    );
    assert_formed(retried);
}

#[test]
fn a_latecomer_hears_of_a_conflict() {
    let store = MemoryStore::new();
    let join = |rank, size| from_store(&store, rank, size, &config(LONG));
    let outcomes = thread::scope(|scope| {
        let leader = scope.spawn(|| join(0, 3));
        assert!(store.wait(&["rankwise/attempt"], LONG).unwrap());
        // Its rank is out of range for its own size, which is the lesser fact.
        let first = join(1, 1);
        let late = scope.spawn(|| join(2, 3));
        vec![first, late.join().unwrap(), leader.join().unwrap()]
    });
    assert_mentions(common_error(outcomes), &["world size 3, but rank 1", "world size 1"]);
}

#[test]
fn a_rank_that_cannot_listen_tells_the_others() {
    let taken = listen(loopback(0)).unwrap();
    let port = taken.local_addr().unwrap().port();
    for unlucky in [0, 1] {
        let store = MemoryStore::new();
        let outcomes = in_threads(2, |rank| {
            let mut config = config(LONG);
            config.ports = (rank == unlucky).then_some(port..=port);
            from_store(&store, rank, 2, &config)
        });
        assert!(matches!(outcomes[unlucky], Err(RendezvousError::Net(_))));
        let told = outcomes[1 - unlucky].as_ref().unwrap_err();
        assert_mentions(told, &[&format!("rank {unlucky} (pid"), &port.to_string()]);
    }
}

#[test]
fn only_holders_of_the_token_get_in() {
    let store = MemoryStore::new();
    let join = |rank, token: &str, timeout| {
        let mut config = config(timeout);
        config.token = Some(token.into());
        assert!(!format!("{config:?}").contains(token));
        from_store(&store, rank, 2, &config)
    };
    let outcomes = thread::scope(|scope| {
        let leader = scope.spawn(|| join(0, "sesame", LONG));
        // Neither a follower nor a leader with another token disturbs the job.
        for rank in [1, 0] {
            assert_mentions(
                until_mentioned("different token", || join(rank, "barley", SHORT)),
                &["rank 0 (pid"],
            );
        }
        let member = join(1, "sesame", LONG);
        vec![leader.join().unwrap(), member]
    });
    assert_formed(outcomes);
}

#[test]
fn bad_arguments_are_named() {
    let join = |rank, size, config: &Config| from_store(&MemoryStore::new(), rank, size, config);
    let mut config = config(SHORT);
    assert_mentions(join(4, 4, &config).unwrap_err(), &["rank 4 is out of range", "size 4"]);
    assert_mentions(join(0, 0, &config).unwrap_err(), &["world size is 0"]);
    assert_mentions(join(0, usize::MAX, &config).unwrap_err(), &["65536"]);
    config.attachment = vec![0; 70_000];
    assert_mentions(join(0, 2, &config).unwrap_err(), &["attachment", "70000"]);
}

/// Lets a number of writes through, and then fails as if its user had died. It has only the
/// required methods, like a store from outside the crate.
#[derive(Debug)]
struct Mortal<'a>(&'a MemoryStore, AtomicUsize);

impl Mortal<'_> {
    fn live(&self) -> Result<&MemoryStore, StoreError> {
        let spent = self.1.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |n| n.checked_sub(1));
        spent.map(|_| self.0).map_err(|_| StoreError::Other("dead".into()))
    }
}

impl Store for Mortal<'_> {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.live()?.set(key, value)
    }
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
        let alive = self.1.load(Ordering::Relaxed) > 0;
        if alive { self.0 } else { self.live()? }.get(key)
    }
    fn add(&self, key: &str, delta: i64) -> Result<i64, StoreError> {
        self.live()?.add(key, delta)
    }
    fn compare_set(&self, key: &str, old: &[u8], new: &[u8]) -> Result<Vec<u8>, StoreError> {
        self.live()?.compare_set(key, old, new)
    }
    fn append(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.live()?.append(key, value)
    }
    fn delete(&self, key: &str) -> Result<bool, StoreError> {
        self.live()?.delete(key)
    }
}

#[test]
fn followers_go_on_with_a_new_rank_0_wherever_the_old_one_died() {
    let store = MemoryStore::new();
    for writes in 0..24 {
        assert_formed(in_threads(3, |rank| {
            let join = |store: &dyn Store| from_store(store, rank, 3, &config(LONG));
            if rank == 0 {
                join(&Mortal(&store, writes.into())).or_else(|_| join(&store))
            } else {
                join(&store)
            }
        }));
    }
}

/// Wakes nobody, as PyTorch's older server does not for a compare-and-set.
#[derive(Debug, Default)]
struct Drowsy(MemoryStore);

impl Store for Drowsy {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.0.set(key, value)
    }
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
        self.0.get(key)
    }
    fn add(&self, key: &str, delta: i64) -> Result<i64, StoreError> {
        self.0.add(key, delta)
    }
    fn compare_set(&self, key: &str, old: &[u8], new: &[u8]) -> Result<Vec<u8>, StoreError> {
        self.0.compare_set(key, old, new)
    }
    fn append(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.0.append(key, value)
    }
    fn delete(&self, key: &str) -> Result<bool, StoreError> {
        self.0.delete(key)
    }
    fn wait(&self, keys: &[&str], timeout: Duration) -> Result<bool, StoreError> {
        let ready = self.check(keys)?;
        if !ready {
            self.0.set("someone waits", b"")?;
            thread::sleep(timeout);
        }
        Ok(ready)
    }
}

#[test]
fn a_job_forms_in_a_store_that_wakes_nobody() {
    let store = Drowsy::default();
    assert_formed(in_threads(2, |rank| {
        if rank == 0 {
            assert!(store.0.wait(&["someone waits"], LONG).unwrap());
        }
        from_store(&store, rank, 2, &config(LONG))
    }));
}
