//! What a rank tells `rankwise run` beyond its exit status.
//!
//! A report is one datagram to a socket that a variable names, so it gets through any wrapper that
//! keeps the environment, and is with the launcher before the rank's exit is. Any user can find
//! the socket, so the variable also holds a secret, with which each datagram begins.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;
use std::{io, net};

use rankwise_wire::{Encoder, Error, Fields};

use crate::contact::Status;
use crate::text::shortened;

const VERSION: u32 = 1;
/// Longer texts and lists are cut, so that a report fits a datagram.
const TEXT_LIMIT: usize = 4 << 10;
const RANKS_LIMIT: usize = 4 << 10;
const DATAGRAM_LIMIT: usize = 64 << 10;
/// A launcher that is suspended holds up a rank no longer than this.
const PATIENCE: Duration = Duration::from_secs(2);

/// One piece of news. Ranks are numbered as the launcher numbers them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Report {
    /// A group of this rank has failed. That explains the rank's exit until it has recovered.
    Verdict {
        /// The ranks at fault, if they are known by the launcher's numbers.
        ranks: Vec<usize>,
        /// What happened.
        account: String,
    },
    /// The rank has got over every failure so far.
    Recovered {
        /// The ranks that it went on without.
        left_out: Vec<usize>,
    },
    /// Whether there is an error that the program has not been shown.
    Unseen {
        /// Who speaks, among the rank's processes and jobs. This replaces its last such report.
        source: u64,
        /// The oldest such error.
        error: Option<String>,
    },
    /// What a rank of an elastic job knows of it. The rank is a member while it says `Running`.
    Elastic(Status),
    /// A watch or a debugger has stopped an elastic job, whose ranks may have been renumbered.
    Stopped {
        /// Whether it was this rank's.
        is_origin: bool,
        /// Why.
        account: String,
    },
}

/// A rank's end of the channel.
#[derive(Debug)]
pub struct Reporter {
    address: SocketAddr,
    socket: UnixDatagram,
    secret: u128,
    place: (usize, usize),
    contact: Option<net::SocketAddr>,
}

impl Reporter {
    /// Takes the text that [`Inbox::invite`] gave.
    pub fn new(invitation: &str) -> io::Result<Self> {
        let parse = || {
            let mut parts = invitation.splitn(5, ':');
            let (name, secret) = (parts.next()?, u128::from_str_radix(parts.next()?, 16).ok()?);
            let place = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
            Some((name, secret, place, parts.next().map(str::parse).transpose().ok()?))
        };
        let (name, secret, place, contact) = parse().ok_or(io::ErrorKind::InvalidInput)?;
        let socket = UnixDatagram::unbound()?;
        socket.set_write_timeout(Some(PATIENCE))?;
        Ok(Self { address: address(name)?, socket, secret, place, contact })
    }

    /// The rank that the launcher started this process as, and the number of its ranks.
    pub fn place(&self) -> (usize, usize) {
        self.place
    }

    /// What the launcher's [contact point](crate::contact) is bound to, if it has one.
    pub fn contact(&self) -> Option<net::SocketAddr> {
        self.contact
    }

    /// Returns once the report is in the launcher's queue.
    pub fn send(&self, report: &Report) -> io::Result<()> {
        let mut out = Encoder::new();
        out.value(self.secret.to_le_bytes()).value(VERSION).value(self.place.0 as u64);
        match report {
            Report::Verdict { ranks, account } => {
                out.value(0u8).vec(&numbers(ranks)).str(shortened(account, TEXT_LIMIT))
            }
            Report::Recovered { left_out } => out.value(1u8).vec(&numbers(left_out)),
            Report::Unseen { source, error } => out
                .value(2u8)
                .value(*source)
                .str(error.as_deref().map_or("", |it| shortened(it, TEXT_LIMIT))),
            Report::Elastic(status) => status.encode(out.value(3u8)),
            Report::Stopped { is_origin, account } => {
                out.value(4u8).value(u8::from(*is_origin)).str(shortened(account, TEXT_LIMIT))
            }
        };
        loop {
            match self.socket.send_to_addr(out.as_bytes(), &self.address) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                sent => return sent.map(drop),
            }
        }
    }
}

