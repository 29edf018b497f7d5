//! Devices, and their names.

use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, LazyLock};

use crate::{Allocator, CachingAllocator, Error, Result, Stream, SystemAllocator};

/// The name of a device. It prints and parses as `cpu` or `cuda:0`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum DeviceId {
    /// The host's processors and memory.
    #[default]
    Cpu,
    /// An NVIDIA GPU, by its ordinal.
    Cuda(u32),
}

impl DeviceId {
    /// The devices that can be opened, the CPU first.
    pub fn available() -> Vec<DeviceId> {
        vec![Self::Cpu]
    }

    /// Whether the device can be opened. If not, [`Device::open`] says why.
    pub fn is_available(self) -> bool {
        Self::available().contains(&self)
    }

    /// Refuses memory that the host cannot address.
    #[inline]
    pub(crate) fn require_host(self) -> Result<()> {
        match self {
            Self::Cpu => Ok(()),
            actual => Err(Error::WrongDevice { expected: Self::Cpu, actual }),
        }
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.pad("cpu"),
            Self::Cuda(ordinal) => f.pad(&format!("cuda:{ordinal}")),
        }
    }
}

impl FromStr for DeviceId {
    type Err = Error;

    /// Ignores case and surrounding space. A missing ordinal is 0.
    fn from_str(name: &str) -> Result<Self> {
        let text = name.trim().to_ascii_lowercase();
        let (kind, ordinal) = text.split_once(':').unwrap_or((&text, "0"));
        match (kind, ordinal.parse()) {
            ("cpu", Ok(0)) => Ok(Self::Cpu),
            ("cuda", Ok(ordinal)) => Ok(Self::Cuda(ordinal)),
            _ => Err(Error::UnknownDevice { name: name.to_owned() }),
        }
    }
}

/// How much freed memory the CPU's default allocator keeps for reuse.
const HOST_CACHE_BYTES: usize = 256 << 20;

static HOST_ALLOCATOR: LazyLock<Arc<dyn Allocator>> =
    LazyLock::new(|| Arc::new(CachingAllocator::new(Arc::new(SystemAllocator), HOST_CACHE_BYTES)));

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

    /// Opens the named device.
    ///
    /// # Errors
    /// [`Error::DeviceUnavailable`], with the reason.
    pub fn open(id: DeviceId) -> Result<Device> {
        match id {
            DeviceId::Cpu => Ok(Self::cpu()),
            DeviceId::Cuda(_) => Err(Error::DeviceUnavailable {
                device: id,
                reason: "this build of rankwise has no CUDA support".to_owned(),
            }),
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
    /// None on the CPU.
    pub fn new_stream(&self) -> Result<Stream> {
        Ok(Stream::host())
    }
}
