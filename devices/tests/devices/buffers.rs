//! Dtypes, views and buffers, through the public API.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rankwise_devices::{
    Buffer, BufferMut, DType, Error, HostBuffer, Number, RawBuffer, ViewMut, bf16,
};

#[test]
fn dtypes_round_trip_through_names_and_codes() {
    let names = "f16 bf16 f32 f64 i8 i16 i32 i64 u8 u16 u32 u64 bool f8e4m3 f8e5m2 complex32 \
        complex64 complex128"
        .split(' ');
    for (code, name) in (0..).zip(names) {
        let dtype: DType = name.parse().unwrap();
        assert_eq!((dtype.code(), dtype.to_string().as_str()), (code, name));
        assert_eq!(DType::from_code(code), Some(dtype));
        assert_eq!(dtype.is_float(), name.contains('f'));
    }
    assert_eq!(DType::from_code(18), None);
    let message = "float".parse::<DType>().unwrap_err().to_string();
    assert!(message.starts_with("unknown dtype \"float\"; expected one of f16, bf16"), "{message}");
}

#[test]
fn every_row_of_the_table_is_true_of_its_rust_type() {
    for &dtype in DType::ALL {
        assert_eq!(dtype.long_name().parse(), Ok(dtype));
        assert_eq!(DType::of(dtype.class(), dtype.size()), Some(dtype));
        assert!(dtype.accumulator().digits() >= dtype.digits());
        let holds = |whole: i128| {
            let mut bytes = vec![0; dtype.size()];
            dtype.write(Number::Integer(whole), &mut bytes);
            dtype.read(&bytes).to_i128() == whole
        };
        let limit = 1 << dtype.digits();
        assert!(holds(0) && holds(limit - 1) && !holds(limit + 1), "{dtype}");
    }
    assert_eq!(DType::Bool.read(&[7]), Number::Integer(1));
}

#[test]
fn every_container_shows_the_same_bytes() {
    fn check(buffer: impl Buffer<Element = bf16>) {
        let view = buffer.view();
        assert_eq!((view.dtype(), view.len()), (DType::BF16, 2));
        assert_eq!(view.bytes(), [0x3f80u16.to_ne_bytes(), [0, 0]].concat());
    }
    let mut array = [bf16::ONE, bf16::ZERO];
    check(array);
    check(&array[..]);
    check(&mut array[..]);
    check(array.to_vec());
    check(Box::<[bf16]>::from(array));
    check(Arc::new(array.to_vec()));
}

#[test]
fn bools_are_repaired_after_a_write_that_panics() {
    let mut flags = [false; 3];
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        flags.view_mut().write(|bytes| {
            bytes.copy_from_slice(&[0, 2, 255]);
            panic!("interrupted");
        })
    }));
    assert!(outcome.is_err());
    assert_eq!(flags.view().bytes(), [0, 1, 1]);
}

#[test]
fn write_all_repairs_only_bools_even_if_the_list_is_reordered() {
    let (mut flags, mut numbers) = ([false; 2], [0u8; 2]);
    ViewMut::write_all(&mut [flags.view_mut(), numbers.view_mut()], |slices| {
        slices.swap(0, 1);
        slices.iter_mut().for_each(|bytes| bytes.fill(7));
    });
    assert_eq!((flags.view().bytes(), numbers), (&[1, 1][..], [7, 7]));
}

#[test]
fn impossible_allocations_are_errors() {
    for (dtype, len) in [(DType::F64, usize::MAX), (DType::U8, usize::MAX), (DType::U8, 1 << 62)] {
        assert_eq!(HostBuffer::zeroed(dtype, len).unwrap_err(), Error::OutOfMemory { dtype, len });
    }
}

#[test]
fn a_host_buffer_refuses_another_type() {
    let mut buffer = HostBuffer::from_slice(&[1.5f32]).unwrap();
    assert_eq!(buffer.as_slice::<f32>().unwrap(), [1.5]);
    assert_eq!(buffer.as_slice::<u32>().unwrap_err().to_string(), "the buffer holds f32, not u32");
    assert!(buffer.as_mut_slice::<bool>().is_err());
}

#[test]
#[allow(unsafe_code)]
fn raw_buffers_may_be_null_or_unaligned() {
    // SAFETY: the length is 0.
    let mut empty = unsafe { RawBuffer::new(std::ptr::null_mut(), 0, DType::F32) };
    assert!(empty.view().is_empty() && empty.view_mut().is_empty());

    let mut bytes = [0u8; 10];
    // SAFETY: 8 bytes of `bytes`, which is left alone until the thread has ended.
    let mut raw = unsafe { RawBuffer::new(bytes[1..].as_mut_ptr(), 2, DType::U32) };
    std::thread::spawn(move || raw.view_mut().write(|bytes| bytes.fill(9))).join().unwrap();
    assert_eq!(bytes, [0, 9, 9, 9, 9, 9, 9, 9, 9, 0]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn host_buffers_are_aligned_zeroed_and_writable(
        dtype in prop::sample::select(DType::ALL),
        len in 0..300usize,
        fill: u8,
    ) {
        let mut buffer = HostBuffer::zeroed(dtype, len).unwrap();
        prop_assert_eq!((buffer.dtype(), buffer.len(), buffer.view().len()), (dtype, len, len));
        prop_assert_eq!(buffer.view().bytes().as_ptr().addr() % 64, 0);
        prop_assert_eq!(buffer.view().bytes(), vec![0; len * dtype.size()]);

        buffer.view_mut().write(|bytes| bytes.fill(fill));
        let kept = if dtype == DType::Bool { fill.min(1) } else { fill };
        prop_assert_eq!(buffer.view().bytes(), vec![kept; len * dtype.size()]);
    }
}

#[test]
fn a_block_becomes_a_tensor_where_it_lies() {
    use rankwise_devices::{Device, Tensor};
    let device = Device::cpu();
    let block = || device.allocator().allocate(64, 64).unwrap();
    let (kept, short) = (block(), block());
    let (address, too_many) = (kept.address(), short.len() + 1);
    let tensor = Tensor::from_block(&device, kept, DType::F32, &[4, 4]).unwrap();
    assert_eq!((tensor.as_ref().as_ptr().addr(), tensor.shape()), (address, &[4, 4][..]));
    assert!(Tensor::from_block(&device, short, DType::U8, &[too_many]).is_err());
}

#[test]
fn an_unusable_view_keeps_its_length_and_lends_no_bytes() {
    use rankwise_devices::{Device, Tensor};
    let mut tensor = Tensor::from_slice(&Device::cpu(), &[1.0f32; 6], &[2, 3]).unwrap();
    let other = tensor.clone();
    assert_eq!(tensor.view().check(), Ok(()));
    let mut view = tensor.view_mut();
    assert_eq!((view.dtype(), view.len(), view.is_empty()), (DType::F32, 6, false));
    assert!(view.check().unwrap_err().to_string().contains("other handles"));
    let write = std::panic::AssertUnwindSafe(|| view.write(|bytes| bytes.fill(0)));
    assert!(std::panic::catch_unwind(write).is_err());
    drop(other);
    assert_eq!(tensor.view_mut().check(), Ok(()));
}
