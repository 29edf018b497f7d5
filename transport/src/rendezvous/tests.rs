//! What no well-behaved rank of this version can be made to send.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::admission::{Admission, Rules};
use super::attempt::{Attempt, Envelope};
use super::participant::Participant;
use super::record::{Entry, Offer, Round, VERSION, Verdict};
use super::{Config, RendezvousError, from_store};
use crate::hints::Hints;
use crate::launch::Launch;
use crate::net::Users;
use crate::store::{MemoryStore, Store};

const LOG: &str = "rankwise/00000000000000000000000000000000/log";
const RULES: Rules = Rules { users: Users::Own, is_one_host: false };

fn claim(rank: usize, size: usize, host: &str) -> super::record::Claim {
    let mut claim = Participant::new(rank, size, &Config::default(), None).unwrap().claim;
    (claim.host_identity, claim.beacon, claim.caller) = (host.into(), 7, rank as u64);
    claim
}

fn entries() -> Vec<Entry> {
    let ips = vec!["192.0.2.1".parse().unwrap(), "2001:db8::1".parse().unwrap()];
    vec![
        Entry::Claim(claim(1, 2, "b")),
        Entry::Offer(Offer {
            port: 7,
            ips,
            everywhere: true,
            beside_store: false,
            first_on_host: 0,
        }),
        Entry::OutOfTime(Round::Offers, Duration::from_millis(1500)),
        Entry::Failed("no port".into()),
    ]
}

fn damaged(mut bytes: Vec<u8>, damage: &[(prop::sample::Index, u8)]) -> Vec<u8> {
    for (place, byte) in damage {
        *place.get_mut(&mut bytes) = *byte;
    }
    bytes
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn junk_in_the_log_hides_no_entry(
        junk in prop::collection::vec(("(RKWZ)?", 0..300u64, any::<Vec<u8>>()), 4),
    ) {
        let store = MemoryStore::new();
        let attempt = Attempt::begin(&store, b"token", [0; 16])?;
        for (entry, (magic, length, rest)) in entries().iter().zip(junk) {
            store.append(LOG, &[magic.as_bytes(), &length.to_le_bytes(), &rest].concat())?;
            attempt.post(1, [1; 16], entry)?;
        }
        let read = attempt.read_log(&mut 0)?.into_iter().flatten().map(|envelope| envelope.body);
        prop_assert!(read.eq(entries().iter().map(Entry::encode)));
    }

    #[test]
    fn a_changed_entry_loses_its_seal(place: prop::sample::Index, flip in 1..=255u8) {
        let store = MemoryStore::new();
        let attempt = Attempt::begin(&store, b"token", [0; 16])?;
        attempt.post(1, [1; 16], &entries()[0])?;
        let mut log = store.get(LOG)?.unwrap();
        *place.get_mut(&mut log) ^= flip;
        store.set(LOG, &log)?;
        prop_assert!(attempt.read_log(&mut 0)?.iter().all(Option::is_none));
    }

    #[test]
    fn damaged_records_are_refused_or_read_consistently(
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..3),
    ) {
        let mut admission = Admission::new([0; 16], &claim(0, 2, "a"), RULES);
        for entry in entries() {
            let body = damaged(entry.encode(), &damage);
            prop_assert!(!damage.is_empty() || Entry::decode(&body)?.encode() == body);
            admission.read(Some(Envelope { version: VERSION, rank: 1, ids: vec![[1; 16]], body }));
        }
        let timeout = Verdict::Failed(admission.timeout_error(Round::Offers, Duration::MAX, &Hints::default()));
        let verdicts = [Verdict::Members(admission.members()), Verdict::Offers(admission.offers()), timeout];
        for verdict in verdicts.into_iter().chain(admission.fault.map(Verdict::Failed)) {
            prop_assert_eq!(Verdict::decode(&verdict.encode())?.encode(), verdict.encode());
            if let Ok(read) = Verdict::decode(&damaged(verdict.encode(), &damage)) {
                prop_assert_eq!(Verdict::decode(&read.encode())?.encode(), read.encode());
            }
        }
    }
}

