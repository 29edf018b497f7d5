//! candle's CPU storage as the buffers that collectives take.

use std::ops::Range;

use candle_core::backend::BackendStorage;
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Device, Storage, Tensor};
use float8::F8E4M3;
use rankwise_collectives::{Buffer, BufferMut, Dynamic, View, ViewMut, f8e4m3};

use crate::{Error, Result};

/// The dtypes that can be moved. Ranks name one to each other by its place here.
pub(crate) const DTYPES: [DType; 10] = {
    use DType::*;
    [U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3]
};

/// Evaluates `$plain` for the storage of a type that collectives know, and `$fp8` for candle's fp8.
macro_rules! match_storage {
    ($storage:expr, $data:ident => $plain:expr, $fp8:expr) => {
        match $storage {
            CpuStorage::U32($data) => $plain,
            CpuStorage::I16($data) => $plain,
            CpuStorage::I32($data) => $plain,
            CpuStorage::I64($data) => $plain,
            CpuStorage::BF16($data) => $plain,
            CpuStorage::F16($data) => $plain,
            CpuStorage::F32($data) => $plain,
            CpuStorage::F64($data) => $plain,
            CpuStorage::F8E4M3($data) => $fp8,
            CpuStorage::U8($data)
            | CpuStorage::F6E2M3($data)
            | CpuStorage::F6E3M2($data)
            | CpuStorage::F4($data)
            | CpuStorage::F8E8M0($data) => $plain,
        }
    };
}

pub(crate) fn check_movable(tensor: &Tensor) -> Result<()> {
    check_device(tensor.device())?;
    match tensor.dtype() {
        dtype if DTYPES.contains(&dtype) => Ok(()),
        dtype => Err(Error::DType { dtype, action: "sent" }),
    }
}

fn check_device(device: &Device) -> Result<()> {
    match device {
        Device::Cpu => Ok(()),
        Device::Cuda(_) => Err(Error::Device("CUDA")),
        Device::Metal(_) => Err(Error::Device("Metal")),
    }
}

fn view(storage: &CpuStorage, range: Range<usize>) -> View<'_> {
    match_storage!(storage, data => View::from(&data[range]),
        View::from(bytemuck::cast_slice::<F8E4M3, f8e4m3>(&data[range])))
}

/// Lends a tensor's elements in row-major order. Only a strided tensor is copied.
pub(crate) fn read<T>(tensor: &Tensor, use_it: impl FnOnce(View<'_>) -> Result<T>) -> Result<T> {
    check_movable(tensor)?;
    if tensor.elem_count() == 0 {
        // Its offset may lie beyond its storage.
        return use_it(Flat::zeros(tensor.dtype(), 0)?.view());
    }
    let tensor = tensor.detach().contiguous()?;
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { return Err(Error::Device("GPU")) };
    use_it(view(storage, layout.start_offset()..layout.start_offset() + tensor.elem_count()))
}

/// Elements that become a tensor without being copied.
#[derive(Debug)]
pub(crate) struct Flat(CpuStorage);

impl Flat {
    pub(crate) fn zeros(dtype: DType, len: usize) -> Result<Self> {
        macro_rules! allocate {
            ($($name:ident)*) => {
                match dtype {
                    $(DType::$name => bytemuck::try_zeroed_vec(len).map(CpuStorage::$name),)*
                    _ => return Err(Error::DType { dtype, action: "sent" }),
                }
            };
        }
        allocate!(U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3).map(Self).map_err(|()| {
            Error::Argument(format!("there is no memory for {len} x {}", dtype.as_str()))
        })
    }

    pub(crate) fn copy_of(tensor: &Tensor) -> Result<Self> {
        let mut flat = Self::zeros(tensor.dtype(), tensor.elem_count())?;
        flat.put(0, tensor)?;
        Ok(flat)
    }

    /// Copies in a tensor of the same dtype, from element `start` on.
    pub(crate) fn put(&mut self, start: usize, tensor: &Tensor) -> Result<()> {
        let start = start * self.dtype().size_in_bytes();
        read(tensor, |view| {
            let from = view.bytes();
            self.view_mut().write(|to| to[start..][..from.len()].copy_from_slice(from));
            Ok(())
        })
    }

    pub(crate) fn dtype(&self) -> DType {
        self.0.dtype()
    }

    pub(crate) fn into_storage(self) -> CpuStorage {
        self.0
    }

    pub(crate) fn into_tensor(self, shape: &[usize]) -> Tensor {
        Tensor::from_storage(Storage::Cpu(self.0), shape, BackpropOp::none(), false)
    }
}

impl Buffer for Flat {
    type Element = Dynamic;

    fn view(&self) -> View<'_> {
        view(&self.0, 0..match_storage!(&self.0, data => data.len(), data.len()))
    }
}

impl BufferMut for Flat {
    fn view_mut(&mut self) -> ViewMut<'_> {
        match_storage!(&mut self.0, data => ViewMut::from(&mut data[..]),
            ViewMut::from(bytemuck::cast_slice_mut::<F8E4M3, f8e4m3>(data)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Built without a GPU, candle can name such a device but make no tensor on it.
    #[test]
    fn a_gpu_is_refused_with_the_way_out() {
        let cuda = check_device(&Device::Cuda(candle_core::CudaDevice)).unwrap_err().to_string();
        assert!(cuda.contains("on a CUDA device") && cuda.contains("to_device(&Device::Cpu)"));
        let metal = check_device(&Device::Metal(candle_core::MetalDevice));
        assert!(matches!(metal, Err(Error::Device("Metal"))));
    }
}
