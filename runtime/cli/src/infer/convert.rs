//! Gives an array the type that the model takes, if that changes no value.

use anyhow::{Result, bail};
use rankwise_devices::{ElementType, Number, Tensor};
use rankwise_runtime::engine::Port;

use super::file_types::dtype_in_files;

/// `first_row` is the number in its file of the tensor's first row.
pub fn exactly(tensor: Tensor, first_row: usize, port: &Port) -> Result<Tensor> {
    let (Some(from), false) =
        (tensor.element_type().dtype(), tensor.element_type() == port.element_type)
    else {
        return Ok(tensor);
    };
    let to = dtype_in_files(port.element_type);
    let nibbles = match port.element_type {
        ElementType::Quantized(quantization) => Some(quantization.kind().range()),
        _ => None,
    };
    let mut bytes = vec![0; tensor.layout().len() * to.size()];
    for (index, element) in tensor.as_ref().bytes()?.chunks_exact(from.size()).enumerate() {
        let (number, converted) =
            (from.read(element), &mut bytes[index * to.size()..][..to.size()]);
        to.write(number, converted);
        let in_range =
            nibbles.as_ref().is_none_or(|range| range.contains(&(number.to_i128() as _)));
        if !(are_equal(to.read(converted), number) && in_range) {
            let mut place = coordinates(index, tensor.shape());
            place.iter_mut().take(1).for_each(|row| *row += first_row);
            let kind = if nibbles.is_some() { "4 bits".into() } else { to.to_string() };
            bail!(
                "its element {place:?} is {number}, which does not fit {kind} exactly, as the input \
                 {:?} needs. To round it, save the array with `astype`",
                port.name
            );
        }
    }
    if nibbles.is_some() {
        let pack = |pair: &[u8]| pair[0] & 15 | pair.get(1).map_or(0, |high| high << 4);
        bytes = bytes.chunks(2).map(pack).collect();
    }
    Ok(Tensor::from_bytes(tensor.device(), port.element_type, tensor.shape(), &bytes)?)
}

fn coordinates(mut index: usize, shape: &[usize]) -> Vec<usize> {
    let mut found = shape.to_vec();
    for axis in found.iter_mut().rev() {
        (*axis, index) = (index % *axis, index / *axis);
    }
    found
}

fn are_equal(a: Number, b: Number) -> bool {
    match (a, b) {
        (Number::Float(a), Number::Float(b)) => a == b || (a.is_nan() && b.is_nan()),
        (Number::Integer(whole), Number::Float(float))
        | (Number::Float(float), Number::Integer(whole)) => {
            a.to_f64() == b.to_f64() && float as i128 == whole
        }
        _ => a == b,
    }
}
