//! The operations on the CPU that are neither kernels nor products.

use std::fmt::Display;
use std::ops::AddAssign;

use rankwise_devices::{DType, Element, ElementType, Layout, QuantizedKind, TensorMut, TensorRef};

use crate::Fault;

type Outcome = Result<(), Fault>;

pub fn copy(
    parts: &[TensorRef<'_>],
    windows: &[Layout],
    clear: bool,
    whole: &mut TensorMut<'_>,
) -> Outcome {
    if clear {
        whole.clear()?;
    }
    for (part, window) in parts.iter().zip(windows) {
        whole.reborrow().with_layout(*window)?.copy_from(*part)?;
    }
    Ok(())
}

pub fn lookup(table: TensorRef<'_>, indices: TensorRef<'_>, rows: &mut TensorMut<'_>) -> Outcome {
    let (count, table) = (table.shape()[0], table.bytes()?);
    let width = table.len() / count.max(1);
    rows.view_mut()?.write(|rows| {
        for_each_index(indices, count, &mut |at, index| {
            rows[at * width..][..width].copy_from_slice(&table[index * width..][..width]);
        })
    })
}

pub fn pick(rows: TensorRef<'_>, indices: TensorRef<'_>, picked: &mut TensorMut<'_>) -> Outcome {
    let (count, size) = (rows.shape()[rows.shape().len() - 1], rows.element_type().bits() / 8);
    let rows = rows.bytes()?;
    picked.view_mut()?.write(|picked| {
        for_each_index(indices, count, &mut |at, index| {
            picked[at * size..][..size]
                .copy_from_slice(&rows[(at * count + index) * size..][..size]);
        })
    })
}

pub fn scatter(rows: TensorRef<'_>, indices: TensorRef<'_>, table: &mut TensorMut<'_>) -> Outcome {
    fn add<T: Element + Default + AddAssign>(
        rows: &[T],
        indices: TensorRef<'_>,
        table: &mut TensorMut<'_>,
    ) -> Outcome {
        let (count, table) = (table.shape()[0], table.as_mut_slice::<T>()?);
        let width = table.len() / count.max(1);
        table.fill(T::default());
        for_each_index(indices, count, &mut |at, index| {
            let sums = table[index * width..][..width].iter_mut();
            sums.zip(&rows[at * width..][..width]).for_each(|(sum, term)| *sum += *term);
        })
    }
    match rows.element_type().dtype() {
        Some(DType::F64) => add(rows.as_slice::<f64>()?, indices, table),
        _ => add(rows.as_slice::<f32>()?, indices, table),
    }
}

/// Calls `visit` with each index's place and value, and fails at the first that is not below `count`.
pub fn for_each_index(
    indices: TensorRef<'_>,
    count: usize,
    visit: &mut dyn FnMut(usize, usize),
) -> Outcome {
    fn each<T: Element + Display + TryInto<usize>>(
        indices: TensorRef<'_>,
        count: usize,
        visit: &mut dyn FnMut(usize, usize),
    ) -> Outcome {
        for (at, &index) in indices.as_slice::<T>()?.iter().enumerate() {
            match index.try_into() {
                Ok(index) if index < count => visit(at, index),
                _ => {
                    return Err(
                        format!("index {index}, at place {at}, is not in 0..{count}").into()
                    );
                }
            }
        }
        Ok(())
    }
    let each = match indices.element_type().dtype() {
        Some(DType::I8) => each::<i8>,
        Some(DType::I16) => each::<i16>,
        Some(DType::I32) => each::<i32>,
        Some(DType::U8) => each::<u8>,
        Some(DType::U16) => each::<u16>,
        Some(DType::U32) => each::<u32>,
        Some(DType::U64) => each::<u64>,
        _ => each::<i64>,
    };
    each(indices, count, visit)
}

pub fn positions(positions: &mut TensorMut<'_>) -> Outcome {
    positions.as_mut_slice::<i64>()?.iter_mut().zip(0..).for_each(|(slot, at)| *slot = at);
    Ok(())
}

/// From 4-bit values to bytes, or back.
pub fn repack(source: TensorRef<'_>, target: &mut TensorMut<'_>) -> Outcome {
    let (from, to) = (source.bytes()?, target.bytes_mut()?);
    if let ElementType::Quantized(quantization) = source.element_type() {
        let is_signed = quantization.kind() == QuantizedKind::I4;
        for (at, byte) in to.iter_mut().enumerate() {
            let half = from[at / 2] >> (at % 2 * 4) & 15;
            *byte = if is_signed && half > 7 { half | 0xF0 } else { half };
        }
    } else {
        for (byte, pair) in to.iter_mut().zip(from.chunks(2)) {
            *byte = pair[0] & 15 | pair.get(1).map_or(0, |high| high << 4);
        }
    }
    Ok(())
}
