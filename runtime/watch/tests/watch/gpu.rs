//! Tensors on a card are read through the host.

use rankwise_runtime::{Device, DeviceId, Tensor};
use rankwise_watch::Watch;
use tempfile::TempDir;

use crate::support::*;

const CARD: DeviceId = DeviceId::Cuda(0);

#[test]
#[ignore = "needs a GPU"]
fn a_nan_is_traced_into_a_fusion_on_a_card() {
    let mut job = Watched::new("nan", |_, x| (x.to_device(CARD) - 1.0).sqrt().named("root") + 1.0);
    job.passes(&[1.0, 2.0]);
    let found = job.blames(&[2.0, 0.5], "root", "made a NaN from finite inputs");
    assert_eq!(saved(&found, 0), [1.0, -0.5]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_large_strided_report_is_read_to_its_last_element() {
    let mut numbers = vec![0.0; 3 << 20];
    numbers[(3 << 20) - 1] = f32::NAN;
    let tensor = Tensor::from_slice(&Device::open(CARD).unwrap(), &numbers, &[1024, 3072]).unwrap();
    let dumps = TempDir::new().unwrap();
    let mut probe = Watch::new(options("nan", &dumps)).unwrap().probe();
    probe.report("most", &tensor.slice(1, 0..3071, 1).unwrap()).unwrap();
    let error = probe.report("rest", &tensor.slice(1, 1..3072, 1).unwrap()).unwrap_err();
    assert!(saved(error.finding().unwrap(), 0).last().unwrap().is_nan());
}
