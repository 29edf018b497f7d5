//! Byte streams between ranks.

use std::io::{self, ErrorKind};
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use rankwise_transport::mesh::{Channel, Departure, Region, Sleeper};
use rankwise_transport::shm::{Segment, Window};

use super::support::{Heard, PATIENCE, every_kind, job, job_with, noise, until};

/// Repeats `step` until it moves something, sleeping as the channel's documentation says to.
pub fn block(
    (channel, sleeper): &mut (Channel, Sleeper),
    mut step: impl FnMut(&mut Channel) -> io::Result<usize>,
) -> io::Result<usize> {
    loop {
        channel.set_sleepy();
        let count = step(channel);
        if matches!(count, Ok(0)) {
            let began = Instant::now();
            sleeper.sleep(PATIENCE);
            assert!(began.elapsed() < PATIENCE, "a wake-up was lost");
        }
        channel.wake_up(sleeper);
        if !matches!(count, Ok(0)) {
            return count;
        }
    }
}

pub fn write_all(end: &mut (Channel, Sleeper), peer: usize, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        let (head, body) = bytes.split_at(bytes.len() % 6);
        bytes = &bytes[block(end, |channel| channel.write(peer, head, body)).unwrap()..];
    }
    block(end, |channel| Ok(usize::from(channel.poll(peer)? == 0))).unwrap();
}

pub fn read_exact(end: &mut (Channel, Sleeper), peer: usize, len: usize) -> Vec<u8> {
    let (mut bytes, mut filled) = (vec![0; len], 0);
    while filled < len {
        let (head, body) = bytes[filled..].split_at_mut((len - filled).min(7));
        filled += block(end, |channel| channel.read(peer, head, body)).unwrap();
    }
    bytes
}

#[test]
fn dials_that_cross_end_in_one_link() {
    let (ranks, start) = (job([true, true, false]), Barrier::new(3));
    let sharing = ranks.each_ref().map(|rank| rank.mesh.shares_memory_with(0));
    assert_eq!(sharing, [true, true, false]);
    thread::scope(|scope| {
        for (index, rank) in ranks.iter().enumerate() {
            let start = &start;
            scope.spawn(move || {
                for id in 0..100 {
                    start.wait();
                    let mut end = rank.open(id);
                    // Each pair takes its turn at being the first that both its ranks turn to.
                    for peer in (0..3).map(|step| (id as usize + step + 3 - index) % 3) {
                        write_all(&mut end, peer, &[id as u8, index as u8]);
                    }
                    for peer in 0..3 {
                        assert_eq!(read_exact(&mut end, peer, 2), [id as u8, peer as u8]);
                    }
                }
            });
        }
    });
}

#[test]
fn a_stream_longer_than_any_buffer_arrives_in_order_and_then_ends() {
    for [writer, reader] in every_kind() {
        let sent = noise(0, 24 << 20);
        thread::scope(|scope| {
            scope.spawn(|| write_all(&mut writer.open(1), 1, &sent));
            // The writer finds no channel at first, and later a full one.
            thread::sleep(Duration::from_millis(30));
            let mut end = reader.open(1);
            thread::sleep(Duration::from_millis(100));
            assert!(read_exact(&mut end, 0, sent.len()) == sent);
            let error = block(&mut end, |channel| channel.read(0, &mut [], &mut [0])).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::UnexpectedEof);
        });
    }
}

#[test]
#[allow(unsafe_code)]
fn registered_memory_is_sent_and_received_again_and_again() {
    for ranks in every_kind::<2>() {
        let [mut writer, mut reader] = ranks.each_ref().map(|rank| rank.open(1));
        for seed in 0..3 {
            let (sent, mut received) = (noise(seed, 1 << 20), vec![0; 1 << 20]);
            // SAFETY: both outlive the registration, and only the reads below use `received`.
            unsafe {
                writer.0.register(&[Region::readable(&sent)]);
                reader.0.register(&[Region::writable(&mut received)]);
            }
            let mut filled = 0;
            thread::scope(|scope| {
                scope.spawn(|| write_all(&mut writer, 1, &sent));
                while filled < sent.len() {
                    let rest = &mut received[filled..];
                    filled += block(&mut reader, |channel| channel.read(0, &mut [], rest)).unwrap();
                }
            });
            writer.0.deregister();
            reader.0.deregister();
            assert!(received == sent);
        }
    }
}

#[test]
fn a_severed_mesh_has_died_and_its_streams_end_after_their_last_bytes() {
    for ranks in every_kind::<2>() {
        let [mut dying, mut survivor] = ranks.each_ref().map(|rank| rank.open(1));
        write_all(&mut dying, 1, b"last");
        ranks[0].mesh.sever();
        assert_eq!(read_exact(&mut survivor, 0, 4), b"last");
        let error = block(&mut survivor, |channel| channel.read(0, &mut [], &mut [0])).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::UnexpectedEof);
        until(|| ranks[1].heard().contains(&Heard::Departure(0, Departure::Died)));
    }
}

