//! The trait that carriers have in common, and what they are given.

use std::fmt::Display;

use crate::collective::Collective;
use crate::health::{Health, Pace};
use crate::reduce::Reducer;
use crate::{Call, Cause, Error};

/// Moves and reduces the data of operations whose buffers are an `Operands`.
///
/// It sends the context's [`Call`] with its first bytes, and uses none from a peer whose call
/// differs. An operation may be several runs, and after an error there are no more.
pub(crate) trait Carrier<Operands> {
    fn run(&mut self, context: &Context<'_>, operands: Operands) -> Result<(), Error>;
}

/// A collective on two stretches of host memory.
#[derive(Debug)]
pub(crate) struct Pass<'a> {
    pub(crate) collective: Collective<'a>,
    /// Present for the collectives that reduce.
    pub(crate) reducer: Option<&'a Reducer>,
    /// Empty if what the rank gives lies in the output.
    pub(crate) input: &'a [u8],
    pub(crate) output: &'a mut [u8],
}

/// The operation that is under way, and this rank's place in it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Context<'a> {
    pub(crate) health: &'a Health,
    pub(crate) call: Call,
    pub(crate) pace: Pace,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) checks_finite: bool,
}

impl Context<'_> {
    #[inline]
    pub(crate) fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let rank = self.rank;
        (0..self.size).filter(move |&peer| peer != rank)
    }

    /// Fails the group for what this rank `did`, or could not do.
    #[cold]
    pub(crate) fn fail(&self, cause: Cause, did: impl Display) -> Error {
        self.health.blame_self(cause, did);
        self.health.error(Some(self.call))
    }
}
