//! The job that this process was launched in, for a library that is given no group.

use std::sync::{Mutex, PoisonError};

use crate::health::Brake;

static LAUNCHED: Mutex<Option<Brake>> = Mutex::new(None);

impl Brake {
    /// That of the last group that this process formed [from its launcher's
    /// variables](crate::ProcessGroup::from_env).
    pub fn launched() -> Option<Self> {
        LAUNCHED.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

pub(crate) fn note(world: Brake) {
    *LAUNCHED.lock().unwrap_or_else(PoisonError::into_inner) = Some(world);
}
