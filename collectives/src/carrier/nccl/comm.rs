//! One of NCCL's communicators, which any thread may call and another may abort.
//!
//! It is a blocking one, since a non-blocking one starts a thread for every operation. NCCL frees
//! a communicator when it is aborted, so that must not happen under a call that is waiting for a
//! peer. But within `ncclGroupStart`, an abort only raises the flag that ends such waits, and the
//! freeing is left to `ncclGroupEnd`. In between, the caller is let out.
//!
//! `NCCL_COMM_BLOCKING=0` makes it non-blocking all the same. Then each call is awaited on its own
//! thread and under the lock, since up to 2.26 NCCL keeps that call's state in the thread.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::sync::{Mutex, TryLockError};
use std::time::Duration;

use rankwise_devices::cuda::Current;

use super::api::{Api, Config, Data, Handle, IN_PROGRESS, Outcome, SUCCESS, UniqueId};
use crate::device::NcclOp;
use crate::lock;

const NAP: Duration = Duration::from_micros(100);
const BYTES: c_int = 1;
const SCALAR_ON_HOST: c_int = 1;

/// One of NCCL's operations. Lengths are in bytes, and for a divided buffer those of one part.
#[derive(Clone, Copy, Debug)]
pub(super) enum Primitive {
    AllReduce,
    Reduce { root: usize },
    ReduceScatter,
    Broadcast { root: usize },
    AllGather,
    Send { to: usize },
    Receive { from: usize },
}

/// NCCL's number for a dtype, the bytes of one, and what is done with them.
pub(super) type Reduction = (c_int, usize, NcclOp);

#[derive(Debug)]
pub(super) struct Comm {
    api: &'static Api,
    handle: AtomicPtr<c_void>,
    /// Held by whoever is inside NCCL with the handle, but for the start of an abort.
    in_use: Mutex<()>,
    is_ending: AtomicBool,
}

/// The primitives of one operation, between `ncclGroupStart` and `ncclGroupEnd`.
pub(super) struct Batch {
    api: &'static Api,
    handle: Handle,
    stream: Handle,
    /// NCCL's numbers for the dtype and the reduction, and the bytes of an element.
    codes: (c_int, c_int, usize),
}

impl Comm {
    pub(super) fn new(api: &'static Api) -> Self {
        let (handle, in_use, is_ending) = Default::default();
        Self { api, handle, in_use, is_ending }
    }

    pub(super) fn is_ending(&self) -> bool {
        self.is_ending.load(Ordering::SeqCst)
    }

    /// Runs `calls` as one of NCCL's groups, and waits until they have been carried out.
    fn grouped(&self, calls: impl FnOnce(Handle) -> Outcome) -> Outcome {
        let _in_use = lock(&self.in_use);
        if self.is_ending() {
            return Err("it was aborted".into());
        }
        // SAFETY: they take nothing, and come as a pair on this thread.
        self.api.check("ncclGroupStart", unsafe { (self.api.group_start)() })?;
        let called = calls(self.handle.load(Ordering::SeqCst));
        // SAFETY: as above.
        let mut code = unsafe { (self.api.group_end)() };
        while code == IN_PROGRESS {
            if self.is_ending() {
                return Err("it was aborted".into());
            }
            std::thread::sleep(NAP);
            code = self.state();
        }
        called.and(self.api.check("ncclGroupEnd", code))
    }

    /// The caller holds the lock, and the communicator has not ended.
    fn state(&self) -> c_int {
        let mut state = SUCCESS;
        // SAFETY: a live communicator, and a place for one code.
        match unsafe { (self.api.async_error)(self.handle.load(Ordering::SeqCst), &mut state) } {
            SUCCESS => state,
            code => code,
        }
    }

    /// Waits for the other ranks, or for the end.
    pub(super) fn join(&self, _: &Current<'_>, id: UniqueId, place: (usize, usize)) -> Outcome {
        let (mut handle, mut config) = (null_mut(), Config::new());
        self.grouped(|_| {
            let (rank, size) = (place.0 as c_int, place.1 as c_int);
            // SAFETY: both places outlive the group.
            let code = unsafe { (self.api.init)(&mut handle, size, id, rank, &mut config) };
            // The waiting is still to come, so it can be aborted.
            self.handle.store(handle, Ordering::SeqCst);
            self.api.check("ncclCommInitRankConfig", code)
        })
    }