/// The launcher's end of the channel, which is readable when a report may be waiting.
#[derive(Debug)]
pub struct Inbox {
    socket: UnixDatagram,
    name: String,
    secret: u128,
}

impl Inbox {
    /// `name` and `secret` must be random, and unrelated.
    pub fn bind(name: u128, secret: u128) -> io::Result<Self> {
        let name = format!("rankwise-run-{name:x}");
        let socket = UnixDatagram::bind_addr(&address(&name)?)?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket, name, secret })
    }

    /// The text from which `rank` of `size` makes its [`Reporter`].
    pub fn invite(&self, rank: usize, size: usize, contact: Option<net::SocketAddr>) -> String {
        let contact = contact.map_or(String::new(), |contact| format!(":{contact}"));
        format!("{}:{:x}:{rank}:{size}{contact}", self.name, self.secret)
    }

    /// The reports among the next `limit` datagrams, each with its rank. This does not wait.
    pub fn take(&self, limit: usize) -> Vec<(usize, Report)> {
        let mut buffer = vec![0; DATAGRAM_LIMIT];
        let decoded = (0..limit).map_while(|_| {
            let length = self.socket.recv(&mut buffer).ok()?;
            Some(self.decode(&mut Fields::new(&buffer[..length])).ok())
        });
        decoded.flatten().collect()
    }

    fn decode(&self, fields: &mut Fields) -> Result<(usize, Report), Error> {
        let refused = || Err(io::Error::from(io::ErrorKind::InvalidData).into());
        if u128::from_le_bytes(fields.value()?) != self.secret || fields.value::<u32>()? != VERSION
        {
            return refused();
        }
        let ranks = |fields: &mut Fields| {
            let ranks = fields.vec::<u64>(RANKS_LIMIT);
            ranks.map(|ranks| ranks.into_iter().map(|rank| rank as usize).collect())
        };
        let text = |fields: &mut Fields| fields.str(TEXT_LIMIT).map(str::to_owned);
        let rank = fields.value::<u64>()? as usize;
        let report = match fields.value::<u8>()? {
            0 => Report::Verdict { ranks: ranks(fields)?, account: text(fields)? },
            1 => Report::Recovered { left_out: ranks(fields)? },
            2 => Report::Unseen {
                source: fields.value()?,
                error: Some(text(fields)?).filter(|error| !error.is_empty()),
            },
            3 => Report::Elastic(Status::decode(fields)?),
            4 => Report::Stopped { is_origin: fields.value::<u8>()? != 0, account: text(fields)? },
            _ => return refused(),
        };
        Ok((rank, report))
    }
}

impl AsFd for Inbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn numbers(ranks: &[usize]) -> Vec<u64> {
    ranks.iter().take(RANKS_LIMIT).map(|&rank| rank as u64).collect()
}

/// An abstract name leaves nothing behind, however the launcher ends.
fn address(name: &str) -> io::Result<SocketAddr> {
    use std::os::linux::net::SocketAddrExt;
    SocketAddr::from_abstract_name(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reports_arrive_in_order_and_only_with_the_secret() {
        let inbox = Inbox::bind(fastrand::u128(..), 0xabc).unwrap();
        let invitation = inbox.invite(3, 4, "[::]:9".parse().ok());
        let stranger = Reporter::new(&invitation.replace(":abc:", ":abd:")).unwrap();
        stranger.send(&Report::Recovered { left_out: vec![9] }).unwrap();

        let rank = Reporter::new(&invitation).unwrap();
        assert_eq!(rank.contact(), "[::]:9".parse().ok());
        let verdict =
            |letters| Report::Verdict { ranks: vec![1, 2], account: "€".repeat(letters) };
        let unseen = Report::Unseen { source: 7, error: None };
        rank.send(&verdict(100_000)).and(rank.send(&unseen)).unwrap();
        assert_eq!(inbox.take(10), [(3, verdict(TEXT_LIMIT / 3)), (3, unseen)]);
    }
}
