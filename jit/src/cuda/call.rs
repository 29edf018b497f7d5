//! Queues one call of a program on a GPU, compiling the variant that it needs.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rankwise_devices::cuda::Card;
use rankwise_devices::{DType, Device, DeviceId, Stream, Tensor};

use super::nvrtc::Nvrtc;
use super::outline::Outline;
use super::plan::Plan;
use super::source::{WHOLE, source, split_names};
use super::variant::Variant;
use super::{Function, Module};
use crate::lower::Schedule;
use crate::native::Cache;
use crate::shapes::Shape;
use crate::strides::Strides;
use crate::{Error, Program, Result};

/// CUDA's limit, since 12.1.
const MOST_PARAMETER_BYTES: usize = 32_764;
/// Thread blocks for each multiprocessor. Enough that the last few leave it idle only briefly.
const MOST_BLOCKS_EACH: usize = 256;

/// A program's code for GPUs.
pub(crate) struct Code {
    outline: Outline,
    cache: Cache,
    loaded: Mutex<Loaded>,
}

type Loaded = HashMap<(DeviceId, Variant), Arc<[Launch]>>;

struct Launch {
    function: Function,
    joins: bool,
    _keeps_it_loaded: Arc<Module>,
}

impl Code {
    /// `schedule` is the program's for the CPU.
    pub fn new(program: &Program, schedule: &Schedule, cache: &Cache) -> Result<Self> {
        let outline = Outline::new(program, schedule)?;
        Ok(Self { outline, cache: cache.clone(), loaded: Mutex::default() })
    }

    /// Fails if nothing can be compiled for this device.
    pub fn require_compiler(device: DeviceId) -> Result<()> {
        Nvrtc::new(Card::get(device)?.compute_capability()).map(drop)
    }

    /// `homes` are the streams of the tensors.
    ///
    /// # Safety
    /// The tensors are the program's, on the stream's device, and broadcast to the shape, which
    /// has no empty dimension but the reduced one. The outputs overlap nothing but the input that
    /// each updates. All scalars are there.
    pub unsafe fn run<'a>(
        &self,
        stream: &Stream,
        homes: impl IntoIterator<Item = &'a Stream>,
        shape: &Shape,
        strides: &Strides,
        scalars: &[u64],
    ) -> Result<()> {
        let multiprocessors = Card::get(stream.device())?.multiprocessors() as usize;
        let plan = Plan::new(&self.outline, strides, shape.lengths(), shape.axis, multiprocessors);
        let (limit, needed) = (MOST_PARAMETER_BYTES, plan.parameter_bytes());
        if needed > limit {
            let what = "bytes of pointers, strides and scalars";
            return Err(Error::TooLargeForGpu { what, limit, needed });
        }
        let key = (stream.device(), plan.variant());
        let (launches, variant) = (self.launches(&key)?, &key.1);

        // It is freed in the stream's order, so it may be dropped once the kernels are queued.
        let allocate =
            || Tensor::for_overwrite(&Device::of(stream), DType::U8, &[plan.scratch_bytes()]);
        let mut scratch = variant.is_split().then(allocate).transpose()?;
        let first = match &mut scratch {
            Some(scratch) => scratch.as_mut()?.as_mut_ptr(),
            None => null_mut(),
        };
        let arguments = plan.arguments(variant, first, scalars);
        let launch = |&Launch { function, joins, .. }: &Launch| {
            let blocks = match joins {
                true => plan.lines.div_ceil(variant.threads / plan.joiners(variant)),
                false => plan.items(variant).div_ceil(variant.items()),
            };
            let grid = [blocks.clamp(1, multiprocessors * MOST_BLOCKS_EACH) as u32, 1, 1];
            let block = [variant.threads as u32, 1, 1];
            // SAFETY: the arguments were laid out for this variant, whose kernels stay within the
            // tensors and the scratch space. The tensors' own streams wait for this one.
            unsafe { function.launch(stream, grid, block, &[arguments.as_ptr().cast()]) }
        };
        stream.borrowing(homes, || launches.iter().try_for_each(launch))?
    }

    fn launches(&self, key @ (device, variant): &(DeviceId, Variant)) -> Result<Arc<[Launch]>> {
        if let Some(launches) = self.loaded().get(key) {
            return Ok(Arc::clone(launches));
        }
        log::debug!("a kernel on {device} needs {variant:?}");
        let module = Module::hold(&self.cache, *device, &source(&self.outline, variant))?;
        let (stages, mut names) = (&self.outline.schedule.stages, Vec::new());
        if variant.is_split() {
            for (index, stage) in stages.iter().enumerate() {
                let [sweep, join] = split_names(index);
                names.extend(stage.sweeps().then_some((sweep, false)));
                names.extend((index + 1 < stages.len()).then_some((join, true)));
            }
        } else {
            names.push((WHOLE.to_owned(), false));
        }
        let find = |(name, joins): (String, _)| {
            let function = module.function(&name)?;
            Ok(Launch { function, joins, _keeps_it_loaded: Arc::clone(&module) })
        };
        let launches: Arc<[Launch]> = names.into_iter().map(find).collect::<Result<_>>()?;
        self.loaded().insert(key.clone(), Arc::clone(&launches));
        Ok(launches)
    }

    fn loaded(&self) -> MutexGuard<'_, Loaded> {
        self.loaded.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
