//! What a contact point says.

use std::io;
use std::net::SocketAddr;

use rankwise_wire::{Encoder, Error, Fields};

use crate::rendezvous::MAX_RANKS;
use crate::text::shortened;

/// The most contact points that a [`Directory`] carries. Any one of them leads to the job.
pub const MAX_CONTACTS: usize = 32;
const TEXT_LIMIT: usize = 4 << 10;

/// How far a job has come.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Status {
    /// It has not formed, as far as the contact point knows.
    Unknown,
    /// It is running, or was when the contact point last heard of it.
    Running(Directory),
    /// Its program has come to its end.
    Finished,
}

/// Where the members of a running job are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Directory {
    /// A number that grows as the job advances, so that of two directories the later is known.
    pub progress: u64,
    /// Members' contact points, of which the first takes applications.
    pub contacts: Vec<SocketAddr>,
    /// Text that must be the same for a newcomer. It is cut to 4 KiB.
    pub settings: String,
}

/// A newcomer's place in a rendezvous with the members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Invitation {
    /// The rendezvous's random name.
    pub name: u64,
    /// The port of its store, at the address of the contact point that gave this.
    pub port: u16,
    /// The newcomer's rank.
    pub rank: usize,
    /// The number of members, who have the lowest ranks.
    pub members: usize,
    /// The number of members and newcomers.
    pub size: usize,
}

/// What [`ask`](super::ask) gives.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    /// The job's status.
    pub status: Status,
    /// Only for an applicant, and only once.
    pub invitation: Option<Invitation>,
}

impl Status {
    pub(crate) fn encode<'a>(&self, out: &'a mut Encoder) -> &'a mut Encoder {
        match self {
            Self::Unknown => out.value(0u8),
            Self::Finished => out.value(1u8),
            Self::Running(Directory { progress, contacts, settings }) => {
                let contacts = &contacts[..contacts.len().min(MAX_CONTACTS)];
                out.value(2u8).value(*progress).str(shortened(settings, TEXT_LIMIT));
                out.value(contacts.len() as u64);
                contacts.iter().fold(out, |out, contact| out.str(&contact.to_string()))
            }
        }
    }

    pub(crate) fn decode(fields: &mut Fields) -> Result<Self, Error> {
        Ok(match fields.value::<u8>()? {
            0 => Self::Unknown,
            1 => Self::Finished,
            _ => Self::Running(Directory {
                progress: fields.value()?,
                settings: fields.str(TEXT_LIMIT)?.to_owned(),
                contacts: (0..fields.count(MAX_CONTACTS)?)
                    .map(|_| Ok(fields.str(TEXT_LIMIT)?.parse().map_err(io::Error::other)?))
                    .collect::<Result<_, Error>>()?,
            }),
        })
    }
}

impl Answer {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = Encoder::new();
        self.status.encode(&mut out);
        if let Some(Invitation { name, port, rank, members, size }) = self.invitation {
            out.value(name).value(port).value([rank, members, size].map(|it| it as u64));
        }
        out.into_bytes()
    }

    pub(super) fn decode(bytes: &[u8]) -> io::Result<Self> {
        let read = |fields: &mut Fields| {
            let status = Status::decode(fields)?;
            let is_invited = !fields.rest().is_empty();
            let invitation = is_invited.then(|| {
                Ok::<_, Error>(Invitation {
                    name: fields.value()?,
                    port: fields.value()?,
                    rank: fields.count(MAX_RANKS)?,
                    members: fields.count(MAX_RANKS)?,
                    size: fields.count(MAX_RANKS)?,
                })
            });
            Ok::<_, Error>(Self { status, invitation: invitation.transpose()? })
        };
        read(&mut Fields::new(bytes)).map_err(io::Error::other)
    }
}
