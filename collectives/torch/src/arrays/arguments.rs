//! The arguments that are not arrays.

use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use rankwise_collectives::{Compression, ReduceOp};

use super::errors::{refusal, type_name};

/// What an infinite time stands for. The clock can still add it.
const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);

/// An argument whose conversion may have failed.
///
/// PyO3 would raise that before the method runs, and the call would not take its place in the order.
#[derive(Debug)]
pub(crate) struct Argument<T>(Result<T, String>);

pub(super) type Rank = Argument<usize>;
pub(super) type Tag = Argument<u64>;
pub(super) type Counts = Argument<Vec<usize>>;
pub(super) type Compress = Option<Argument<Compression>>;
pub(crate) type Op = Argument<ReduceOp>;

pub(super) const FIRST_RANK: Rank = Argument(Ok(0));
pub(super) const USUAL_TAG: Tag = Argument(Ok(0));
pub(super) const USUAL_KEY: Argument<i64> = Argument(Ok(0));
pub(super) const SUM: Op = Argument(Ok(ReduceOp::Sum));

impl<T: Parse> Argument<T> {
    #[inline]
    pub(super) fn new(object: &Bound<'_, PyAny>) -> Self {
        Self(T::parse(object).ok_or_else(|| show(object)))
    }

    #[inline]
    pub(crate) fn get(self, name: &str) -> PyResult<T> {
        self.0.map_err(|found| refusal(format_args!("{name} must be {}, not {found}", T::EXPECTED)))
    }
}

impl<'py, T: Parse> FromPyObject<'_, 'py> for Argument<T> {
    type Error = PyErr;

    #[inline]
    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        Ok(Self::new(&object))
    }
}

#[cold]
fn show(object: &Bound<'_, PyAny>) -> String {
    let text = object.repr().ok().map(|text| text.to_string());
    text.filter(|text| text.len() <= 80).unwrap_or_else(|| format!("this {}", type_name(object)))
}

pub(crate) trait Parse: Sized {
    const EXPECTED: &str;

    fn parse(object: &Bound<'_, PyAny>) -> Option<Self>;
}

macro_rules! integers {
    ($($integer:ty: $expected:literal),*) => {$(
        impl Parse for $integer {
            const EXPECTED: &str = $expected;

            #[inline]
            fn parse(object: &Bound<'_, PyAny>) -> Option<Self> {
                object.extract().ok()
            }
        }
    )*};
}

integers!(
    usize: "an integer from 0 up",
    u64: "an integer from 0 up to 2**64 - 1",
    i64: "a signed integer of 64 bits"
);

impl Parse for Vec<usize> {
    const EXPECTED: &str = "a sequence of integers from 0 up";

    fn parse(object: &Bound<'_, PyAny>) -> Option<Self> {
        // Its keys would pass for the values.
        if object.is_instance_of::<PyDict>() {
            return None;
        }
        // An iterator might never end.
        let len = object.len().ok()?;
        object.try_iter().ok()?.take(len).map(|item| item.ok()?.extract().ok()).collect()
    }
}

impl Parse for Duration {
    const EXPECTED: &str = "a number of seconds from 0 up, or a timedelta";

    fn parse(object: &Bound<'_, PyAny>) -> Option<Self> {
        let seconds = object.extract().or_else(|_| object.call_method0("total_seconds")?.extract());
        let seconds: f64 = seconds.ok().filter(|&seconds| seconds >= 0.0)?;
        Some(Self::from_secs_f64(seconds.min(CENTURY.as_secs_f64())))
    }
}

impl Parse for Compression {
    const EXPECTED: &str = "'bf16', 'int8' or 'int4'";

    fn parse(object: &Bound<'_, PyAny>) -> Option<Self> {
        object.cast::<PyString>().ok()?.to_str().ok()?.parse().ok()
    }
}

/// The reduction that gives the sum times `scale`, for floats.
#[pyclass(frozen, module = "rankwise")]
#[derive(Debug)]
pub(super) struct ScaledSum {
    #[pyo3(get)]
    scale: f64,
}

#[pymethods]
impl ScaledSum {
    #[new]
    fn new(scale: f64) -> Self {
        Self { scale }
    }

    fn __repr__(&self) -> String {
        format!("ScaledSum({:?})", self.scale)
    }
}

impl Parse for ReduceOp {
    const EXPECTED: &str =
        "'sum', 'avg', 'product', 'min', 'max', 'and', 'or', 'xor' or a ScaledSum";

    #[inline]
    fn parse(object: &Bound<'_, PyAny>) -> Option<Self> {
        let Ok(name) = object.cast::<PyString>() else {
            return Some(Self::ScaledSum(object.cast::<ScaledSum>().ok()?.get().scale));
        };
        let (name, ops) = (
            name.to_str().ok()?,
            [
                ("sum", Self::Sum),
                ("avg", Self::Avg),
                ("product", Self::Product),
                ("min", Self::Min),
                ("max", Self::Max),
                ("and", Self::And),
                ("or", Self::Or),
                ("xor", Self::Xor),
            ],
        );
        ops.into_iter().find_map(|(known, op)| known.eq_ignore_ascii_case(name).then_some(op))
    }
}
