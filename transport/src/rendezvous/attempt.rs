//! One attempt's keys in the store, and the sealed envelopes that are kept under them.
//!
//! `NAME` is the attempt's 16 random bytes in hexadecimal. If the job has a name or a secret, the
//! keys lie below a prefix that is derived from both.
//!
//! | Key | Written by | Holds |
//! |---|---|---|
//! | `rankwise/attempt` | Rank 0 | The latest attempt's name |
//! | `rankwise/NAME/log` | The others, by appending | Their entries |
//! | `rankwise/NAME/bell` | The others | Nothing of meaning. It wakes rank 0, which deletes it |
//! | `rankwise/NAME/verdict1` | Rank 0 | Every rank's host and process, or the error |
//! | `rankwise/NAME/verdict2` | Rank 0 | Every rank's addresses, or the error |
//! | `rankwise/NAME/outlook` | Rank 0 | The error that a timeout would give, for those whom it has turned away |
//! | `rankwise/NAME/replaced` | The next attempt's rank 0 | Nothing of meaning. It wakes ranks that found this attempt over |
//!
//! An envelope is the same in every version, so that ranks of different releases can tell each
//! other so. Below, `bytes` is a little-endian `u64` length and then that many bytes.
//! [`record`](super::record) defines the bodies.
//!
//! | Field | Contents |
//! |---|---|
//! | 4 bytes | `RKWZ` |
//! | `bytes` | The payload: `u32` version, `u64` sender's rank, `u64` count of 16-byte ids, the ids, the body |
//! | 32 bytes | HMAC-SHA256, keyed by the secret, of `bytes` purpose (`entry`, `verdict` or `outlook`), the attempt's name and the payload |

use std::time::Duration;

use hmac_sha256::HMAC;
use rankwise_wire::{Encoder, Fields};

use super::MAX_RANKS;
use super::record::{Entry, Id, Round, VERSION, Verdict};
use crate::store::{MAX_VALUE_BYTES, Store, StoreError};

/// Holds the name of the latest attempt.
const LATEST: &str = "rankwise/attempt";
const MAGIC: [u8; 4] = *b"RKWZ";
/// Takes the place of a verdict that will never come. No envelope is this short.
const ABANDONED: &[u8] = b"abandoned";

/// A message whose seal was right. Its layout is the same in every version of the protocol.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Envelope {
    pub(super) version: u32,
    /// The sender's rank.
    pub(super) rank: usize,
    /// For an entry, its sender. For a verdict, those whom it is for.
    pub(super) ids: Vec<Id>,
    pub(super) body: Vec<u8>,
}

/// What the store holds for one round.
#[derive(Debug)]
pub(super) enum Published {
    Nothing,
    Abandoned,
    /// Something without the right seal.
    Foreign,
    Sealed(Envelope),
}

#[derive(Clone, Copy)]
pub(super) struct Attempt<'a> {
    store: &'a dyn Store,
    token: &'a [u8],
    pub(super) name: [u8; 16],
}

impl<'a> Attempt<'a> {
    /// Makes `name` the latest attempt, and wakes whoever waits in the one before.
    pub(super) fn begin(
        store: &'a dyn Store,
        token: &'a [u8],
        name: [u8; 16],
    ) -> Result<Self, StoreError> {
        // A swap, so that of two leaders exactly one replaces the other. Losing every try takes a
        // crowd of leaders, and this one then finds itself replaced.
        let mut old = Vec::new();
        for _ in 0..64 {
            let found = store.compare_set(LATEST, &old, &name)?;
            if found == name {
                break;
            }
            old = if found == old { Vec::new() } else { found };
        }
        if let Ok(name) = old.try_into() {
            let old = Self { store, token, name };
            for round in [Round::Claims, Round::Offers] {
                if !store.check(&[&old.verdict_key(round)])? {
                    store.compare_set(&old.verdict_key(round), b"", ABANDONED)?;
                }
            }
            store.set(&old.key("replaced"), b"1")?;
            store.set(&old.key("bell"), b"1")?;
        }
        Ok(Self { store, token, name })
    }

    pub(super) fn latest(
        store: &'a dyn Store,
        token: &'a [u8],
    ) -> Result<Option<Self>, StoreError> {
        let name = store.get(LATEST)?.and_then(|name| name.try_into().ok());
        Ok(name.map(|name| Self { store, token, name }))
    }

    pub(super) fn wait_for_any(store: &dyn Store, timeout: Duration) -> Result<(), StoreError> {
        // Junk under the key ends every wait at once, which must not make the caller spin.
        if store.wait(&[LATEST], timeout)? && Attempt::latest(store, b"")?.is_none() {
            std::thread::sleep(timeout);
        }
        Ok(())
    }

    pub(super) fn is_latest(&self) -> Result<bool, StoreError> {
        Ok(self.store.get(LATEST)?.is_some_and(|name| name == self.name))
    }

    pub(super) fn wait_until_replaced(&self, timeout: Duration) -> Result<bool, StoreError> {
        self.store.wait(&[&self.key("replaced")], timeout)
    }

    /// The key with which members prove themselves after the rendezvous.
    pub(super) fn member_key(&self) -> [u8; 32] {
        self.mac(b"member", &[]).finalize()
    }

    /// Appends to the log, and rings the bell that wakes the leader.
    pub(super) fn post(&self, rank: usize, id: Id, entry: &Entry) -> Result<(), StoreError> {
        let envelope = Envelope { version: VERSION, rank, ids: vec![id], body: entry.encode() };
        self.post_envelope(&envelope)
    }

    pub(super) fn post_envelope(&self, envelope: &Envelope) -> Result<(), StoreError> {
        self.store.append(&self.key("log"), &self.seal(b"entry", envelope))?;
        self.store.set(&self.key("bell"), b"1")
    }