    /// Queues one operation, of the primitives that `issue` asks for, on the current stream.
    pub(super) fn queue(
        &self,
        current: &Current<'_>,
        reduction: Option<Reduction>,
        issue: impl FnOnce(&Batch) -> Outcome,
    ) -> Outcome {
        let (api, stream) = (self.api, current.stream());
        let (dtype, size, op) = reduction.unwrap_or((BYTES, 1, NcclOp::BuiltIn(0)));
        self.grouped(|handle| {
            let issue = |op| issue(&Batch { api, handle, stream, codes: (dtype, op, size) });
            let factor = match op {
                NcclOp::BuiltIn(op) => return issue(op),
                NcclOp::PreMulSum(factor) => u64::from_ne_bytes(factor),
            };
            let mut op = 0;
            // SAFETY: a live communicator. It copies the factor, and a primitive the reduction.
            unsafe {
                let code = (api.create_op)(&mut op, &factor, dtype, SCALAR_ON_HOST, handle);
                api.check("ncclRedOpCreatePreMulSum", code)?;
                issue(op).and(api.check("ncclRedOpDestroy", (api.destroy_op)(op, handle)))
            }
        })
    }

    /// Reports what has gone wrong in the background. A call that is under way does that itself.
    pub(super) fn inspect(&self) -> Outcome {
        match self.in_use.try_lock() {
            Ok(_in_use) if !self.is_ending() && !self.handle.load(Ordering::SeqCst).is_null() => {
                self.api.check("NCCL", self.state())
            }
            _ => Ok(()),
        }
    }

    /// Cuts short its kernels and any call, waiting for no peer, and frees it. The freeing waits for
    /// the GPU's other streams, and until the graphs that use it are gone.
    pub(super) fn abort(&self, _: &Current<'_>) -> Outcome {
        let Some(handle) = self.begin_end() else { return Ok(()) };
        // SAFETY: a live communicator, which is freed only when nobody uses it or ever will.
        unsafe {
            self.api.check("ncclGroupStart", (self.api.group_start)())?;
            let aborted = self.api.check("ncclCommAbort", (self.api.abort)(handle));
            drop(lock(&self.in_use));
            aborted.and(self.api.check("ncclGroupEnd", (self.api.group_end)()))
        }
    }

    /// Frees it once its work has ended and its graphs are gone.
    pub(super) fn destroy(&self, _: &Current<'_>) -> Outcome {
        let Some(handle) = self.begin_end() else { return Ok(()) };
        drop(lock(&self.in_use));
        // SAFETY: a live communicator, which nobody uses or ever will.
        self.api.check("ncclCommDestroy", unsafe { (self.api.destroy)(handle) })
    }

    /// Turns later calls away. Gives the handle to the first who asks, if there ever is one.
    fn begin_end(&self) -> Option<Handle> {
        if self.is_ending.swap(true, Ordering::SeqCst) {
            return None;
        }
        loop {
            let is_joining = matches!(self.in_use.try_lock(), Err(TryLockError::WouldBlock));
            match self.handle.load(Ordering::SeqCst) {
                handle if !handle.is_null() => return Some(handle),
                _ if is_joining => std::thread::sleep(NAP),
                _ => return None,
            }
        }
    }
}

impl Batch {
    /// A send ignores `to`, and a receive `from`.
    ///
    /// # Safety
    ///
    /// Both are memory of this GPU that is as long as the primitive needs, and stays so until the
    /// stream has passed it.
    pub(super) unsafe fn issue(
        &self,
        primitive: Primitive,
        [from, to]: [Data; 2],
        bytes: usize,
    ) -> Outcome {
        let Self { api, handle: comm, stream, codes: (dtype, op, size) } = *self;
        let count = bytes / size;
        // SAFETY: the caller's promise.
        let (name, code) = unsafe {
            match primitive {
                Primitive::AllReduce => {
                    ("ncclAllReduce", (api.all_reduce)(from, to, count, dtype, op, comm, stream))
                }
                Primitive::Reduce { root } => (
                    "ncclReduce",
                    (api.reduce)(from, to, count, dtype, op, root as c_int, comm, stream),
                ),
                Primitive::ReduceScatter => (
                    "ncclReduceScatter",
                    (api.reduce_scatter)(from, to, count, dtype, op, comm, stream),
                ),
                Primitive::Broadcast { root } => (
                    "ncclBroadcast",
                    (api.broadcast)(from, to, count, dtype, root as c_int, comm, stream),
                ),
                Primitive::AllGather => {
                    ("ncclAllGather", (api.all_gather)(from, to, count, dtype, comm, stream))
                }
                Primitive::Send { to } => {
                    ("ncclSend", (api.send)(from, count, dtype, to as c_int, comm, stream))
                }
                Primitive::Receive { from } => {
                    ("ncclRecv", (api.recv)(to, count, dtype, from as c_int, comm, stream))
                }
            }
        };
        api.check(name, code)
    }
}
