//! Files that NumPy itself wrote and reads are in `cargo xtask interop onnx`.

use std::io::Cursor;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rankwise_devices::{DType, Device, Tensor};

use super::*;

fn file(version: u8, header: &str, data: &[u8]) -> Vec<u8> {
    let len = (header.len() as u32).to_le_bytes();
    let len = if version == 1 { &len[..2] } else { &len[..] };
    [b"\x93NUMPY", &[version, 0][..], len, header.as_bytes(), data].concat()
}

fn open(bytes: Vec<u8>) -> Result<Reader<Cursor<Vec<u8>>>, Error> {
    Reader::new(Cursor::new(bytes))
}

/// An array of u32 in which each element is its own row-major index.
fn counting(version: u8, shape: &[usize], fortran: bool, big: bool) -> Vec<u8> {
    let len: usize = shape.iter().product();
    let index = |mut place: usize| {
        shape.iter().fold(0, |index, size| {
            let coordinate = place % size;
            place /= size;
            index * size + coordinate
        })
    };
    let values = (0..len).map(|place| if fortran { index(place) } else { place } as u32);
    let data: Vec<u8> =
        values.flat_map(|it| if big { it.to_be_bytes() } else { it.to_le_bytes() }).collect();
    let (order, fortran) = (if big { '>' } else { '<' }, if fortran { "True" } else { "False" });
    let sizes: String = shape.iter().map(|size| format!("{size}, ")).collect();
    file(
        version,
        &format!("{{'descr': '{order}u4', 'fortran_order': {fortran}, 'shape': ({sizes})}}\n"),
        &data,
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(8),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_rows_are_read_in_any_order_and_version(
        shape in prop::collection::vec(0..6usize, 1..5),
        (version, fortran, big) in (1..4u8, any::<bool>(), any::<bool>()),
        ranges in prop::collection::vec((0..6usize, 0..6usize), 1..5),
    ) {
        let mut reader = open(counting(version, &shape, fortran, big)).unwrap();
        let row: usize = shape[1..].iter().product();
        for (start, len) in ranges {
            let (start, end) = (start.min(shape[0]), (start + len).min(shape[0]));
            let found = reader.read_rows(start..end, &Device::cpu()).unwrap();
            assert_eq!(found.shape(), [&[end - start], &shape[1..]].concat());
            assert!(found.layout().is_contiguous());
            let wanted = (start * row) as u32..(end * row) as u32;
            assert_eq!(found.to_vec::<u32>().unwrap(), Vec::from_iter(wanted));
        }
    }

    #[test]
    fn what_is_written_is_read(
        shape in prop::collection::vec(0..4usize, 0..4),
        dtype in prop::sample::select(DType::ALL).prop_filter("NumPy's", |it| super::header::code_of(*it).is_some()),
    ) {
        let bytes = Vec::from_iter((0..shape.iter().product::<usize>() * dtype.size()).map(|at| at as u8));
        let reversed = Vec::from_iter((0..shape.len()).rev());
        let strided = Tensor::from_bytes(&Device::cpu(), dtype, &shape, &bytes).unwrap().permute(&reversed).unwrap();
        let mut writer = Writer::new(Vec::new(), dtype, strided.shape()).unwrap();
        writer.write(strided.as_ref()).unwrap();
        let written = writer.finish().unwrap();
        assert_eq!((written.len() - bytes.len()) % 64, 0);
        let found = open(written).unwrap().read_all(&Device::cpu()).unwrap();
        assert_eq!((found.element_type(), found.shape()), (dtype.into(), strided.shape()));
        assert_eq!(found.as_ref().bytes(), strided.contiguous().unwrap().as_ref().bytes());
    }

    #[test]
    fn damage_never_panics(changes in prop::collection::vec((0..80usize, 32..127u8), 1..4)) {
        let mut bytes = counting(1, &[3, 4], true, false);
        changes.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        if let Ok(mut reader) = open(bytes) {
            let tensor = reader.read_all(&Device::cpu()).unwrap();
            assert_eq!(tensor.shape(), reader.header().shape);
        }
    }
}

#[test]
fn fortran_order_is_read_across_windows() {
    let mut reader = open(counting(1, &[2500, 1000], true, false)).unwrap();
    for start in (0..2500).step_by(500) {
        let found = reader.read_rows(start..start + 500, &Device::cpu()).unwrap();
        let first = start as u32 * 1000;
        assert!(found.to_vec::<u32>().unwrap().into_iter().eq(first..first + 500_000));
    }
}

#[test]
fn headers_of_python_2_and_of_other_writers_are_read() {
    for header in [
        "{u'descr': u'<i2', u'fortran_order': False, u'shape': (1L, 2L), }    \n",
        "{\"shape\":(1,2),\"fortran_order\":False,\"descr\":\"<i2\"}\n",
        "{'descr': 'int16', 'fortran_order': False, 'shape': (1, 2)}\n",
        "{'descr': '<h', 'fortran_order': False, 'shape': (1, 2)}\n",
    ] {
        let tensor =
            open(file(1, header, &[1, 0, 0, 1])).unwrap().read_all(&Device::cpu()).unwrap();
        assert_eq!((tensor.shape(), tensor.to_vec::<i16>().unwrap()), (&[1, 2][..], vec![1, 256]));
    }
}

#[test]
fn what_cannot_be_read_is_named() {
    let with = |descr: &str, shape: &str| {
        file(
            1,
            &format!("{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}\n"),
            &[0; 8],
        )
    };
    for (bytes, words) in [
        (Vec::new(), "ends before"),
        (b"1.0,2.0\n3.0,4.0\n".into(), "not a .npy file"),
        (file(4, "", &[]), "version is 4.0"),
        ([&file(2, "", &[])[..8], &[255; 4]].concat(), "the limit is"),
        (with("'|O'", "(1,)"), "Python objects"),
        (with("'<U3'", "(1,)"), "strings"),
        (with("[('a', '<f4')]", "(1,)"), "records"),
        (with("'<f4'", "(3,)"), "f32[3] takes 12 bytes, and 8 are there"),
        (with("'<f4'", "(-1,)"), "damaged"),
        (with("'<f4'", &"(".repeat(50_000)), "damaged"),
        (with("'<f4'", &("{{{{{{{".to_owned() + &"1,".repeat(30_000))), "damaged, or"),
        (with("'<f8'", "(4294967296, 4294967296)"), "4294967296"),
    ] {
        let message = open(bytes).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn a_writer_takes_exactly_its_array() {
    let pair = Tensor::from_slice(&Device::cpu(), &[1u8, 2], &[2]).unwrap();
    assert!(Writer::new(Vec::new(), DType::BF16, &[1]).is_err());
    assert!(Writer::new(Vec::new(), DType::I8, &[2]).unwrap().write(pair.as_ref()).is_err());
    let mut writer = Writer::new(Vec::new(), DType::U8, &[3]).unwrap();
    writer.write(pair.as_ref()).unwrap();
    assert!(writer.write(pair.as_ref()).is_err());
    assert!(writer.finish().unwrap_err().to_string().contains("lacks 1 elements"));
}
