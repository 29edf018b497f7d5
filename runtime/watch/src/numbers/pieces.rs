//! Cuts tensors into contiguous pieces on the host, so that none is ever copied whole.

use rankwise_devices::{DType, Device, DeviceId, ElementType, Error, Tensor, TensorRef, bf16};

/// The dtype of a tensor's pieces. Quantised values come as the numbers that they stand for, and
/// `bf16` as `f32` unless it is kept.
pub fn dtype_of(element_type: ElementType, keeps_bf16: bool) -> DType {
    element_type.dtype().filter(|&dtype| keeps_bf16 || dtype != DType::BF16).unwrap_or(DType::F32)
}

/// Shows `visit` the elements in row-major order, at most `max_bytes` at a time, as the
/// [`dtype_of`] the tensor. The pieces are contiguous and on the host.
///
/// # Errors
/// If the tensor can't be read, or `visit` fails.
pub fn for_each_piece<E: From<Error>>(
    tensor: TensorRef<'_>,
    keeps_bf16: bool,
    max_bytes: usize,
    mut visit: impl FnMut(TensorRef<'_>) -> Result<(), E>,
) -> Result<(), E> {
    let dtype = dtype_of(tensor.element_type(), keeps_bf16);
    side_by_side(&[tensor], max_bytes / dtype.size(), &mut |pieces| {
        if pieces[0].element_type() == dtype.into() {
            return visit(pieces[0]);
        }
        let wide = Vec::from_iter(pieces[0].as_slice::<bf16>()?.iter().map(|it| it.to_f32()));
        visit(TensorRef::from_slice(&wide, &[wide.len()])?)
    })
}

type Visit<'a, E> = &'a mut dyn FnMut(&[TensorRef<'_>]) -> Result<(), E>;

/// The same for several tensors of one shape, with at most `max_len` elements in a piece.
pub(super) fn side_by_side<E: From<Error>>(
    tensors: &[TensorRef<'_>],
    max_len: usize,
    visit: Visit<'_, E>,
) -> Result<(), E> {
    let (shape, len) = (tensors[0].shape(), tensors[0].layout().len());
    if len == 0 {
        return Ok(());
    }
    if len <= max_len.max(1) {
        let copies = tensors.iter().map(|&tensor| plain_copy(tensor));
        let copies = copies.collect::<Result<Vec<_>, _>>()?;
        let pieces = copies.iter().zip(tensors);
        return visit(&Vec::from_iter(
            pieces.map(|it| it.0.as_ref().map_or(*it.1, Tensor::as_ref)),
        ));
    }
    let axis = shape.iter().position(|&size| size > 1).unwrap_or(0);
    let rows = (max_len / (len / shape[axis])).max(1);
    for start in (0..shape[axis]).step_by(rows) {
        let range = start..shape[axis].min(start + rows);
        let part =
            tensors.iter().map(|it| it.with_layout(it.layout().slice(axis, range.clone(), 1)?));
        side_by_side(&part.collect::<Result<Vec<_>, _>>()?, max_len, visit)?;
    }
    Ok(())
}

/// A copy with plain, contiguous elements on the host, unless the tensor has such.
fn plain_copy(tensor: TensorRef<'_>) -> Result<Option<Tensor>, Error> {
    let is_plain = tensor.element_type().dtype().is_some();
    if is_plain && tensor.device() == DeviceId::Cpu && tensor.layout().is_contiguous() {
        return Ok(None);
    }
    let copy = tensor.to_tensor(&Device::cpu())?;
    Ok(Some(if is_plain { copy } else { copy.dequantize()? }))
}
