//! The entries and verdicts of a rendezvous, and their bytes.

use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use rankwise_wire::{Encoder, Error, Fields};

use super::{Claimant, MAX_FIELD_BYTES, MAX_RANKS, Member, RendezvousError};

/// The version of everything that ranks say to each other, here and after the rendezvous.
pub(super) const VERSION: u32 = 3;
/// The most addresses that one rank offers.
pub(super) const ADDRESS_LIMIT: usize = 16;
const MARK_LIMIT: usize = 16;
/// A reason may quote two ranks' settings.
const REASON_LIMIT: usize = 4 * MAX_FIELD_BYTES;

/// A random name for one call of one rank.
pub(super) type Id = [u8; 16];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Round {
    Claims = 1,
    Offers = 2,
}

/// Who a rank says it is.
#[derive(Clone, Debug)]
pub(super) struct Claim {
    pub(super) who: Box<Claimant>,
    pub(super) size: usize,
    pub(super) host_identity: String,
    pub(super) beacon: u64,
    pub(super) user: u32,
    /// The ids that its scheduler and launcher give its job, each with its variable.
    pub(super) marks: Vec<(String, String)>,
    /// A digest of its command line.
    pub(super) command: u64,
    /// Equal in the claims of one thread, so that a retry is not taken for a latecomer.
    pub(super) caller: u64,
    pub(super) settings: String,
    pub(super) attachment: Vec<u8>,
}

/// Where a rank listens.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Offer {
    pub(super) port: u16,
    pub(super) ips: Vec<IpAddr>,
    /// It listens on all interfaces, and `ips` are guesses.
    pub(super) everywhere: bool,
    /// It is on the store's host, so what reaches the store reaches it.
    pub(super) beside_store: bool,
    /// The first rank whose beacon it sees, which may be itself.
    pub(super) first_on_host: usize,
}

/// What a follower tells the leader.
#[derive(Clone, Debug)]
pub(super) enum Entry {
    Claim(Claim),
    Offer(Offer),
    /// The follower's time ran out in this round.
    OutOfTime(Round, Duration),
    Failed(String),
}

/// What the leader tells the followers.
#[derive(Clone, Debug)]
pub(super) enum Verdict {
    /// The ranks, without their addresses.
    Members(Vec<Member>),
    Offers(Vec<Offer>),
    Failed(RendezvousError),
}

impl Entry {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = Encoder::new();
        match self {
            Self::Claim(claim) => {
                put_claimant(out.value(0u8), &claim.who).value(claim.size as u64);
                out.str(&claim.host_identity).value(claim.beacon);
                out.value(claim.user).value(claim.marks.len() as u64);
                claim.marks.iter().for_each(|(name, value)| _ = out.str(name).str(value));
                out.value(claim.command).value(claim.caller);
                out.str(&claim.settings).vec(&claim.attachment)
            }
            Self::Offer(offer) => put_offer(out.value(1u8), offer),
            Self::OutOfTime(round, timeout) => put_duration(out.value([2, *round as u8]), *timeout),
            Self::Failed(reason) => out.value(3u8).str(reason),
        }
        .into_bytes()
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self, Error> {
        let fields = &mut Fields::new(bytes);
        Ok(match fields.value::<u8>()? {
            0 => Self::Claim(Claim {
                who: claimant(fields)?,
                size: fields.count(MAX_RANKS)?,
                host_identity: text(fields)?,
                beacon: fields.value()?,
                user: fields.value()?,
                marks: list(fields, MARK_LIMIT, |fields| Ok((text(fields)?, text(fields)?)))?,
                command: fields.value()?,
                caller: fields.value()?,
                settings: text(fields)?,
                attachment: fields.vec(MAX_FIELD_BYTES)?,
            }),
            1 => Self::Offer(offer(fields)?),
            2 => {
                let first = fields.value::<u8>()? == Round::Claims as u8;
                Self::OutOfTime(
                    if first { Round::Claims } else { Round::Offers },
                    duration(fields)?,
                )
            }
            3 => Self::Failed(text(fields)?),
            other => return Err(unknown(other)),
        })
    }
}

impl Verdict {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = Encoder::new();
        match self {
            Self::Members(members) => {
                out.value(0u8).value(members.len() as u64);
                for member in members {
                    out.str(&member.host_name).value(member.host as u64).value(member.pid);
                    out.value(member.user).vec(&member.attachment).value(member.beacon);
                }
            }
            Self::Offers(offers) => {
                out.value(1u8).value(offers.len() as u64);
                offers.iter().for_each(|offer| _ = put_offer(&mut out, offer));
            }
            Self::Failed(error) => put_error(out.value(2u8), error),
        }
        out.into_bytes()
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self, Error> {
        let fields = &mut Fields::new(bytes);
        Ok(match fields.value::<u8>()? {
            0 => Self::Members(list(fields, MAX_RANKS, member)?),
            1 => Self::Offers(list(fields, MAX_RANKS, offer)?),
            2 => Self::Failed(error(fields)?),
            other => return Err(unknown(other)),
        })
    }
}