#[test]
fn channels_number_their_peers_by_their_own_lists_and_do_not_mix() {
    let ranks = job([true; 3]);
    let open = |rank: usize| {
        [(1, [2, 0]), (2, [0, 2])].map(|(id, list)| ranks[rank].mesh.open(id, list.into()).unwrap())
    };
    let ([mut first, mut second], [mut first_far, mut second_far]) = (open(0), open(2));
    write_all(&mut first, 0, b"first");
    write_all(&mut second, 1, b"other");
    assert_eq!(read_exact(&mut second_far, 0, 5), b"other");
    assert_eq!(read_exact(&mut first_far, 1, 5), b"first");
}

#[test]
fn a_bad_opening_is_refused_and_an_id_is_free_once_dropped() {
    let [rank] = job([true]);
    let refusal =
        |id, members: &[usize]| rank.mesh.open(id, members.into()).unwrap_err().to_string();
    let end = rank.open(4);
    assert_eq!(refusal(4, &[0]), "channel 4 is already open");
    assert_eq!(refusal(5, &[0, 3]), "rank 3 is not in a job of 1");
    drop(end);
    assert_eq!(rank.open(4).0.size(), 1);
}

#[test]
fn a_waker_ends_even_a_sleep_that_has_yet_to_begin() {
    let [rank] = job([true]);
    let ((channel, mut sleeper), began) = (rank.open(0), Instant::now());
    channel.waker().wake();
    sleeper.sleep(PATIENCE);
    assert!(began.elapsed() < PATIENCE);
}

#[test]
#[allow(unsafe_code)]
fn a_segment_reaches_only_those_who_share_memory_and_know_its_length() {
    let ranks = job([true, true, false]);
    let [owner, near, far] = ranks.each_ref().map(|rank| rank.open(0).0);
    let len = Window::segment_len(2, 1).unwrap();
    let segment = Segment::create(len).unwrap();
    owner.offer_segment(1, Some(segment.clone()));
    let fetch = |channel: &Channel, len| {
        let mut answer = None;
        channel.request_segment(0, 1, len);
        until(|| {
            answer = channel.take_segment(1);
            answer.is_some()
        });
        answer.flatten()
    };
    assert!(fetch(&far, len).is_none() && fetch(&near, 2 * len).is_none());
    let ours = Window::attach(segment, 0, 2, 1).unwrap();
    let theirs = Window::attach(fetch(&near, len).unwrap(), 1, 2, 1).unwrap();
    // SAFETY: both pointers are to one mapped byte, which no other thread uses.
    let seen = unsafe {
        ours.own().write_volatile(42);
        theirs.peer(0, 0, 1).unwrap().read_volatile()
    };
    assert_eq!(seen, 42);
}

#[test]
fn a_sleeper_that_wants_much_is_woken_by_that_and_afterwards_by_little() {
    let ranks = job([false, false]);
    let [mut near, mut far] = ranks.each_ref().map(|rank| rank.open(1));
    write_all(&mut far, 0, &[0]);
    read_exact(&mut near, 1, 1);
    // Takes in the events of connecting.
    near.1.sleep(Duration::ZERO);
    near.0.wake_up(&mut near.1);

    near.0.set_sleepy();
    near.0.wake_only_for(1, 20_000);
    write_all(&mut far, 0, &[1; 19_999]);
    let (nap, began) = (Duration::from_millis(50), Instant::now());
    near.1.sleep(nap);
    assert!(began.elapsed() >= nap, "too few bytes ended the sleep");
    write_all(&mut far, 0, &[1]);
    near.1.sleep(PATIENCE);
    assert!(began.elapsed() < PATIENCE, "a wake-up was lost");
    near.0.wake_up(&mut near.1);
    assert_eq!(read_exact(&mut near, 1, 20_000), [1; 20_000]);

    write_all(&mut far, 0, &[2]);
    near.1.sleep(PATIENCE);
    assert!(began.elapsed() < PATIENCE, "the mark outlasted its sleep");
}

#[test]
fn a_sleeper_is_woken_for_the_rest_of_a_record_whatever_it_has_read_ahead() {
    let ranks = job_with([false; 2], Some("sesame"), |_| {});
    let [mut near, mut far] = ranks.each_ref().map(|rank| rank.open(1));
    let sent = noise(0, 1 << 20);
    thread::scope(|scope| {
        scope.spawn(|| {
            for piece in sent.chunks(30_000) {
                write_all(&mut far, 0, piece);
                thread::sleep(Duration::from_micros(200));
            }
        });
        let (mut received, mut filled) = (vec![0; sent.len()], 0);
        while filled < sent.len() {
            let rest = &mut received[filled..];
            let read = |channel: &mut Channel| {
                let count = channel.read(1, &mut [], rest)?;
                channel.wake_only_for(1, rest.len().min(100_000));
                Ok(count)
            };
            filled += block(&mut near, read).unwrap();
        }
        assert!(received == sent);
    });
}
