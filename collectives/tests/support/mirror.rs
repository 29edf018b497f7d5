//! Buffers on a stream, and tests that run on the CPU's stream and on GPUs alike.
#![allow(unsafe_code, dead_code, reason = "each test binary uses its own part")]

use std::marker::PhantomData;
use std::ops::Range;

use rankwise_devices::{Counter, DType, Device, DeviceId, Element, RawBuffer, Stream, Tensor};

/// Elements on a device, with a stream of their own, and pinned memory to write and read them by.
pub struct Mirror<T> {
    pub stream: Stream,
    len: usize,
    /// The elements, what is to be written, and what has been read.
    starts: [usize; 3],
    _memory: [Tensor; 3],
    element: PhantomData<T>,
}

impl<T: Element> Mirror<T> {
    pub fn new(device: DeviceId, len: usize) -> Self {
        let device = Device::open(device).unwrap();
        let zeros = |device| Tensor::zeros(&device, T::DTYPE, &[len]).unwrap();
        let mut memory = [device.clone(), device.host(), device.host()].map(zeros);
        let start = |it: &mut Tensor| it.as_mut().unwrap().as_mut_ptr().expose_provenance();
        let (stream, starts) = (device.stream().clone(), memory.each_mut().map(start));
        Self { stream, len, starts, _memory: memory, element: PhantomData }
    }

    fn start(&self, which: usize) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.starts[which])
    }

    /// Queues a write of the first elements. The last such write must have ended.
    pub fn write(&mut self, values: &[T]) {
        assert!(values.len() <= self.len);
        // SAFETY: all three are long enough, and outlast the stream's work.
        unsafe {
            self.start(1).copy_from(values.as_ptr(), values.len());
            self.stream.copy_raw(self.start(0).cast(), self.start(1).cast(), size_of_val(values))
        }
        .unwrap();
    }

    /// Queues a read of the first `len` elements.
    pub fn start_reading(&mut self, len: usize) {
        assert!(len <= self.len);
        // SAFETY: as in `write`.
        unsafe {
            self.stream.copy_raw(self.start(2).cast(), self.start(0).cast(), len * size_of::<T>())
        }
        .unwrap();
    }

    /// Waits for the stream, and for nothing else.
    pub fn finish_reading(&mut self) -> &[T] {
        self.stream.synchronize().unwrap();
        // SAFETY: initialised host memory, which the stream is done with.
        unsafe { std::slice::from_raw_parts(self.start(2), self.len) }
    }

    pub fn read_first(&mut self, len: usize) -> &[T] {
        self.start_reading(len);
        &self.finish_reading()[..len]
    }

    pub fn read(&mut self) -> &[T] {
        self.read_first(self.len)
    }

    pub fn lend(&self) -> RawBuffer {
        self.lend_as(0..self.len, T::DTYPE)
    }

    pub fn lend_as(&self, range: Range<usize>, dtype: DType) -> RawBuffer {
        assert!(range.end <= self.len);
        let start = self.start(0).wrapping_add(range.start).cast();
        // SAFETY: the tests keep a mirror until its operations have ended, and otherwise touch it
        // only through its stream.
        unsafe {
            RawBuffer::on(
                self.stream.clone(),
                start,
                range.len() * size_of::<T>() / dtype.size(),
                dtype,
            )
        }
    }

    /// Holds the stream back until the result is dropped. Allocating meanwhile may wait for that.
    pub fn hold(&self) -> Hold {
        let counter = Counter::new(&Device::of(&self.stream)).unwrap();
        self.stream.wait_counter(&counter, 1).unwrap();
        Hold(counter)
    }
}

impl<T> Drop for Mirror<T> {
    fn drop(&mut self) {
        let _the_test_has_looked = self.stream.synchronize();
    }
}

pub struct Hold(Counter);

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.set(1);
    }
}

/// Which device each rank takes.
pub type Placement = fn(usize) -> DeviceId;

/// Makes a test of each listed `fn(Placement)`: on the CPU's stream and with all ranks on one GPU,
/// or with a GPU each and so through NCCL.
#[macro_export]
macro_rules! on_streams {
    (staged: $($staged:ident),*; nccl: $($nccl:ident),*;) => {
        mod cpu {
            $(#[test]
            fn $staged() {
                super::$staged(|_| rankwise_devices::DeviceId::Cpu);
            })*
        }

        #[cfg(feature = "cuda")]
        mod gpu {
            $(#[test]
            #[ignore = "needs a GPU"]
            fn $staged() {
                super::$staged(|_| rankwise_devices::DeviceId::Cuda(0));
            })*
        }

        #[cfg(feature = "cuda")]
        mod two_cards {
            $(#[test]
            #[ignore = "needs a GPU and NCCL"]
            fn $nccl() {
                super::$nccl($crate::mirror::own_card);
            })*
        }
    };
}

/// A card for each rank. Where they run out, ranks pose as different hosts, so that NCCL takes them.
pub fn own_card(rank: usize) -> DeviceId {
    static POSED: std::sync::Once = std::sync::Once::new();
    let cards = DeviceId::available().len() - 1;
    POSED.call_once(|| {
        let own: usize = std::env::var("RANK").unwrap().parse().unwrap();
        // SAFETY: the driver has started, and rankwise reads variables only under Rust's lock.
        unsafe { std::env::set_var("NCCL_HOSTID", format!("host-{}", own / cards)) };
    });
    DeviceId::Cuda((rank % cards) as u32)
}

/// Whether NCCL takes the first two ranks.
pub fn has_nccl(placement: Placement) -> bool {
    placement(0) != placement(1) || std::env::var_os("NCCL_HOSTID").is_some()
}
