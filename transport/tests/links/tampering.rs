//! An encrypted job whose connections pass a relay, which records them and can flip a bit.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use rankwise_transport::cipher;

use crate::channel::{block, read_exact, write_all};
use crate::support::{Heard, Rank, job_with, until};

/// The length of each of the two frames that either end of a handshake sends.
const FRAME: usize = 112;

#[derive(Default)]
struct Relay {
    seen: Mutex<Vec<u8>>,
    /// Flips a bit in the next bytes that this rank sends at or past this place in a connection.
    armed: Mutex<Option<(usize, usize)>>,
}

impl Relay {
    fn job<const SIZE: usize>(self: &Arc<Self>, token: Option<&str>) -> [Rank; SIZE] {
        job_with([false; SIZE], token, |roster| {
            for (peer, member) in roster.members.iter_mut().enumerate() {
                member.addresses = vec![self.stand_in([roster.rank, peer], member.addresses[0])];
            }
        })
    }

    fn stand_in(self: &Arc<Self>, ranks: [usize; 2], target: SocketAddr) -> SocketAddr {
        let (listener, relay) = (TcpListener::bind("127.0.0.1:0").unwrap(), self.clone());
        let address = listener.local_addr().unwrap();
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Ok(far) = TcpStream::connect(target) else { continue };
                for (rank, ends) in ranks.into_iter().zip([[&near, &far], [&far, &near]]) {
                    let (ends, relay) = (ends.map(|it| it.try_clone().unwrap()), relay.clone());
                    thread::spawn(move || relay.pass(rank, ends));
                }
            }
        });
        address
    }

    fn pass(&self, sender: usize, [mut from, mut to]: [TcpStream; 2]) {
        let (mut chunk, mut passed) = ([0; 4096], 0);
        to.set_nodelay(true).unwrap();
        while let Ok(count @ 1..) = from.read(&mut chunk) {
            let is_due = |it: &mut (usize, usize)| it.0 == sender && it.1 < passed + count;
            if let Some((_, place)) = self.armed.lock().unwrap().take_if(is_due) {
                chunk[place.saturating_sub(passed)] ^= 1;
            }
            self.seen.lock().unwrap().extend(&chunk[..count]);
            passed += count;
            let _the_other_direction_shows_it = to.write_all(&chunk[..count]);
        }
        let _may_have_ended = to.shutdown(Shutdown::Write);
    }

    fn flip(&self, sender: usize, place: usize) {
        *self.armed.lock().unwrap() = Some((sender, place));
    }
}

/// Has each rank hear from each other, after which no connection is under way.
fn greet_all(ranks: &[Rank], text: &[u8]) {
    for (origin, rank) in ranks.iter().enumerate() {
        rank.mesh.control().broadcast(text.into());
        for other in ranks.iter().filter(|other| !std::ptr::eq(*other, rank)) {
            until(|| other.heard().contains(&Heard::Message(origin, text.into())));
        }
    }
}

#[test]
fn only_a_job_without_a_token_can_be_read() {
    for token in [None, Some("sesame")] {
        let relay = Arc::<Relay>::default();
        let ranks: [Rank; 2] = relay.job(token);
        greet_all(&ranks, b"a notice");
        let [mut near, mut far] = ranks.each_ref().map(|rank| rank.open(1));
        write_all(&mut near, 1, b"a tensor");
        assert_eq!(read_exact(&mut far, 0, 8), b"a tensor");
        let seen = relay.seen.lock().unwrap();
        let shows = [b"a notice", b"a tensor"].map(|text| seen.windows(8).any(|it| it == text));
        assert_eq!(shows, [token.is_none(); 2]);
        assert_eq!(ranks[0].mesh.is_encrypted(), token.is_some());
    }
}

#[test]
fn a_flipped_bit_ends_a_link_with_the_ciphers_error() {
    let relay = Arc::<Relay>::default();
    let ranks: [Rank; 2] = relay.job(Some("sesame"));
    let [mut near, mut far] = ranks.each_ref().map(|rank| rank.open(1));
    relay.flip(0, 1000);
    write_all(&mut near, 1, &[7; 1500]);
    let error = block(&mut far, |channel| channel.read(0, &mut [], &mut [0; 1500])).unwrap_err();
    assert_eq!(cipher::Error::of(&error), Some(cipher::Error::Tampered));
}

#[test]
fn every_rank_hears_of_a_flipped_bit_in_the_control_channel_and_nobody_passes_for_dead() {
    fn check<const SIZE: usize>() {
        let relay = Arc::<Relay>::default();
        let ranks: [Rank; SIZE] = relay.job(Some("sesame"));
        greet_all(&ranks, b"before");
        relay.flip(1, 2 * FRAME);
        ranks[1].mesh.control().broadcast(b"altered".into());
        let is_news = |heard: &Heard| !matches!(heard, Heard::Message(..));
        let news = |rank: &Rank| Vec::from_iter(rank.heard().into_iter().filter(is_news));
        ranks.iter().for_each(|rank| until(|| !news(rank).is_empty()));
        greet_all(&ranks, b"after");
        let first = news(&ranks[0]);
        assert!(matches!(first[..], [Heard::Tampering(1, _)]), "{first:?}");
        assert!(ranks.iter().all(|rank| news(rank) == first));
    }
    for _ in 0..10 {
        check::<2>();
    }
    check::<5>();
}

#[test]
fn a_flipped_bit_in_a_handshake_costs_another_try_unless_the_link_may_be_taken() {
    let relay = Arc::<Relay>::default();
    let ranks: [Rank; 2] = relay.job(Some("sesame"));
    greet_all(&ranks, b"before");
    let (hello, proof) = ([3, 10, 70, 100].map(|at| (0, at)), [(0, FRAME), (0, FRAME + 50)]);
    for (id, (sender, place)) in (0..).zip([&hello[..], &[(1, 5), (1, 100)], &proof].concat()) {
        let [mut near, mut far] = ranks.each_ref().map(|rank| rank.open(id));
        relay.flip(sender, place);
        write_all(&mut near, 1, b"intact");
        assert_eq!(read_exact(&mut far, 0, 6), b"intact");
        assert!(relay.armed.lock().unwrap().is_none());
    }
    assert!(!ranks[0].heard().contains(&Heard::Tampering(1, 0)));

    let [mut near, _far] = ranks.each_ref().map(|rank| rank.open(100));
    relay.flip(1, FRAME + 30);
    assert_eq!(near.0.write(1, &[], b"never").unwrap(), 0);
    ranks.iter().for_each(|rank| until(|| rank.heard().contains(&Heard::Tampering(1, 0))));
}
