//! The list of who waits in a store, by which ranks that will never be one job learn of each other.
//!
//! Anyone can write it, so it serves only to explain a wait.

use std::time::{Duration, SystemTime};

use rankwise_wire::{Encoder, Error, Fields};

use super::Claimant;
use crate::store::{Store, StoreError};
use crate::text::shortened;

const KEY: &str = "rankwise/visitors";
/// A longer list is begun anew.
const LIST_LIMIT: usize = 16 << 10;
const TEXT_LIMIT: usize = 512;
/// While any rank of a job waits, the job's entry is renewed at this age.
const RENEWAL: Duration = Duration::from_secs(5);

/// One of the ranks that share a job's name and a secret.
#[derive(Debug)]
pub(super) struct Waiter {
    /// The prefix of their keys.
    pub(super) space: String,
    pub(super) job: String,
    pub(super) who: Claimant,
}

impl Waiter {
    /// Enters this waiter in the list, and describes those of other jobs who are there.
    pub(super) fn sign(&self, store: &dyn Store) -> Result<Vec<String>, StoreError> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let list = store.get(KEY)?.unwrap_or_default();
        let mut fields = Fields::new(if list.len() > LIST_LIMIT { &[] } else { &list });
        let (mut is_listed, mut others) = (false, Vec::<Self>::new());
        while let Ok((waiter, time)) = Self::decode(&mut fields) {
            let age = Duration::from_secs(now.abs_diff(time));
            if waiter.space == self.space {
                is_listed |= age < RENEWAL;
            } else if age < 2 * RENEWAL && others.iter().all(|other| other.space != waiter.space) {
                others.push(waiter);
            }
        }
        match is_listed {
            true => {}
            false if list.len() > LIST_LIMIT => store.set(KEY, &self.encode(now))?,
            false => store.append(KEY, &self.encode(now))?,
        }
        Ok(others.iter().map(|other| self.difference(other)).collect())
    }

    fn difference(&self, other: &Self) -> String {
        let who = other.who.to_string();
        let who = who.escape_debug();
        let name = |job: &str| match job {
            "" => "a job with no name".to_owned(),
            _ => format!("the job {job:?}"),
        };
        if other.job == shortened(&self.job, TEXT_LIMIT) {
            format!("{who} came with a different token, or none")
        } else {
            format!("{who} came for {}, but this is {}", name(&other.job), name(&self.job))
        }
    }

    fn encode(&self, time: u64) -> Vec<u8> {
        let mut out = Encoder::new();
        out.value(time).str(&self.space).str(shortened(&self.job, TEXT_LIMIT));
        out.value(self.who.rank as u64).str(&self.who.host_name).value(self.who.pid);
        out.into_bytes()
    }

    fn decode(fields: &mut Fields) -> Result<(Self, u64), Error> {
        let text = |fields: &mut Fields| fields.str(TEXT_LIMIT).map(str::to_owned);
        let (time, space, job) = (fields.value()?, text(fields)?, text(fields)?);
        let rank = usize::try_from(fields.value::<u64>()?).unwrap_or(usize::MAX);
        let who = Claimant { rank, host_name: text(fields)?, pid: fields.value()? };
        Ok((Self { space, job, who }, time))
    }
}
