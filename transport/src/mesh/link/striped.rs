//! One stream over several links, which carry its stripes in turn.
//!
//! A TCP connection has at most its socket's buffer on the way, which a long delay makes too little.

use std::io;
use std::time::Duration;

use mio::{Registry, Token};

use super::interface::Link;

const STRIPE_BYTES: u64 = 64 << 10;
/// How much of a round trip one connection covers: Linux's buffers let it have about 2 MiB on the
/// way, and the link is taken to have 4 Gbit/s.
const CONNECTION_TIME: Duration = Duration::from_millis(4);
const MAX_CONNECTIONS: usize = 16;
/// What a channel may spend on stripes if it links to every rank.
const DESCRIPTORS: usize = 256;

/// How many connections fill a link with this round trip, in a job of so many `ranks`.
pub(in crate::mesh) fn connections_for(round_trip: Duration, ranks: usize) -> u8 {
    let wanted = round_trip.div_duration_f32(CONNECTION_TIME) as usize;
    wanted.min(MAX_CONNECTIONS).min(DESCRIPTORS / ranks).max(1) as u8
}

/// One link of several, which both ends give in the same order.
pub(in crate::mesh) fn join(links: Vec<Box<dyn Link>>) -> Box<dyn Link> {
    match <[_; 1]>::try_from(links) {
        Ok([only]) => only,
        Err(links) => Box::new(Striped { links, sent: 0, received: 0 }),
    }
}

/// It uses no registered memory.
#[derive(Debug)]
struct Striped {
    links: Vec<Box<dyn Link>>,
    sent: u64,
    received: u64,
}

impl Striped {
    /// The link that carries the byte at `offset`, and how many bytes its stripe has from there on.
    fn stripe(&mut self, offset: u64) -> (&mut dyn Link, usize) {
        let index = (offset / STRIPE_BYTES) as usize % self.links.len();
        (&mut *self.links[index], (STRIPE_BYTES - offset % STRIPE_BYTES) as usize)
    }
}

impl Link for Striped {
    fn attach(&self, registry: &Registry, token: Token) -> io::Result<()> {
        self.links.iter().try_for_each(|link| link.attach(registry, token))
    }

    fn send(&mut self, head: &[u8], body: &[u8], sleepy: bool) -> io::Result<usize> {
        let (link, room) = self.stripe(self.sent);
        let head = &head[..head.len().min(room)];
        let count = link.send(head, &body[..body.len().min(room - head.len())], sleepy)?;
        self.sent += count as u64;
        if count == 0 {
            // The peer may be waiting for an earlier stripe that another link still holds.
            self.poll(sleepy)?;
        }
        Ok(count)
    }

    fn receive(&mut self, head: &mut [u8], body: &mut [u8], sleepy: bool) -> io::Result<usize> {
        let (link, room) = self.stripe(self.received);
        let head_len = head.len().min(room);
        let body_len = body.len().min(room - head_len);
        let count = link.receive(&mut head[..head_len], &mut body[..body_len], sleepy)?;
        self.received += count as u64;
        Ok(count)
    }

    fn poll(&mut self, sleepy: bool) -> io::Result<usize> {
        let (turn, mut complete) = (STRIPE_BYTES * self.links.len() as u64, self.sent);
        for (link, start) in self.links.iter_mut().zip((0..).step_by(STRIPE_BYTES as usize)) {
            let incomplete = link.poll(sleepy)? as u64;
            if incomplete > 0 {
                let in_this_turn = (self.sent % turn).saturating_sub(start).min(STRIPE_BYTES);
                let own =
                    (self.sent / turn * STRIPE_BYTES + in_this_turn).saturating_sub(incomplete);
                complete = complete.min(own / STRIPE_BYTES * turn + start + own % STRIPE_BYTES);
            }
        }
        Ok((self.sent - complete) as usize)
    }

    fn woken(&mut self) {
        self.links.iter_mut().for_each(|link| link.woken());
    }

    fn is_in_flight(&self) -> bool {
        self.links.iter().any(|link| link.is_in_flight())
    }
}

#[cfg(test)]
mod tests {
    use super::super::late::Late;
    use super::super::loopback::Loopback;
    use super::*;

    #[test]
    fn only_a_long_link_of_a_small_job_gets_many_connections() {
        let cases = [(0, 2, 1), (7, 2, 1), (20, 2, 5), (300, 2, 16), (300, 64, 4), (300, 4096, 1)];
        for (millis, ranks, expected) in cases {
            assert_eq!(connections_for(Duration::from_millis(millis), ranks), expected);
        }
    }

    #[test]
    fn bytes_arrive_in_order_and_those_called_complete_need_no_further_call() {
        let mut random = fastrand::Rng::with_seed(5);
        let mut bytes = vec![0; 3 << 20];
        random.fill(&mut bytes);
        let late = |_| Box::new(Late::new(Box::<Loopback>::default())) as Box<dyn Link>;
        let mut link = join((0..3).map(late).collect());
        let (mut arrived, mut sent, mut received) = (vec![0; bytes.len()], 0, 0);
        while received < bytes.len() {
            let mut cut = |rest: usize| {
                let len = random.usize(1..200_000).min(rest);
                (len, random.usize(..=len.min(64)))
            };
            if let (len @ 1.., head) = cut(bytes.len() - sent) {
                let (head, body) = bytes[sent..sent + len].split_at(head);
                sent += link.send(head, body, false).unwrap();
            }
            let complete = sent - link.poll(false).unwrap();
            while received < complete {
                let (len, head) = cut(complete - received);
                let (head, body) = arrived[received..received + len].split_at_mut(head);
                let count = link.receive(head, body, false).unwrap();
                assert!(count > 0, "byte {received} was called complete");
                received += count;
            }
        }
        assert!(arrived == bytes);
    }
}
