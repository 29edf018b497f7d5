//! The 8-bit floats against an oracle that works from their definition, and complex elements.

use rankwise_devices::{
    DType, Device, Element, Number, Tensor, TensorRef, complex64, complex128, f8e4m3, f8e5m2,
};

struct Format {
    fraction_bits: i32,
    bias: i32,
    greatest: u8,
    has_infinity: bool,
    decode: fn(u8) -> f32,
    encode: fn(f32) -> u8,
}

const FORMATS: [Format; 2] = [
    Format {
        fraction_bits: 3,
        bias: 7,
        greatest: 0x7e,
        has_infinity: false,
        decode: |bits| f8e4m3::from_bits(bits).to_f32(),
        encode: |value| f8e4m3::from_f32(value).to_bits(),
    },
    Format {
        fraction_bits: 2,
        bias: 15,
        greatest: 0x7b,
        has_infinity: true,
        decode: |bits| f8e5m2::from_bits(bits).to_f32(),
        encode: |value| f8e5m2::from_f32(value).to_bits(),
    },
];

impl Format {
    /// What seven bits would stand for, if none were set aside for NaN and infinity.
    fn magnitude(&self, bits: u8) -> f64 {
        let unit = 1 << self.fraction_bits;
        let (exponent, fraction) = (i32::from(bits) / unit, i32::from(bits) % unit);
        let significand = f64::from(if exponent == 0 { fraction } else { unit + fraction });
        significand * 2f64.powi(exponent.max(1) - self.bias - self.fraction_bits)
    }

    fn nearest(&self, value: f32) -> u8 {
        let (size, sign) = (f64::from(value.abs()), u8::from(value.is_sign_negative()) << 7);
        let last = self.greatest + u8::from(self.has_infinity);
        let is_nearer_than_next = |&bits: &u8| {
            let middle = (self.magnitude(bits) + self.magnitude(bits + 1)) / 2.0;
            size < middle || size == middle && bits % 2 == 0
        };
        sign | if value.is_nan() {
            0x7f
        } else {
            (0..last).find(is_nearer_than_next).unwrap_or(last)
        }
    }
}

#[test]
fn every_8_bit_float_has_its_value() {
    for format in &FORMATS {
        for bits in 0..=u8::MAX {
            let (found, size) = ((format.decode)(bits), bits & 0x7f);
            assert_eq!(found.is_sign_negative(), bits != size);
            if size <= format.greatest {
                assert_eq!(f64::from(found.abs()), format.magnitude(size), "{bits:#x}");
            } else if format.has_infinity && size == format.greatest + 1 {
                assert!(found.is_infinite());
            } else {
                assert!(found.is_nan(), "{bits:#x}");
            }
        }
    }
    assert_eq!((f8e4m3::MAX.to_f32(), f8e5m2::MAX.to_f32()), (448.0, 57_344.0));
}

/// Every tie has only zeros in its lower 16 bits, so these are all ties and their neighbours.
#[test]
fn an_f32_rounds_to_the_nearest_8_bit_float() {
    for format in &FORMATS {
        for (upper, lower) in
            (0..1 << 16).flat_map(|upper| [(upper, 0), (upper, 1), (upper, 0xffff)])
        {
            let value = f32::from_bits(upper << 16 | lower);
            assert_eq!((format.encode)(value), format.nearest(value), "{value:e}");
        }
    }
}

#[test]
fn a_number_beside_a_tie_is_rounded_once() {
    for dtype in DType::ALL.iter().filter(|it| it.is_float() && it.size() < 8) {
        let half = 0.5f64.powi(dtype.digits() as i32);
        for (off, expected) in [(1e-14, 1.0 + 2.0 * half), (0.0, 1.0), (-1e-14, 1.0)] {
            let mut bytes = vec![0; dtype.size()];
            dtype.write(Number::Float(1.0 + half + off), &mut bytes);
            assert_eq!(dtype.read(&bytes), Number::Float(expected), "{dtype}");
        }
    }
}

#[test]
fn a_complex_element_keeps_both_parts() {
    let number = Number::Complex(1.5, -2.0);
    assert_eq!(complex64::from_number(number), complex64 { re: 1.5, im: -2.0 });
    assert_eq!(number.to_string(), "1.5-2.0i");
    assert!(!Number::Complex(0.0, f64::NAN).is_finite());
    let components = [DType::Complex32, DType::Complex128, DType::I16].map(DType::component);
    assert_eq!(components, [DType::F16, DType::F64, DType::I16]);
}

#[test]
fn complex_elements_are_copied_whole_and_need_only_the_alignment_of_a_part() {
    let elements = [0.0, 1.0, 2.0, 3.0].map(|re| complex128 { re, im: -re });
    let square = Tensor::from_slice(&Device::cpu(), &elements, &[2, 2]).unwrap();
    let transposed = square.with_layout(square.layout().permute(&[1, 0]).unwrap()).unwrap();
    assert_eq!(transposed.to_vec::<complex128>().unwrap(), [0, 2, 1, 3].map(|at| elements[at]));

    let floats = [0.0f32, 1.0, 2.0];
    for pair in floats.windows(2) {
        let tensor = TensorRef::from_slice(pair, &[2]).unwrap();
        let one = rankwise_devices::Layout::contiguous(&[1]).unwrap();
        let found = tensor.view_as(DType::Complex64, one).unwrap().to_vec::<complex64>().unwrap();
        assert_eq!(found, [complex64 { re: pair[0], im: pair[1] }]);
    }
}
