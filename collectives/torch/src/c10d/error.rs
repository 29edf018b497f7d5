//! Errors on their way through C++, which can carry only their text.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};

use pyo3::prelude::*;
use pyo3::types::PyDict;
use rankwise_collectives::{ArgumentError, Cause, Error, ProcessGroup};

use super::numbering::Numbering;
use crate::evidence::Evidence;
use crate::group::{cause_name, note_shown};
use crate::signals::Interruption;
use crate::sync::lock;
use crate::unseen::{Entry, Unseen};

/// An exception is made moments after its error is shown, so few need keeping.
const MAX_REMEMBERED: usize = 64;

static SHOWN: Mutex<VecDeque<(String, Fields)>> = Mutex::new(VecDeque::new());

thread_local! {
    static INTERRUPTION: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// They are all empty unless the group has failed.
#[derive(Clone, Debug, Default)]
struct Fields {
    ranks: Vec<usize>,
    cause: Option<&'static str>,
    host: Option<String>,
    operation: Option<String>,
    evidence: Evidence,
}

#[derive(Debug)]
enum Kind {
    Library(Error),
    /// The backend's own, which the group survives.
    Refusal,
    /// What a signal handler raised.
    Raised(PyErr),
}

#[derive(Debug)]
pub(super) struct Fault {
    kind: Kind,
    text: String,
    fields: Fields,
    /// Where it is listed as a refusal that the program has not seen.
    listed: Option<(Arc<Unseen>, u64)>,
    /// The group that is to know when the program gets its failure.
    group: Weak<ProcessGroup>,
}

pub(super) type Outcome<T = ()> = Result<T, Box<Fault>>;

impl Fault {
    fn new(kind: Kind, text: String) -> Box<Self> {
        Box::new(Self { kind, text, fields: Fields::default(), listed: None, group: Weak::new() })
    }

    pub(super) fn refusal(reason: impl ToString) -> Box<Self> {
        Self::new(Kind::Refusal, reason.to_string())
    }

    pub(super) fn of(error: Error, numbering: &Numbering) -> Box<Self> {
        let mut text = format!("{error:#}");
        let details = error.to_string().strip_prefix(&text).unwrap_or_default().to_owned();
        let mut fields = Fields::default();
        if let Some(failure) = error.failure() {
            if matches!(failure.cause(), Cause::Late | Cause::Unresponsive | Cause::Stalled) {
                // Scripts and people look for this word.
                text.insert_str(0, "the timeout has passed: ");
            }
            fields = Fields {
                ranks: failure.ranks().iter().filter_map(|&it| numbering.in_default(it)).collect(),
                cause: Some(cause_name(failure.cause())),
                host: Some(failure.host().to_owned()),
                operation: failure.operation().map(|call| call.to_string()),
                evidence: Evidence::of(failure, |rank| numbering.in_default(rank)),
            };
        }
        text += &numbering.legend(error.failure().is_some());
        text += &details;
        Box::new(Self {
            kind: Kind::Library(error),
            text,
            fields,
            listed: None,
            group: Weak::new(),
        })
    }

    pub(super) fn in_group(mut self: Box<Self>, group: &Arc<ProcessGroup>) -> Box<Self> {
        self.group = Arc::downgrade(group);
        self
    }

    pub(super) fn listed(mut self: Box<Self>, entry: &Entry) -> Box<Self> {
        self.listed = Some((entry.unseen.clone(), entry.serial));
        self
    }

    /// As the outcome of a task.
    pub(super) fn into_error(self) -> Error {
        match self.kind {
            Kind::Library(error) => error,
            _ => ArgumentError::Tensor { reason: self.text }.into(),
        }
    }

    /// Notes that the program gets it now. The text is empty for a signal handler's exception.
    pub(super) fn show(&mut self) -> &str {
        match std::mem::replace(&mut self.kind, Kind::Refusal) {
            Kind::Raised(raised) => {
                // The wait has failed the group, which is no news to whoever interrupted it.
                crate::group::note_failure_shown();
                INTERRUPTION.set(Some(raised));
                return "";
            }
            Kind::Library(error) if error.failure().is_some() => {
                note_shown(&error);
                let _asking_counts_as_seeing = self.group.upgrade().map(|group| group.error());
            }
            Kind::Library(_) | Kind::Refusal => {}
        }
        if let Some((unseen, serial)) = self.listed.take() {
            unseen.note_shown(serial);
        }
        let mut shown = lock(&SHOWN);
        shown.retain(|(text, _)| *text != self.text);
        shown.truncate(MAX_REMEMBERED - 1);
        shown.push_front((self.text.clone(), self.fields.clone()));
        &self.text
    }
}

impl From<Interruption> for Box<Fault> {
    fn from(interruption: Interruption) -> Self {
        match interruption {
            Interruption::Raised(raised) => Fault::new(Kind::Raised(raised), "interrupted".into()),
            Interruption::Reentered => Fault::refusal(Interruption::REENTERED),
        }
    }
}

/// The attributes of the exception with this message. There are none if it is not ours.
#[pyfunction]
pub(super) fn error_fields<'py>(py: Python<'py>, message: &str) -> PyResult<Bound<'py, PyDict>> {
    let found = lock(&SHOWN).iter().find(|(text, _)| message.starts_with(text)).cloned();
    let attributes = PyDict::new(py);
    if let Some((_, Fields { ranks, cause, host, operation, evidence })) = found {
        attributes.set_item("rank", ranks.first())?;
        attributes.set_item("ranks", ranks)?;
        attributes.set_item("cause", cause)?;
        attributes.set_item("host", host)?;
        attributes.set_item("operation", operation)?;
        evidence.add_to(&attributes)?;
    }
    Ok(attributes)
}

/// Raises what a signal handler raised during this thread's last call.
#[pyfunction]
pub(super) fn raise_interruption() -> PyResult<()> {
    INTERRUPTION.take().map_or(Ok(()), Err)
}
