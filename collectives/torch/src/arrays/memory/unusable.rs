//! Why an array cannot be used.

use pyo3::prelude::*;

use crate::arrays::errors::refusal;

pub(super) enum Unusable {
    /// It would not show its memory.
    Withheld(PyErr),
    /// Its elements, which go by this name if it has no `dtype`.
    Elements(String),
    Because(String),
}

impl Unusable {
    #[cold]
    pub(super) fn explain(self, object: &Bound<'_, PyAny>, name: &str) -> PyErr {
        let py = object.py();
        let dtype = object.getattr("dtype").ok().map(|dtype| dtype.to_string());
        match self {
            Self::Withheld(error) if !error.is_instance_of::<pyo3::exceptions::PyException>(py) => {
                error
            }
            Self::Withheld(error) => {
                let of = dtype.map_or(String::new(), |dtype| format!(", of dtype {dtype},"));
                let refusal =
                    refusal(format_args!("{name}{of} does not export its memory: {error}"));
                refusal.set_cause(py, Some(error));
                refusal
            }
            Self::Elements(code) => refusal(format_args!(
                "{name} has elements of type {}, which is not supported; \
                 view it as bytes, or use an operation on objects",
                dtype.unwrap_or(code)
            )),
            Self::Because(reason) => refusal(format_args!("{name} {reason}")),
        }
    }
}