    /// Silences the bell, and returns the log's entries from `offset` on, which it advances.
    /// `None` stands for a stretch of bytes without the right seal.
    pub(super) fn read_log(&self, offset: &mut usize) -> Result<Vec<Option<Envelope>>, StoreError> {
        self.store.delete(&self.key("bell"))?;
        let log = self.store.get(&self.key("log"))?.unwrap_or_default();
        let mut rest = log.get(*offset..).unwrap_or(&log);
        *offset = log.len();
        let mut entries = Vec::new();
        while !rest.is_empty() {
            let mut fields = Fields::new(rest);
            let entry = self.unseal(b"entry", &mut fields);
            rest = match entry {
                Some(_) => fields.rest(),
                // Its length cannot be trusted, so look for the start of the next.
                None => {
                    let next = (1..rest.len()).find(|&at| rest[at..].starts_with(&MAGIC));
                    &rest[next.unwrap_or(rest.len())..]
                }
            };
            entries.push(entry);
        }
        Ok(entries)
    }

    pub(super) fn wait_for_bell(&self, timeout: Duration) -> Result<bool, StoreError> {
        self.store.wait(&[&self.key("bell")], timeout)
    }

    pub(super) fn delete_log(&self) -> Result<bool, StoreError> {
        self.store.delete(&self.key("log"))
    }

    /// Publishes a round's verdict, and returns false if a later leader got there first.
    pub(super) fn publish(
        &self,
        round: Round,
        ids: Vec<Id>,
        verdict: &Verdict,
    ) -> Result<bool, StoreError> {
        let sealed = self.seal_verdict(b"verdict", ids, verdict);
        Ok(self.store.compare_set(&self.verdict_key(round), b"", &sealed)? == sealed)
    }

    /// Publishes a failure, in place of whatever either round had.
    pub(super) fn overrule(&self, ids: Vec<Id>, verdict: &Verdict) -> Result<(), StoreError> {
        let sealed = self.seal_verdict(b"verdict", ids, verdict);
        self.store.set(&self.verdict_key(Round::Offers), &sealed)?;
        self.store.set(&self.verdict_key(Round::Claims), &sealed)
    }

    /// Publishes the error that a timeout would give now. `refused` are those turned away.
    pub(super) fn post_outlook(&self, refused: Vec<Id>, error: &Verdict) -> Result<(), StoreError> {
        self.store.set(&self.key("outlook"), &self.seal_verdict(b"outlook", refused, error))
    }

    pub(super) fn outlook(&self) -> Result<Published, StoreError> {
        self.read(b"outlook", &self.key("outlook"))
    }

    pub(super) fn verdict(&self, round: Round) -> Result<Published, StoreError> {
        self.read(b"verdict", &self.verdict_key(round))
    }

    fn read(&self, purpose: &[u8], key: &str) -> Result<Published, StoreError> {
        Ok(match self.store.get(key)? {
            None => Published::Nothing,
            Some(bytes) if bytes == ABANDONED => Published::Abandoned,
            Some(bytes) => (self.unseal(purpose, &mut Fields::new(&bytes)))
                .map_or(Published::Foreign, Published::Sealed),
        })
    }

    pub(super) fn wait_for_verdict(
        &self,
        round: Round,
        timeout: Duration,
    ) -> Result<bool, StoreError> {
        self.store.wait(&[&self.verdict_key(round)], timeout)
    }

    fn key(&self, part: &str) -> String {
        format!("rankwise/{:032x}/{part}", u128::from_be_bytes(self.name))
    }

    fn verdict_key(&self, round: Round) -> String {
        self.key(&format!("verdict{}", round as u8))
    }

    /// Covers the purpose and the attempt, so that nothing sealed is of use elsewhere.
    fn mac(&self, purpose: &[u8], payload: &[u8]) -> HMAC {
        let mut mac = HMAC::new(self.token);
        mac.update(Encoder::new().vec(purpose).value(self.name).as_bytes());
        mac.update(payload);
        mac
    }

    fn seal_verdict(&self, purpose: &[u8], ids: Vec<Id>, verdict: &Verdict) -> Vec<u8> {
        self.seal(purpose, &Envelope { version: VERSION, rank: 0, ids, body: verdict.encode() })
    }

    fn seal(&self, purpose: &[u8], envelope: &Envelope) -> Vec<u8> {
        let Envelope { version, rank, ids, body } = envelope;
        let payload =
            Encoder::new().value(*version).value(*rank as u64).vec(ids).bytes(body).into_bytes();
        let seal = self.mac(purpose, &payload).finalize();
        Encoder::new().value(MAGIC).vec(&payload).value(seal).into_bytes()
    }

    fn unseal(&self, purpose: &[u8], fields: &mut Fields) -> Option<Envelope> {
        fields.value::<[u8; 4]>().ok().filter(|&magic| magic == MAGIC)?;
        let payload = fields.byte_vec(MAX_VALUE_BYTES).ok()?;
        let seal = fields.value::<[u8; 32]>().ok()?;
        let expected = self.mac(purpose, payload).finalize();
        // No early exit, so the time taken says nothing about the expected seal.
        if seal.iter().zip(expected).fold(0, |differences, (a, b)| differences | (a ^ b)) != 0 {
            return None;
        }
        let mut payload = Fields::new(payload);
        Some(Envelope {
            version: payload.value().ok()?,
            rank: usize::try_from(payload.value::<u64>().ok()?).ok()?,
            ids: payload.vec(2 * MAX_RANKS).ok()?,
            body: payload.rest().to_vec(),
        })
    }
}
