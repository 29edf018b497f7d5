//! Tensors whose bytes can be taken as they lie.

use rankwise_devices::{Device, Result, Tensor, TensorRef};

/// Whether the elements follow each other from the start of a byte.
pub fn is_packed(tensor: TensorRef<'_>) -> bool {
    tensor.layout().is_packed(tensor.element_type())
}

/// The tensor itself if it is contiguous on that kind of device, and otherwise a copy that is.
pub fn packed_on(tensor: &Tensor, device: &Device) -> Result<Tensor> {
    let suits = tensor.device().id() == device.id() && is_packed(tensor.as_ref());
    if suits { Ok(tensor.clone()) } else { tensor.to_device(device) }
}
