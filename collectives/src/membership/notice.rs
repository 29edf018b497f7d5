//! What ranks tell each other about a group on the control channel. All ranks are world ranks.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::fields::{Reader, Writer};
use crate::site::{CallSite, MAX_STACK_BYTES, Site};
use crate::{Call, Cause};

pub(super) const MAX_ACCOUNT_BYTES: usize = 8 << 10;
pub(crate) const MAX_MEMO_WORDS: usize = 64 << 10;
pub(super) const MAX_CALL_SITES: usize = 16;
pub(super) const MAX_STACKS: usize = 4;
pub(super) const STATUS_CALLS: u64 = 8;

const CAUSES: [Cause; 10] = [
    Cause::Died,
    Cause::Left,
    Cause::Unresponsive,
    Cause::Late,
    Cause::Stalled,
    Cause::Mismatch,
    Cause::Aborted,
    Cause::NotFinite,
    Cause::Disconnected,
    Cause::Tampered,
];

/// Whose stack it is, and in the inquiry of which group it was asked for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct StackKey {
    pub(crate) rank: usize,
    pub(super) group: u64,
}

/// The part of a failure that is the same for every rank.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Fault {
    pub(crate) cause: Cause,
    /// Never empty.
    pub(crate) ranks: Vec<usize>,
    pub(crate) account: String,
    pub(crate) calls: Vec<CallSite>,
    pub(crate) stacks: Vec<StackKey>,
}

impl Fault {
    pub(crate) fn new(cause: Cause, ranks: Vec<usize>, account: String) -> Self {
        let (calls, stacks) = Default::default();
        Self { cause, ranks, account: String::new(), calls, stacks }.retold(account)
    }

    pub(super) fn retold(self, mut account: String) -> Self {
        if account.len() > MAX_ACCOUNT_BYTES {
            let end = (0..=MAX_ACCOUNT_BYTES - 3).rfind(|&end| account.is_char_boundary(end));
            account.replace_range(end.unwrap_or(0).., "...");
        }
        Self { account, ..self }
    }
}

/// One rank's reason to [stop](crate::Brake::stop) the job.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Claim {
    /// The lowest wins, and in a tie the lowest rank's. A step and a place in it, say.
    pub precedence: [u64; 2],
    /// What the group's error says. It is cut to 8 KiB.
    pub account: String,
    /// For the other ranks' programs to read. It is dropped if it is over 8 KiB.
    pub details: String,
}

impl Claim {
    /// A claim with these fields.
    pub fn new(precedence: [u64; 2], account: String, details: String) -> Self {
        Self { precedence, account, details }
    }
}

/// Where a rank is.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Status {
    /// How many collectives it has begun and ended on the group, the set-up included.
    pub(super) begun: u64,
    pub(super) ended: u64,
    /// Its calls around the one in question.
    pub(super) calls: Vec<Call>,
    /// Where it made them, by their numbers. A report has none.
    pub(super) sites: BTreeMap<u64, Site>,
    /// Whom it has been waiting for, in any group.
    pub(super) awaits: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Notice {
    /// Asks one rank for a report around the collective `focus`.
    Probe {
        focus: u64,
    },
    Report(Arc<Status>),
    /// The group is failing. Each rank of the job answers its first with one of its own.
    Census {
        focus: u64,
        status: Arc<Status>,
    },
    Failed(Fault),
    /// The rank has got the group's error, or with `None` has since called a group that works.
    Halt(Option<Fault>),
    /// The rank takes no more messages and makes no more calls. Unless `done`, it still delivers.
    Leaving {
        status: Arc<Status>,
        done: bool,
    },
    Vote(Vote),
    /// The rank is paused for this long, whatever the group.
    Pause {
        millis: u64,
    },
    Claim(Claim),
    /// For a tool that watches the receiver's program.
    Memo(Vec<u64>),
    /// These ranks are at fault, and are each to broadcast their stack, once.
    StacksWanted(Vec<usize>),
    Stack(Arc<str>),
}

/// Who goes on from a group.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Decision {
    /// In the group's order.
    pub(crate) survivors: Arc<[usize]>,
    /// They are all of its members, and go on in the larger group that each has brought.
    pub(crate) grows: bool,
}

/// The steps by which members agree on who goes on.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Vote {
    Volunteer {
        brings_larger: bool,
    },
    Prepare {
        ballot: u64,
    },
    /// With the latest proposal that the rank has heard. `proposed` is its ballot, or 0 if there is none.
    Promise {
        ballot: u64,
        proposed: u64,
        decision: Decision,
    },
    Propose {
        ballot: u64,
        decision: Decision,
    },
    Accept {
        ballot: u64,
    },
    Decided {
        decision: Decision,
    },
}

impl Writer {
    fn decision(&mut self, decision: &Decision) -> &mut Self {
        self.words([u64::from(decision.grows)]).ranks(&decision.survivors)
    }

