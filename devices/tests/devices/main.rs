//! The crate's promises, through its public API.

mod allocators;
mod buffers;
#[cfg(feature = "cuda")]
mod contexts;
mod dtypes;
#[cfg(feature = "cuda")]
mod gpu;
mod layouts;
mod ordering;
mod streams;
mod tensors;
#[cfg(feature = "cuda")]
mod two_cards;

use proptest::test_runner::{Config, RngSeed};
use rankwise_devices::{Device, DeviceId, Error, Layout};

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(1000) }
}

/// Where each element lies, in row-major order, worked out the slow way.
fn positions(layout: &Layout) -> Vec<usize> {
    let axes = layout.shape().iter().zip(layout.strides());
    axes.fold(vec![layout.offset()], |starts, (&size, &stride)| {
        starts.iter().flat_map(|start| (0..size).map(move |index| start + index * stride)).collect()
    })
}

#[test]
fn devices_have_names() {
    for (name, id) in [("cpu", DeviceId::Cpu), ("cuda:3", DeviceId::Cuda(3))] {
        assert_eq!((name.parse(), id.to_string().as_str()), (Ok(id), name));
    }
    assert_eq!(" CUDA\n".parse(), Ok(DeviceId::Cuda(0)));
    for name in ["", "gpu", "cuda:", "cuda:-1", "cuda:99999999999", "cpu:1", "cuda:0:0"] {
        assert_eq!(name.parse::<DeviceId>(), Err(Error::UnknownDevice { name: name.into() }));
    }
}

#[test]
fn exactly_the_available_devices_open() {
    assert_eq!(DeviceId::available()[0], DeviceId::Cpu);
    for id in [DeviceId::Cpu, DeviceId::Cuda(0), DeviceId::Cuda(u32::MAX)] {
        match Device::open(id) {
            Ok(device) => assert!(device.id() == id && id.is_available()),
            Err(error) => {
                let message = error.to_string();
                assert!(!id.is_available());
                assert!(message.contains(&id.to_string()) && message.contains("CUDA"), "{message}");
            }
        }
    }
}
