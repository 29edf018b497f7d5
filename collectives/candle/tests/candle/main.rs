//! Each test's ranks are real processes, which compare their results with candle's own.

mod collectives;
mod elastic;
mod training;

use candle_core::{DType, Device, Result, Tensor};
use rankwise_candle::Group;

#[track_caller]
fn on_ranks(ranks: usize, body: impl FnOnce(&Group) -> Result<()>) {
    rankwise_harness::Job::new(ranks).run(|_| body(&Group::from_env().unwrap()).unwrap());
}

/// Whole numbers from 0 to 4, whose sums every dtype holds exactly.
fn pattern(seed: usize, shape: &[usize], dtype: DType) -> Result<Tensor> {
    let values =
        (0..shape.iter().product()).map(|at: usize| ((at * at + at / 3 + seed) % 5) as f32);
    Tensor::from_iter(values, &Device::Cpu)?.to_dtype(dtype)?.reshape(shape)
}

#[track_caller]
fn assert_same(found: &Tensor, wanted: &Tensor) {
    assert_eq!((found.dtype(), found.dims()), (wanted.dtype(), wanted.dims()));
    let values = |it: &Tensor| it.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>();
    if found.elem_count() > 0 {
        assert_eq!(values(found).unwrap(), values(wanted).unwrap());
    }
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(
    result: std::result::Result<T, rankwise_candle::Error>,
    words: &str,
) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}
