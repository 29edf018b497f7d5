//! What streams, copies and allocators need of a GPU. Only the `driver` module implements it, so
//! everything above is the same code with and without the feature `cuda`.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use crate::{DeviceId, Result};

/// A number in host memory.
pub(crate) type Word = Arc<dyn Deref<Target = AtomicU32> + Send + Sync>;

/// Rows of `width` bytes, each a pitch after the one before.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "only a GPU's queue reads it"))]
pub(crate) struct Rows {
    pub(crate) count: usize,
    pub(crate) width: usize,
    pub(crate) target_pitch: usize,
    pub(crate) source_pitch: usize,
}

/// The unsafe methods queue work. Their addresses must be valid, and free of conflicting use, until
/// it has ended.
pub(crate) trait GpuStream: Send + Sync {
    fn device(&self) -> DeviceId;
    fn uuid(&self) -> [u8; 16];
    /// Never that of another stream on the device, even a destroyed one.
    fn id(&self) -> u64;
    #[cfg(feature = "cuda")]
    fn handle(&self) -> *mut std::ffi::c_void;
    fn is_capturing(&self) -> Result<bool>;
    /// A zero that every GPU can address.
    fn pinned_word(&self) -> Result<Word>;

    /// A thread that waits for the event `sleeps`, or else may spin.
    fn record(&self, sleeps: bool) -> Result<Arc<dyn GpuEvent>>;
    fn wait(&self, event: &dyn GpuEvent) -> Result<()>;
    fn synchronize(&self) -> Result<()>;
    /// Notes `bytes` of staging that are in use until `end`, and waits if too many are.
    fn throttle(&self, bytes: usize, end: Arc<dyn GpuEvent>) -> Result<()>;

    unsafe fn clear(&self, target: *mut u8, bytes: usize) -> Result<()>;
    unsafe fn copy(&self, target: *mut u8, source: *const u8, bytes: usize) -> Result<()>;
    /// From the memory of `peer` to this device's.
    unsafe fn fetch(
        &self,
        target: *mut u8,
        source: *const u8,
        bytes: usize,
        peer: DeviceId,
    ) -> Result<()>;
    /// Within this device. False, with nothing queued, if the driver won't take the pitches.
    unsafe fn copy_rows(&self, target: *mut u8, source: *const u8, rows: Rows) -> Result<bool>;
    unsafe fn write_word(&self, word: *mut u32, value: u32) -> Result<()>;
    unsafe fn await_word(&self, word: *mut u32, value: u32) -> Result<()>;
}

pub(crate) trait GpuEvent: Send + Sync {
    /// That of the stream on which it was recorded.
    fn stream_id(&self) -> u64;
    #[cfg(feature = "cuda")]
    fn handle(&self) -> *mut std::ffi::c_void;
    /// Also true if the device has failed.
    fn is_completed(&self) -> bool;
    fn synchronize(&self) -> Result<()>;
}
