//! Reading the environment, with a warning for variables that are set but are not in the table.

use std::env;
use std::io::Write;
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Value, Variable, names};

const PREFIX: &str = "RANKWISE_";

/// A bit for each variable that this process has read. A lock could be held in a forked child.
static READ: AtomicU64 = AtomicU64::new(0);

impl Variable {
    /// What the environment holds. A process's first call warns of misspelt variables.
    pub fn read(self) -> Value {
        warn_once();
        self.note_read();
        self.peek()
    }

    pub(crate) fn peek(self) -> Value {
        self.holding(env::var_os(self.0).unwrap_or_default())
    }

    pub(crate) fn is_read(self) -> bool {
        READ.load(Ordering::Relaxed) & self.bit() != 0
    }

    /// Returns whether it was unread.
    pub(crate) fn note_read(self) -> bool {
        READ.fetch_or(self.bit(), Ordering::Relaxed) & self.bit() == 0
    }

    fn bit(self) -> u64 {
        names().position(|name| name == self.0).map_or(0, |place| 1 << place)
    }
}

/// Whether a variable of this name is meant for rankwise, be it spelt rightly or not.
pub fn is_ours(name: &str) -> bool {
    name.get(..PREFIX.len()).is_some_and(|start| start.eq_ignore_ascii_case(PREFIX))
}

/// The real name that is the fewest edits away.
pub fn nearest(name: &str) -> &'static str {
    let name = name.to_ascii_uppercase();
    names().min_by_key(|known| edits(name.as_bytes(), known.as_bytes())).unwrap_or_default()
}

/// The Levenshtein distance.
fn edits(from: &[u8], to: &[u8]) -> usize {
    let mut row = Vec::from_iter(0..=to.len());
    for (done, letter) in from.iter().enumerate() {
        let mut diagonal = std::mem::replace(&mut row[0], done + 1);
        for (at, other) in to.iter().enumerate() {
            let best = (diagonal + usize::from(letter != other)).min(row[at].min(row[at + 1]) + 1);
            diagonal = std::mem::replace(&mut row[at + 1], best);
        }
    }
    row[to.len()]
}

fn warn_once() {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        for (name, value) in env::vars_os() {
            let name = name.to_string_lossy();
            let is_blank = value.as_encoded_bytes().trim_ascii().is_empty();
            if is_ours(&name) && !is_blank && !names().any(|known| known == name) {
                // Without its value, which may be a token. One write keeps ranks' lines apart.
                let line = format!(
                    "rankwise: {} is set, but there is no such variable; the nearest is {}\n",
                    name.escape_debug(),
                    nearest(&name)
                );
                let _nowhere_else_to_say_it = std::io::stderr().write_all(line.as_bytes());
            }
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_variable_has_a_bit_of_its_own() {
        let bits = names().fold(0, |bits, name| bits | Variable(name).bit());
        assert_eq!(bits.count_ones() as usize, names().count());
    }

    #[test]
    fn a_slip_leads_to_the_name_that_was_meant() {
        for (typed, meant) in [
            ("RANKWISE_TIMOUT", "RANKWISE_TIMEOUT"),
            ("RANKWISE_TOKN", "RANKWISE_TOKEN"),
            ("RANKWISE_JITCACHE", "RANKWISE_JIT_CACHE"),
            ("RANKWISE_DEBUG", "RANKWISE_DEBUGGER"),
            ("rankwise_trace", "RANKWISE_TRACE"),
        ] {
            assert!(is_ours(typed));
            assert_eq!(nearest(typed), meant);
        }
        assert!(names().all(|name| is_ours(name) && nearest(name) == name));
        assert!(!["RANK", "RANKWISE", "RANKWISEé"].into_iter().any(is_ours));
    }
}
