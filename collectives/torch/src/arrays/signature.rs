//! Matching a collective's arguments to its parameters.
//!
//! PyO3 would raise a `TypeError` before the method runs, and the call would not take its place in
//! the order. So these methods accept any call, as `(a, b, /, *surplus, **named)`.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

use super::arguments::{Argument, Parse};

pub(super) type Surplus<'a, 'py> = &'a Bound<'py, PyTuple>;
pub(super) type Named<'a, 'py> = &'a Bound<'py, PyDict>;

/// What was passed for a parameter. Python's `None` counts as something.
#[derive(Debug)]
pub(super) struct Given<'py>(pub(super) Option<Bound<'py, PyAny>>);

impl<'py> FromPyObject<'_, 'py> for Given<'py> {
    type Error = PyErr;

    #[inline]
    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        Ok(Self(Some(object.to_owned())))
    }
}

/// The type of a parameter. It takes any object.
pub(super) trait Parameter<'a, 'py> {
    fn of(object: &'a Bound<'py, PyAny>) -> Self;
}

impl<'a, 'py> Parameter<'a, 'py> for &'a Bound<'py, PyAny> {
    #[inline]
    fn of(object: &'a Bound<'py, PyAny>) -> Self {
        object
    }
}

impl<'a, 'py, T: Parameter<'a, 'py>> Parameter<'a, 'py> for Option<T> {
    fn of(object: &'a Bound<'py, PyAny>) -> Self {
        (!object.is_none()).then(|| T::of(object))
    }
}

impl<T: Parse> Parameter<'_, '_> for Argument<T> {
    #[inline]
    fn of(object: &Bound<'_, PyAny>) -> Self {
        Self::new(object)
    }
}

#[cold]
pub(super) fn mistake(method: &str, what: std::fmt::Arguments<'_>) -> PyErr {
    PyTypeError::new_err(format!("{method}() {what}"))
}

/// Gives the keyword arguments to their parameters.
#[inline]
pub(super) fn place<'py>(
    method: &str,
    parameters: &mut [(&str, &mut Given<'py>)],
    surplus: Surplus<'_, 'py>,
    named: Option<Named<'_, 'py>>,
) -> PyResult<()> {
    if !surplus.is_empty() {
        let (most, given) = (parameters.len(), parameters.len() + surplus.len());
        return Err(mistake(method, format_args!("takes at most {most} arguments, not {given}")));
    }
    for (key, value) in named.into_iter().flatten() {
        let key = key.cast_into::<PyString>()?;
        let key = key.to_str()?;
        let Some((_, given)) = parameters.iter_mut().find(|(name, _)| *name == key) else {
            return Err(mistake(method, format_args!("has no argument '{key}'")));
        };
        if given.0.replace(value).is_some() {
            return Err(mistake(method, format_args!("got two values for '{key}'")));
        }
    }
    Ok(())
}

/// Turns each [`Given`] into its parameter's type, or has `$group` refuse the call and returns.
macro_rules! bind {
    (
        $group:expr, $surplus:ident, $named:ident;
        $method:ident($($name:ident: $type:ty $(= $default:ident)?),*)
    ) => {
        use $crate::arrays::signature as it;
        let (py, method) = ($surplus.py(), stringify!($method));
        $(let mut $name = $name;)*
        let placed = it::place(method, &mut [$((stringify!($name), &mut $name)),*], $surplus, $named);
        $group.admit(py, placed)?;
        $(
            let missing = || it::mistake(method, format_args!("needs '{}'", stringify!($name)));
            let $name: Option<$type> = $name.0.as_ref().map(it::Parameter::of);
            let $name = $group.admit(py, $name$(.or(Some($default)))?.ok_or_else(missing))?;
        )*
    };
}

/// The start of a docstring, from which `inspect.signature` and `help` learn the real parameters.
macro_rules! shown {
    (SUM) => { "='sum'" };
    (None) => { "=None" };
    (FIRST_RANK) => { "=0" };
    ($method:ident($($name:ident $(= $default:ident)?),*)) => {
        concat!(
            stringify!($method), "($self", $(", ", stringify!($name), $(shown!($default),)?)* ")\n--\n"
        )
    };
}

pub(super) use {bind, shown};