#[test]
fn an_entry_is_of_no_use_in_another_attempt_or_with_another_token() {
    let store = MemoryStore::new();
    let attempt = Attempt::begin(&store, b"token", [1; 16]).unwrap();
    attempt.post(1, [1; 16], &entries()[0]).unwrap();
    let copied = store.get(&LOG.replace("00", "01")).unwrap().unwrap();
    store.set(LOG, &copied).unwrap();
    for (token, name) in [(b"token", [0; 16]), (b"other", [1; 16])] {
        let other = Attempt::begin(&store, token, name).unwrap();
        assert_ne!(other.member_key(), attempt.member_key());
        let mut admission = Admission::new([0; 16], &claim(0, 2, "a"), RULES);
        other.read_log(&mut 0).unwrap().into_iter().for_each(|envelope| admission.read(envelope));
        let error =
            admission.timeout_error(Round::Claims, Duration::ZERO, &Hints::default()).to_string();
        assert!(error.starts_with("rank 1 of 2") && error.contains("token differs: 1"), "{error}");
    }
}

#[test]
fn hosts_are_numbered_in_the_order_of_their_first_ranks() {
    let mut admission = Admission::new([0; 16], &claim(0, 5, "z"), RULES);
    for (rank, host) in [(4, "a"), (3, "m"), (2, "z"), (1, "m")] {
        admission.enter(rank, [rank as u8; 16], Entry::Claim(claim(rank, 5, host)));
    }
    let hosts: Vec<usize> = admission.members().iter().map(|member| member.host).collect();
    assert_eq!(hosts, [0, 1, 0, 1, 2]);
}

#[test]
fn another_version_is_refused_and_told_so() {
    let store = MemoryStore::new();
    std::thread::scope(|scope| {
        let leader = scope.spawn(|| from_store(&store, 0, 2, &Config::default()));
        Attempt::wait_for_any(&store, Duration::MAX).unwrap();
        let attempt = Attempt::latest(&store, b"").unwrap().unwrap();
        let future = Envelope { version: 99, rank: 1, ids: vec![[1; 16]], body: vec![255] };
        attempt.post_envelope(&future).unwrap();
        let error = leader.join().unwrap().unwrap_err();
        assert!(matches!(error, RendezvousError::VersionMismatch { rank: 1, version: 99, .. }));
        let told = attempt.verdict(Round::Claims).unwrap();
        assert!(matches!(told, super::attempt::Published::Sealed(e) if e.ids.contains(&[1; 16])));
    });
}

#[test]
fn a_job_of_one_host_turns_a_clone_away_and_keeps_the_seat() {
    let config = Config::default();
    let [leader, mate] = [0, 1].map(|rank| Participant::new(rank, 2, &config, None).unwrap());
    let mut admission =
        Admission::new(leader.id, &leader.claim, Rules { is_one_host: true, ..RULES });
    admission.enter(1, [9; 16], Entry::Claim(claim(1, 2, &leader.claim.host_identity)));
    admission.enter(1, mate.id, Entry::Claim(mate.claim.clone()));
    assert_eq!(admission.refused, [[9; 16]]);
    assert!(admission.fault.is_none() && admission.missing(Round::Claims).next().is_none());
}

#[test]
fn a_dead_rank_does_not_make_a_job_of_one_host_listen_beyond_loopback() {
    let launch = Launch::detect_from(|name| match name {
        "RANK" => Some("0".into()),
        "WORLD_SIZE" | "LOCAL_WORLD_SIZE" => Some("2".into()),
        _ => None,
    });
    let config = Config::default();
    let me = Participant::new(0, 2, &config, launch.unwrap().as_ref()).unwrap();
    let mut admission = Admission::new(me.id, &me.claim, RULES);
    admission.enter(1, [9; 16], Entry::Claim(claim(1, 2, &me.claim.host_identity)));
    let (listener, _) = me.listen(None, &admission.members()).unwrap();
    assert!(listener.local_addr().unwrap().ip().is_loopback());
}
