//! A mailbox whose peer writes whatever it likes: an error, no panic, and bounded memory.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::ErrorKind;

use rankwise_transport::mailbox::{MAX_PENDING, Mailbox};

use crate::support::{Rank, job, noise, until};

const EAGER: u64 = 0;
const OFFER: u64 = 1;
const ACCEPT: u64 = 2;
const PAYLOAD: u64 = 3;
const MEMORY_LIMIT: isize = 8 << 20;

thread_local! {
    /// The bytes that this thread has allocated and not freed, now and at most.
    static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Measuring;

#[global_allocator]
static ALLOCATOR: Measuring = Measuring;

fn hold(bytes: isize) {
    let (now, most) = HELD.get();
    HELD.set((now + bytes, most.max(now + bytes)));
}

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Measuring {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        hold(layout.size() as isize);
        // SAFETY: the caller's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        hold(-(layout.size() as isize));
        // SAFETY: the caller's contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn frame(kind: u64, tag: u64, len: u64, id: u64) -> Vec<u8> {
    [kind, tag, len, id].map(u64::to_le_bytes).concat()
}

/// Feeds `junk` to a mailbox that has work under way, and returns the objection that it must make.
fn feed([ours, theirs]: &[Rank; 2], id: u64, from: Option<usize>, mut junk: &[u8]) -> String {
    HELD.set((0, 0));
    let (mut mailbox, mut raw) = (Mailbox::new(ours.open(id).0), theirs.open(id).0);
    let mut held = 0;
    for tag in [1, 1, 2, u64::MAX] {
        held += mailbox.receive(from, tag, 0, vec![0u8; 100]).iter().count();
    }
    if from.is_some() {
        held += mailbox.send(1, 0, 0, vec![0u8; 70_000]).iter().count();
    }
    let mut objection = None;
    until(|| {
        while !junk.is_empty()
            && let count @ 1.. = raw.write(0, &[], junk).unwrap()
        {
            junk = &junk[count..];
        }
        mailbox.advance().unwrap();
        let broken = mailbox.needs().find_map(|need| need.broken);
        objection = broken.map(|error| (error.kind(), error.to_string()));
        objection.is_some()
    });
    assert_eq!(mailbox.close().count(), held, "buffers were lost");
    assert!(HELD.get().1 < MEMORY_LIMIT, "{} bytes were held", HELD.get().1);
    let (kind, message) = objection.unwrap();
    assert_eq!(kind, ErrorKind::InvalidData, "{message}");
    message
}

#[test]
fn each_breach_of_the_protocol_is_named() {
    let offers = (0..=MAX_PENDING as u64).flat_map(|id| frame(OFFER, 7, 1 << 40, id)).collect();
    let cases: [(Vec<u8>, &str); 9] = [
        (b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n".into(), "an unknown frame"),
        (frame(EAGER, 1, u64::MAX, 0), "18446744073709551615 bytes that it had no credit for"),
        (frame(EAGER, 7, 65_537, 0), "65537 bytes that it had no credit for"),
        (
            [frame(EAGER, 7, 65_536, 0), vec![0; 65_536]].concat().repeat(200),
            "65536 bytes that it had no credit for",
        ),
        (frame(EAGER, 7, 0, 0).repeat(200_000), "0 bytes that it had no credit for"),
        (offers, "more offers than it may"),
        (frame(OFFER, 1, 10, 5).repeat(2), "more offers than it may"),
        (frame(ACCEPT, 0, 0, 1), "an acceptance of nothing"),
        (frame(PAYLOAD, 1, 10, 1), "an unasked payload"),
    ];
    for ranks in [job([true; 2]), job([false; 2])] {
        let runs = cases.iter().flat_map(|case| [(case, Some(1)), (case, None)]);
        for (id, ((junk, breach), from)) in (0..).zip(runs) {
            assert_eq!(feed(&ranks, id, from, junk), format!("the peer sent {breach}"));
        }
    }
}

#[test]
fn random_frames_end_in_an_objection() {
    let (jobs, mut rng) = ([job([true; 2]), job([false; 2])], fastrand::Rng::with_seed(3));
    let mut objections = std::collections::HashSet::new();
    for id in 0..400 {
        let mut junk = Vec::new();
        for _ in 0..rng.usize(..30) {
            let kind = [EAGER, EAGER, OFFER, OFFER, OFFER, 4, 4, ACCEPT, PAYLOAD][rng.usize(..9)];
            let len = if rng.u8(..20) == 0 { rng.u64(..) } else { rng.u64(..130) };
            junk.extend(frame(kind | rng.u64(..5) >> 2 << 8, rng.u64(..4), len, rng.u64(..7)));
            if kind == EAGER || kind == PAYLOAD {
                junk.extend(noise(junk.len(), len.min(130) as usize));
            }
        }
        // However the stream has slipped by now, this comes to be read as a header.
        junk.extend([0xFF; 70_000]);
        objections.insert(feed(&jobs[id as usize % 2], id, Some(1), &junk));
    }
    assert!(objections.len() >= 5, "{objections:?}");
}
