//! Open devices.

use std::sync::{Arc, LazyLock};

use crate::{
    Allocator, CachingAllocator, Counter, DeviceId, Error, Result, Stream, SystemAllocator,
};

impl DeviceId {
    /// The devices that can be opened, the CPU first.
    ///
    /// With the feature `cuda` this starts the driver, which a child forked later cannot use.
    pub fn available() -> Vec<DeviceId> {
        #[cfg(feature = "cuda")]
        let gpus = crate::driver::Card::all().unwrap_or_default().iter().map(|card| card.id());
        #[cfg(not(feature = "cuda"))]
        let gpus = [];
        [Self::Cpu].into_iter().chain(gpus).collect()
    }

    /// Whether the device can be opened. If not, [`Device::open`] says why.
    pub fn is_available(self) -> bool {
        self == Self::Cpu || Self::available().contains(&self)
    }
}

/// How much freed memory the CPU's default allocator keeps for reuse.
const HOST_CACHE_BYTES: usize = 256 << 20;

static HOST_ALLOCATOR: LazyLock<Arc<dyn Allocator>> =
    LazyLock::new(|| Arc::new(CachingAllocator::new(Arc::new(SystemAllocator), HOST_CACHE_BYTES)));

/// The allocator of an open device's own memory, or of the host memory that is `pinned` for it.
#[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
pub(crate) fn usual_allocator(device: DeviceId, pinned: bool) -> Arc<dyn Allocator> {
    #[cfg(feature = "cuda")]
    if let Some(pool) = crate::driver::pool(device, pinned) {
        return pool.clone();
    }
    HOST_ALLOCATOR.clone()
}

/// An open device: its name, an allocator and a default stream. Clones share all three.
#[derive(Clone, Debug)]
pub struct Device {
    id: DeviceId,
    allocator: Arc<dyn Allocator>,
    stream: Stream,
}

impl Device {
    /// The host. Every call shares one allocator, which keeps up to 256 MiB for reuse, but gives a
    /// new default stream, so that unrelated parts of a program never queue behind each other.
    pub fn cpu() -> Device {
        Self { id: DeviceId::Cpu, allocator: HOST_ALLOCATOR.clone(), stream: Stream::host() }
    }

    /// Opens the named device. As on the CPU, every call for a GPU shares one allocator, and gives
    /// a new default stream.
    ///
    /// # Errors
    /// [`Error::DeviceUnavailable`], with the reason.
    pub fn open(id: DeviceId) -> Result<Device> {
        match id {
            DeviceId::Cpu => Ok(Self::cpu()),
            #[cfg(feature = "cuda")]
            DeviceId::Cuda(_) => crate::driver::open(id).map(|stream| Self::of(&stream)),
            #[cfg(not(feature = "cuda"))]
            DeviceId::Cuda(_) => Err(Error::DeviceUnavailable {
                device: id,
                reason: "this build of rankwise has no CUDA support (the feature `cuda`)".into(),
            }),
        }
    }

    /// The device of `stream`, with its usual allocator, and that stream as the default.
    pub fn of(stream: &Stream) -> Device {
        Self {
            id: stream.device(),
            allocator: usual_allocator(stream.device(), false),
            stream: stream.clone(),
        }
    }

    /// The CPU, with memory that this device copies to and from without waiting: pinned for a GPU,
    /// of which up to 4 GiB is kept for reuse. For the CPU it is a clone.
    pub fn host(&self) -> Device {
        match self.id {
            DeviceId::Cpu => self.clone(),
            gpu => Self { allocator: usual_allocator(gpu, true), ..Self::cpu() },
        }
    }

    /// The same device and allocator, with `stream` as the default.
    ///
    /// # Errors
    /// [`Error::WrongDevice`] if the stream belongs to another device.
    pub fn with_stream(&self, stream: Stream) -> Result<Device> {
        match stream.device() {
            id if id == self.id => Ok(Self { id, allocator: self.allocator.clone(), stream }),
            actual => Err(Error::WrongDevice { expected: self.id, actual }),
        }
    }

    /// The same device and default stream, with tensors taken from `allocator`.
    ///
    /// # Errors
    /// [`Error::WrongDevice`] if the allocator serves another device.
    pub fn with_allocator(&self, allocator: Arc<dyn Allocator>) -> Result<Device> {
        match allocator.device() {
            id if id == self.id => Ok(Self { id, allocator, stream: self.stream.clone() }),
            actual => Err(Error::WrongDevice { expected: self.id, actual }),
        }
    }

    /// The device's name.
    #[inline]
    pub fn id(&self) -> DeviceId {
        self.id
    }

    /// What tells a GPU from every other, whichever ordinal a process knows it by.
    pub fn uuid(&self) -> Option<[u8; 16]> {
        self.stream.gpu().map(|gpu| gpu.uuid())
    }

    /// Where its tensors' memory comes from.
    #[inline]
    pub fn allocator(&self) -> &Arc<dyn Allocator> {
        &self.allocator
    }

    /// The default stream.
    #[inline]
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Another stream, which runs independently of the rest.
    ///
    /// # Errors
    /// If a GPU's driver refuses.
    pub fn new_stream(&self) -> Result<Stream> {
        Self::open(self.id).map(|device| device.stream)
    }
}

impl Counter {
    /// A counter for the CPU's streams and, if `device` is a GPU, for those of every GPU.
    ///
    /// # Errors
    /// If memory runs out.
    pub fn new(device: &Device) -> Result<Counter> {
        Self::for_stream(device.stream())
    }
}
