//! The GPUs of this process, and what it keeps for each.

use std::ffi::{CStr, c_int};
use std::marker::PhantomData;
use std::sync::{Mutex, Once, OnceLock};
use std::{fmt, ptr};

use cudarc::driver::sys::{CUcontext, CUdevice, CUdevice_attribute as Attribute};

use super::api::{Driver, call};
use crate::sys::fork_depth;
use crate::{DeviceId, Error, Result};

/// A GPU. Asking about it makes no context, and takes none of its memory.
pub struct Card {
    pub(super) driver: &'static Driver,
    id: DeviceId,
    handle: CUdevice,
    name: String,
    uuid: [u8; 16],
    compute_capability: (u32, u32),
    multiprocessors: u32,
    memory_bytes: usize,
    /// That of the process that started the driver.
    fork_depth: u32,
    /// The primary context, which is never released.
    context: OnceLock<usize>,
    /// For each ordinal, the attempt to reach that card's memory directly.
    peers: Vec<Once>,
    /// Events to record again, by whether their waiters sleep.
    pub(super) spare_events: [Mutex<Vec<usize>>; 2],
}

pub(super) fn cards() -> Result<&'static [Card]> {
    static CARDS: OnceLock<Result<Vec<Card>>> = OnceLock::new();
    let find = || {
        let (driver, mut count) = (Driver::load()?, 0);
        // SAFETY: the flags must be 0, and the count is a valid place.
        unsafe {
            call!(driver, cuInit(0))?;
            call!(driver, cuDeviceGetCount(&mut count))?;
        }
        (0..count).map(|ordinal| Card::describe(driver, ordinal, count)).collect()
    };
    CARDS.get_or_init(find).as_deref().map_err(Error::clone)
}

impl Card {
    /// The GPUs that the driver shows this process, by ordinal. It starts the driver.
    ///
    /// # Errors
    /// Why there are none: no driver, an old one, no device, or a fork since the driver started.
    pub fn all() -> Result<&'static [Card]> {
        let cards = cards()?;
        cards.first().map_or(Ok(()), Card::require_unforked).map(|()| cards)
    }

    /// The GPU of that name.
    ///
    /// # Errors
    /// [`Error::DeviceUnavailable`], with the reason.
    pub fn get(device: DeviceId) -> Result<&'static Card> {
        let unavailable = |reason| Error::DeviceUnavailable { device, reason };
        let DeviceId::Cuda(ordinal) = device else {
            return Err(unavailable("it is not a CUDA device".into()));
        };
        let cards = cards().map_err(|error| unavailable(error.to_string()))?;
        let card = cards.get(ordinal as usize).ok_or_else(|| {
            unavailable(format!("the number of CUDA devices that are visible is {}", cards.len()))
        })?;
        card.require_unforked().map(|()| card)
    }

    fn describe(driver: &'static Driver, ordinal: c_int, count: c_int) -> Result<Card> {
        let (mut handle, mut name, mut uuid, mut memory_bytes) = (0, [0u8; 256], [0; 16], 0);
        // SAFETY: each pointer is to a place of the right size.
        unsafe {
            call!(driver, cuDeviceGet(&mut handle, ordinal))?;
            call!(driver, cuDeviceGetName(name.as_mut_ptr().cast(), 255, handle))?;
            call!(driver, cuDeviceGetUuid_v2(&mut uuid, handle))?;
            call!(driver, cuDeviceTotalMem_v2(&mut memory_bytes, handle))?;
        }
        let attribute = |which: Attribute| {
            let mut value = 0;
            // SAFETY: a valid place.
            unsafe { call!(driver, cuDeviceGetAttribute(&mut value, which as u32, handle))? };
            Ok::<_, Error>(value.cast_unsigned())
        };
        Ok(Card {
            driver,
            id: DeviceId::Cuda(ordinal.cast_unsigned()),
            handle,
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            uuid,
            compute_capability: (
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            memory_bytes,
            fork_depth: fork_depth(),
            context: OnceLock::new(),
            peers: (0..count).map(|_| Once::new()).collect(),
            spare_events: Default::default(),
        })
    }

    /// Its name as a device.
    pub fn id(&self) -> DeviceId {
        self.id
    }

    /// The model's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What tells it from every other GPU, or slice of a GPU.
    pub fn uuid(&self) -> [u8; 16] {
        self.uuid
    }

    /// Major and minor: `(9, 0)` runs code for `sm_90`.
    pub fn compute_capability(&self) -> (u32, u32) {
        self.compute_capability
    }

    /// The number of its streaming multiprocessors.
    pub fn multiprocessors(&self) -> u32 {
        self.multiprocessors
    }

    /// The size of its memory.
    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    #[inline]
    pub(super) fn require_unforked(&self) -> Result<()> {
        if fork_depth() == self.fork_depth {
            return Ok(());
        }
        let reason = "this process was forked after CUDA had started; spawn it instead".into();
        Err(Error::DeviceUnavailable { device: self.id, reason })
    }

    pub(super) fn context(&self) -> Result<CUcontext> {
        self.require_unforked()?;
        if let Some(&address) = self.context.get() {
            return Ok(ptr::with_exposed_provenance_mut(address));
        }
        let mut context = ptr::null_mut();
        // SAFETY: a valid place. Threads that race all get the same context.
        unsafe { call!(self.driver, cuDevicePrimaryCtxRetain(&mut context, self.handle))? };
        self.context.get_or_init(|| context.expose_provenance());
        Ok(context)
    }

    /// Makes its context current on this thread, until the guard is dropped.
    pub(super) fn enter(&self) -> Result<Entered> {
        let (context, mut current) = (self.context()?, ptr::null_mut());
        // SAFETY: a valid place, and a live context.
        unsafe {
            call!(self.driver, cuCtxGetCurrent(&mut current))?;
            if current != context {
                call!(self.driver, cuCtxPushCurrent_v2(context))?;
            }
        }
        Ok(Entered { pushed: (current != context).then_some(self.driver), thread: PhantomData })
    }

    /// Lets copies from `peer` skip the host where the hardware can. They work either way.
    pub(super) fn enable_peer_access(&self, peer: &Card, _: &Entered) {
        let (DeviceId::Cuda(ordinal), Ok(context)) = (peer.id, peer.context()) else { return };
        self.peers[ordinal as usize].call_once(|| {
            let mut can = 0;
            // SAFETY: a valid place and live handles; our own context is current.
            unsafe {
                (self.driver.cuDeviceCanAccessPeer)(&mut can, self.handle, peer.handle);
                if can != 0 {
                    (self.driver.cuCtxEnablePeerAccess)(context, 0);
                }
            }
        });
    }
}

pub(super) struct Entered {
    pushed: Option<&'static Driver>,
    thread: PhantomData<*const ()>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        if let Some(driver) = self.pushed {
            // SAFETY: a valid place. This thread has pushed a context.
            unsafe { (driver.cuCtxPopCurrent_v2)(&mut ptr::null_mut()) };
        }
    }
}

impl fmt::Debug for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Card({}, {})", self.id, self.name)
    }
}