    fn fault(&mut self, fault: &Fault) -> &mut Self {
        self.words([fault.cause as u64]).ranks(&fault.ranks).text(&fault.account);
        self.words([fault.calls.len() as u64]);
        let mut last = None;
        for CallSite { ranks, call, site } in &fault.calls {
            self.ranks(ranks).call(*call).site(site, last.replace(site));
        }
        self.words([fault.stacks.len() as u64]);
        for key in &fault.stacks {
            self.words([key.rank as u64, key.group]);
        }
        self
    }

    fn status(&mut self, status: &Status) -> &mut Self {
        self.vec(&status.calls.iter().flat_map(|call| call.0).collect::<Vec<_>>());
        self.words([status.sites.len() as u64]);
        let mut last = None;
        for (sequence, site) in &status.sites {
            self.words([*sequence]).site(site, last.replace(site));
        }
        self.words([status.begun, status.ended]).ranks(&status.awaits)
    }
}

impl Reader<'_> {
    fn status(&mut self) -> Option<Arc<Status>> {
        let words = self.vec(4 * STATUS_CALLS as usize)?;
        let calls = words.as_chunks().0.iter().copied().map(Call).collect();
        let sites = self.list(STATUS_CALLS as usize, |from, last: Option<&(u64, Site)>| {
            Some((from.word()?, from.site(last.map(|(_, site)| site))?))
        })?;
        let (sites, begun, ended) = (BTreeMap::from_iter(sites), self.word()?, self.word()?);
        Some(Arc::new(Status { calls, sites, begun, ended, awaits: self.ranks()? }))
    }

    fn decision(&mut self) -> Option<Decision> {
        Some(Decision { grows: self.word()? != 0, survivors: self.ranks()?.into() })
    }

    fn fault(&mut self) -> Option<Fault> {
        let cause = *CAUSES.get(self.number::<usize>()?)?;
        let ranks = self.ranks().filter(|ranks| !ranks.is_empty())?;
        let account = self.account()?;
        let calls = self.list(MAX_CALL_SITES, |from, last: Option<&CallSite>| {
            let ranks = from.ranks()?;
            let call = from.call()?;
            Some(CallSite { ranks, call, site: from.site(last.map(|it| &it.site))? })
        })?;
        let stacks = self.list(MAX_STACKS, |from, _| {
            let rank = from.number().filter(|&rank| rank < from.world_size)?;
            Some(StackKey { rank, group: from.word()? })
        })?;
        Some(Fault { cause, ranks, account, calls, stacks })
    }

    fn account(&mut self) -> Option<String> {
        self.text(MAX_ACCOUNT_BYTES)
    }
}

impl Notice {
    pub(crate) fn encode(&self, group: u64) -> Vec<u8> {
        let mut writer = Writer::new();
        let to = writer.words([group]);
        match self {
            Self::Probe { focus } => to.words([0, *focus]),
            Self::Report(status) => to.words([1]).status(status),
            Self::Census { focus, status } => to.words([2, *focus]).status(status),
            Self::Failed(fault) => to.words([3]).fault(fault),
            Self::Halt(Some(fault)) => to.words([13]).fault(fault),
            Self::Halt(None) => to.words([14]),
            Self::Leaving { status, done } => to.words([4, u64::from(*done)]).status(status),
            Self::Vote(Vote::Volunteer { brings_larger }) => {
                to.words([5, u64::from(*brings_larger)])
            }
            Self::Vote(Vote::Prepare { ballot }) => to.words([6, *ballot]),
            Self::Vote(Vote::Promise { ballot, proposed, decision }) => {
                to.words([7, *ballot, *proposed]).decision(decision)
            }
            Self::Vote(Vote::Propose { ballot, decision }) => {
                to.words([8, *ballot]).decision(decision)
            }
            Self::Vote(Vote::Accept { ballot }) => to.words([9, *ballot]),
            Self::Vote(Vote::Decided { decision }) => to.words([10]).decision(decision),
            Self::Memo(words) => to.words([32]).vec(words),
            Self::Pause { millis } => to.words([11, *millis]),
            Self::StacksWanted(ranks) => to.words([20]).ranks(ranks),
            Self::Stack(text) => to.words([21]).text(text),
            Self::Claim(Claim { precedence, account, details }) => {
                to.words([12]).words(*precedence).text(account).text(details)
            }
        };
        writer.into_bytes()
    }

