//! The library's errors as the exceptions of `python/rankwise/_errors.py`.

use std::fmt::Display;

use pyo3::prelude::*;
use rankwise_collectives::{Error, RendezvousError};

use crate::evidence::Evidence;
use crate::group::{cause_name, note_shown};

pub(crate) mod class {
    pyo3::import_exception!(rankwise._errors, Error);
    pyo3::import_exception!(rankwise._errors, ArgumentError);
    pyo3::import_exception!(rankwise._errors, ExcludedError);
    pyo3::import_exception!(rankwise._errors, GroupFailedError);
    pyo3::import_exception!(rankwise._errors, NoMajorityError);
    pyo3::import_exception!(rankwise._errors, RendezvousError);
    pyo3::import_exception!(rankwise._errors, UnfitError);
}

/// The error of an argument that cannot be used.
#[cold]
pub(crate) fn refusal(reason: impl Display) -> PyErr {
    class::ArgumentError::new_err(reason.to_string())
}

/// The name of the object's type, for messages.
pub(super) fn type_name(object: &Bound<'_, PyAny>) -> String {
    object.get_type().name().map_or_else(|_| "object".into(), |name| name.to_string())
}

/// The exception for an error that the program is being given.
#[cold]
pub(crate) fn exception(py: Python<'_>, error: &Error) -> PyErr {
    note_shown(error);
    let text = error.to_string();
    let (exception, ranks) = match error {
        Error::Argument(_) => (class::ArgumentError::new_err(text), &[][..]),
        Error::Failed(failure) => (class::GroupFailedError::new_err(text), failure.ranks()),
        Error::Unfit { source_rank, .. } => {
            (class::UnfitError::new_err(text), std::slice::from_ref(source_rank))
        }
        Error::NoMajority { .. } => (class::NoMajorityError::new_err(text), &[][..]),
        Error::Excluded { .. } => (class::ExcludedError::new_err(text), &[][..]),
        Error::Rendezvous(RendezvousError::Missing { ranks, .. }) => {
            (class::RendezvousError::new_err(text), &ranks[..])
        }
        Error::Rendezvous(_) => (class::RendezvousError::new_err(text), &[][..]),
        _ => (class::Error::new_err(text), &[][..]),
    };
    describe(exception.value(py), error, ranks).err().unwrap_or(exception)
}

fn describe(exception: &Bound<'_, PyAny>, error: &Error, ranks: &[usize]) -> PyResult<()> {
    exception.setattr("ranks", ranks)?;
    exception.setattr("rank", ranks.first())?;
    if let Some(failure) = error.failure() {
        exception.setattr("cause", cause_name(failure.cause()))?;
        exception.setattr("host", failure.host())?;
        exception.setattr("operation", failure.operation().map(|call| call.to_string()))?;
        Evidence::of(failure, Some).add_to(exception.getattr("__dict__")?.cast()?)?;
    }
    match error {
        Error::Unfit { message: (_, len), .. } => exception.setattr("len", len),
        Error::NoMajority { present, .. } => exception.setattr("present", present),
        Error::Excluded { survivors } => exception.setattr("survivors", survivors),
        _ => Ok(()),
    }
}