fn put_error(out: &mut Encoder, error: &RendezvousError) {
    use RendezvousError::*;
    match error {
        Missing { ranks, size, timeout, hint } => {
            let ranks: Vec<u64> = ranks.iter().map(|&rank| rank as u64).collect();
            put_duration(out.value(0u8).vec(&ranks).value(*size as u64), *timeout).str(hint)
        }
        DuplicateRank { first, second } => {
            put_claimant(put_claimant(out.value(1u8), first), second)
        }
        SizeMismatch { first, first_size, second, second_size } => {
            put_claimant(out.value(2u8), first).value(*first_size as u64);
            put_claimant(out, second).value(*second_size as u64)
        }
        SettingsMismatch { first, first_settings, second, second_settings } => {
            put_claimant(out.value(3u8), first).str(first_settings);
            put_claimant(out, second).str(second_settings)
        }
        VersionMismatch { leader_version, rank, version } => {
            out.value(4u8).value(*leader_version).value(*rank as u64).value(*version)
        }
        BadRank { rank, size } => out.value(5u8).value(*rank as u64).value(*size as u64),
        RankFailed { who, reason } => put_claimant(out.value(6u8), who).str(reason),
        BadConfig(_) | System(_) | Launch(_) | Store(_) | Net(_) => {
            out.value(7u8).str(&error.to_string())
        }
    };
}

fn error(fields: &mut Fields) -> Result<RendezvousError, Error> {
    use RendezvousError::*;
    Ok(match fields.value::<u8>()? {
        0 => Missing {
            ranks: list(fields, MAX_RANKS, number)?,
            size: number(fields)?,
            timeout: duration(fields)?,
            hint: text(fields)?,
        },
        1 => DuplicateRank { first: claimant(fields)?, second: claimant(fields)? },
        2 => SizeMismatch {
            first: claimant(fields)?,
            first_size: number(fields)?,
            second: claimant(fields)?,
            second_size: number(fields)?,
        },
        3 => SettingsMismatch {
            first: claimant(fields)?,
            first_settings: text(fields)?,
            second: claimant(fields)?,
            second_settings: text(fields)?,
        },
        4 => VersionMismatch {
            leader_version: fields.value()?,
            rank: number(fields)?,
            version: fields.value()?,
        },
        5 => BadRank { rank: number(fields)?, size: number(fields)? },
        6 => RankFailed { who: claimant(fields)?, reason: text(fields)? },
        7 => System(text(fields)?),
        other => return Err(unknown(other)),
    })
}

fn member(fields: &mut Fields) -> Result<Member, Error> {
    Ok(Member {
        host_name: text(fields)?,
        host: fields.count(MAX_RANKS)?,
        pid: fields.value()?,
        user: fields.value()?,
        addresses: Vec::new(),
        attachment: fields.vec(MAX_FIELD_BYTES)?,
        beacon: fields.value()?,
    })
}

fn put_claimant<'a>(out: &'a mut Encoder, who: &Claimant) -> &'a mut Encoder {
    out.value(who.rank as u64).str(&who.host_name).value(who.pid)
}

fn claimant(fields: &mut Fields) -> Result<Box<Claimant>, Error> {
    Ok(Box::new(Claimant { rank: number(fields)?, host_name: text(fields)?, pid: fields.value()? }))
}

fn put_offer<'a>(out: &'a mut Encoder, offer: &Offer) -> &'a mut Encoder {
    let octets = |ip: &IpAddr| match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    };
    out.value(offer.port).vec(&offer.ips.iter().map(octets).collect::<Vec<_>>());
    out.value([u8::from(offer.everywhere), u8::from(offer.beside_store)])
        .value(offer.first_on_host as u64)
}

fn offer(fields: &mut Fields) -> Result<Offer, Error> {
    let ip = |fields: &mut Fields| Ok(Ipv6Addr::from(fields.value::<[u8; 16]>()?).to_canonical());
    Ok(Offer {
        port: fields.value()?,
        ips: list(fields, ADDRESS_LIMIT, ip)?,
        everywhere: fields.value::<u8>()? != 0,
        beside_store: fields.value::<u8>()? != 0,
        first_on_host: fields.count(MAX_RANKS)?,
    })
}

fn put_duration(out: &mut Encoder, duration: Duration) -> &mut Encoder {
    out.value(u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX))
}

fn duration(fields: &mut Fields) -> Result<Duration, Error> {
    fields.value().map(Duration::from_nanos)
}

fn number(fields: &mut Fields) -> Result<usize, Error> {
    Ok(usize::try_from(fields.value::<u64>()?).unwrap_or(usize::MAX))
}

fn text(fields: &mut Fields) -> Result<String, Error> {
    fields.str(REASON_LIMIT).map(str::to_owned)
}

fn list<T>(
    fields: &mut Fields,
    limit: usize,
    item: impl Fn(&mut Fields) -> Result<T, Error>,
) -> Result<Vec<T>, Error> {
    (0..fields.count(limit)?).map(|_| item(fields)).collect()
}

fn unknown(tag: u8) -> Error {
    io::Error::other(format!("the tag {tag} is unknown")).into()
}