    /// The group and the notice, unless the bytes are malformed.
    pub(crate) fn decode(bytes: &[u8], world_size: usize) -> Option<(u64, Self)> {
        let mut from = Reader::new(bytes, world_size);
        let group = from.word()?;
        let notice = match from.word()? {
            0 => Self::Probe { focus: from.word()? },
            1 => Self::Report(from.status()?),
            2 => Self::Census { focus: from.word()?, status: from.status()? },
            3 => Self::Failed(from.fault()?),
            4 => Self::Leaving { done: from.word()? != 0, status: from.status()? },
            5 => Self::Vote(Vote::Volunteer { brings_larger: from.word()? != 0 }),
            6 => Self::Vote(Vote::Prepare { ballot: from.word()? }),
            7 => Self::Vote(Vote::Promise {
                ballot: from.word()?,
                proposed: from.word()?,
                decision: from.decision()?,
            }),
            8 => Self::Vote(Vote::Propose { ballot: from.word()?, decision: from.decision()? }),
            9 => Self::Vote(Vote::Accept { ballot: from.word()? }),
            10 => Self::Vote(Vote::Decided { decision: from.decision()? }),
            11 => Self::Pause { millis: from.word()? },
            12 => Self::Claim(Claim::new(
                [from.word()?, from.word()?],
                from.account()?,
                from.account()?,
            )),
            13 => Self::Halt(Some(from.fault()?)),
            14 => Self::Halt(None),
            32 => Self::Memo(from.vec(MAX_MEMO_WORDS)?),
            20 => Self::StacksWanted(from.ranks()?),
            21 => Self::Stack(from.printable(MAX_STACK_BYTES)?.into()),
            _ => return None,
        };
        Some((group, notice))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples() -> Vec<Notice> {
        let status = Arc::new(Status {
            begun: 3,
            ended: 2,
            calls: vec![Call([1, 11, 3, 4])],
            sites: [(0, "a.py"), (1, "a.py"), (2, "b.py")]
                .map(|(n, it)| (n, Site::new(it, 7)))
                .into(),
            awaits: vec![1],
        });
        let fault = |cause| Fault {
            calls: vec![
                CallSite {
                    ranks: vec![0, 1],
                    call: status.calls[0],
                    site: Site::new("a.py", 7).with_through("b/c.py:1")
                };
                2
            ],
            stacks: vec![StackKey { rank: 2, group: 7 }],
            ..Fault::new(cause, vec![2], "é".repeat(9))
        };
        let failed = |cause| Notice::Failed(fault(cause));
        let decision = |grows| Decision { survivors: [0, 3].into(), grows };
        let votes = [
            Vote::Volunteer { brings_larger: true },
            Vote::Prepare { ballot: 1 },
            Vote::Promise { ballot: 2, proposed: 1, decision: decision(false) },
            Vote::Propose { ballot: 2, decision: decision(true) },
            Vote::Accept { ballot: 2 },
            Vote::Decided { decision: decision(true) },
        ];
        let others = [
            Notice::Probe { focus: 9 },
            Notice::Report(status.clone()),
            Notice::Census { focus: 2, status: status.clone() },
            Notice::Leaving { status: status.clone(), done: true },
            Notice::Pause { millis: 3000 },
            Notice::Halt(Some(fault(Cause::Died))),
            Notice::Halt(None),
            Notice::Memo(vec![1, u64::MAX]),
            Notice::StacksWanted(vec![1, 3]),
            Notice::Stack("one\ntwo".into()),
            Notice::Claim(Claim::new([7, 2], "why".into(), "{}".into())),
        ];
        others.into_iter().chain(CAUSES.map(failed)).chain(votes.map(Notice::Vote)).collect()
    }

    #[test]
    fn notices_round_trip() {
        for notice in samples() {
            assert_eq!(Notice::decode(&notice.encode(7), 4), Some((7, notice)));
        }
    }

    #[test]
    fn a_long_account_is_cut_to_what_a_notice_carries() {
        let fault = Fault::new(Cause::Aborted, vec![0], "é".repeat(MAX_ACCOUNT_BYTES));
        assert!(fault.account.ends_with("é..."));
        assert!(Notice::decode(&Notice::Failed(fault).encode(0), 1).is_some());
    }

    #[test]
    fn a_peers_stack_is_bounded_and_cannot_drive_a_terminal() {
        let through = |text: &str| Notice::decode(&Notice::Stack(text.into()).encode(0), 1);
        assert_eq!(
            through("a\n\x1b[2J\r"),
            Some((0, Notice::Stack("a\n\u{fffd}[2J\u{fffd}".into())))
        );
        assert_eq!(through(&"a".repeat(MAX_STACK_BYTES + 1)), None);
    }

    #[test]
    fn damaged_notices_never_name_an_unknown_rank_or_fail_to_print() {
        let (samples, mut random) = (samples(), fastrand::Rng::with_seed(4));
        for _ in 0..50_000 {
            let mut bytes = samples[random.usize(..samples.len())].encode(7);
            let index = random.usize(..bytes.len());
            bytes[index] = random.u8(..);
            bytes.truncate(random.usize(..4 * bytes.len()));
            match Notice::decode(&bytes, 4) {
                Some((_, Notice::Failed(fault) | Notice::Halt(Some(fault)))) => {
                    assert!(fault.ranks[0] < 4 && fault.stacks.iter().all(|key| key.rank < 4));
                    assert!(
                        fault.calls.iter().all(|it| !it.to_string().contains(char::is_control))
                    );
                }
                Some((_, Notice::Report(status))) => {
                    assert!(status.awaits.iter().all(|&rank| rank < 4));
                    assert!(status.calls.iter().all(|call| !call.to_string().is_empty()));
                }
                _ => {}
            }
        }
    }
}
