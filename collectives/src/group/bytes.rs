//! Collectives on bytes and strings whose length the receiver does not know.

use super::ProcessGroup;
use crate::carrier::{MAX_VALUE_BYTES, exchange_values};
use crate::kind::Kind;
use crate::operation::{check_len, check_root};
use crate::{ArgumentError, Call, Cause, Error};

/// Bytes and strings of any length up to 1 GiB, such as a configuration or a serialised value.
///
/// Each is one collective, in which the lengths go first. They block, but may be part of a
/// [task](Self::start_task).
impl ProcessGroup {
    /// The most bytes in one value, and so the most that one peer can make a rank allocate.
    pub const MAX_VALUE_BYTES: usize = MAX_VALUE_BYTES;

    /// Returns the root's `bytes` on every rank. The others' are ignored.
    #[track_caller]
    pub fn broadcast_bytes(&self, bytes: &[u8], root: usize) -> Result<Vec<u8>, Error> {
        self.move_bytes(Kind::Broadcast, root, &[bytes]).map(only)
    }

    /// Returns the root's `text` on every rank. The others' is ignored.
    ///
    /// ```
    /// let world = rankwise_collectives::ProcessGroup::from_env()?;
    /// let config = if world.rank() == 0 { "rate = 0.1" } else { "" };
    /// assert_eq!(world.broadcast_string(config, 0)?, "rate = 0.1");
    /// # Ok::<(), rankwise_collectives::Error>(())
    /// ```
    #[track_caller]
    pub fn broadcast_string(&self, text: &str, root: usize) -> Result<String, Error> {
        self.move_string(Kind::Broadcast, root, text).map(only)
    }

    /// Returns all ranks' `bytes`, in rank order.
    #[track_caller]
    pub fn all_gather_bytes(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        self.move_bytes(Kind::AllGather, 0, &[bytes])
    }

    /// Returns all ranks' `text`, in rank order.
    #[track_caller]
    pub fn all_gather_string(&self, text: &str) -> Result<Vec<String>, Error> {
        self.move_string(Kind::AllGather, 0, text)
    }

    /// Returns all ranks' `bytes` on the root, and an empty list on the others.
    #[track_caller]
    pub fn gather_bytes(&self, bytes: &[u8], root: usize) -> Result<Vec<Vec<u8>>, Error> {
        self.move_bytes(Kind::Gather, root, &[bytes])
    }

    /// Returns all ranks' `text` on the root, and an empty list on the others.
    #[track_caller]
    pub fn gather_string(&self, text: &str, root: usize) -> Result<Vec<String>, Error> {
        self.move_string(Kind::Gather, root, text)
    }

    /// Returns `values[r]` of the root on rank `r`. The others' are ignored, and may be none.
    #[track_caller]
    pub fn scatter_bytes(&self, values: &[&[u8]], root: usize) -> Result<Vec<u8>, Error> {
        self.move_bytes(Kind::Scatter, root, values).map(only)
    }

    /// Sends `values[r]` to rank `r`, and returns what each rank sent to this one.
    #[track_caller]
    pub fn all_to_all_bytes(&self, values: &[&[u8]]) -> Result<Vec<Vec<u8>>, Error> {
        self.move_bytes(Kind::AllToAll, 0, values)
    }

    #[track_caller]
    fn move_bytes(&self, kind: Kind, root: usize, ours: &[&[u8]]) -> Result<Vec<Vec<u8>>, Error> {
        self.move_values(kind, root, ours, false, Some)
    }

    #[track_caller]
    fn move_string(&self, kind: Kind, root: usize, text: &str) -> Result<Vec<String>, Error> {
        self.move_values(kind, root, &[text.as_bytes()], true, |it| String::from_utf8(it).ok())
    }

    #[track_caller]
    fn move_values<T>(
        &self,
        kind: Kind,
        root: usize,
        ours: &[&[u8]],
        is_string: bool,
        convert: fn(Vec<u8>) -> Option<T>,
    ) -> Result<Vec<T>, Error> {
        let gives = kind.shape().gathers || self.rank == root;
        let ours = if gives { ours } else { &[] };
        self.with_engine(|engine| {
            engine.or_refuse(check_root(root, self.size()))?;
            if gives && kind.shape().scatters {
                engine.or_refuse(check_len("the list of values", ours.len(), self.size()))?;
            }
            if ours.iter().any(|it| it.len() > MAX_VALUE_BYTES) {
                let (what, limit) = ("the length of a value", MAX_VALUE_BYTES);
                return Err(engine.refuse(ArgumentError::Limit { what, limit }));
            }
            let call = Call::new(kind).rooted(root).of_unknown_length(is_string);
            engine.operate(call, |context, carriers| {
                let values = exchange_values(&mut carriers.host, context, kind, root, ours)?;
                let values = values.into_iter().map(convert).collect::<Option<_>>();
                values
                    .ok_or_else(|| context.fail(Cause::Aborted, "was sent text that is not UTF-8"))
            })
        })
    }
}

fn only<T: Default>(mut values: Vec<T>) -> T {
    values.pop().unwrap_or_default()
}
