//! The table of C functions. `python/rankwise/c10d/rankwise.h` declares it, and says what each does.
//!
//! The backend is its only caller, and keeps to that header: handles are live, pointers cover their
//! counts, and a span's memory is left to its operation until that has ended.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{ptr, slice};

use rankwise_collectives::{DType, ProcessGroup, RawBuffer, ReduceOp, SharedBuffer, Stream};
use rankwise_devices::{DeviceId, cuda};

use super::backend::Backend;
use super::error::{Fault, Outcome};
use super::handover;
use super::part::Part;
use super::pending::Pending;
use super::step::{Kind, Operands, Step};
use super::store::{Call, Request, TorchStore};
use crate::exit::{self, Delay};
use crate::sync::lock;

/// PyTorch has about 130 streams a GPU, but programs may bring their own.
const MAX_STREAMS: usize = 4096;

type Group = Arc<Backend>;
type Work = Arc<Pending>;
type Status = Option<Box<Fault>>;
type Out<'a, T> = &'a mut MaybeUninit<Box<T>>;

/// A pointer and a count, as C passes them.
#[repr(C)]
struct List<T>(*const T, usize);

impl<T> List<T> {
    fn of(items: &[T]) -> Self {
        Self(items.as_ptr(), items.len())
    }

    #[inline]
    fn items(&self) -> &[T] {
        // SAFETY: see the module's comment. An empty list may be null.
        if self.1 == 0 { &[] } else { unsafe { slice::from_raw_parts(self.0, self.1) } }
    }
}

type Bytes = List<u8>;

#[repr(C)]
struct Span {
    data: *mut u8,
    len: usize,
    dtype: DType,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct RawStream {
    device: i32,
    handle: *mut c_void,
}

#[repr(C)]
struct RawStep {
    kind: Kind,
    reduction: u8,
    peer: i32,
    tag: i64,
    inputs: List<Span>,
    outputs: List<Span>,
    counts: List<usize>,
}

#[repr(C)]
struct RawStore {
    context: Context,
    call: extern "C" fn(Context, Request, Bytes, Bytes, Bytes, &mut Vec<u8>) -> bool,
    host: Bytes,
    port: u16,
}

/// What a C++ function wants back.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Context(*mut c_void);

// SAFETY: the header tells C++ that its functions are called from other threads.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl RawStore {
    fn adopt(&self) -> TorchStore<impl Call> {
        let Self { context, call, port, .. } = *self;
        let call = move |request, [key, first, second]: [&[u8]; 3]| {
            let mut reply = Vec::new();
            let [key, first, second] = [key, first, second].map(Bytes::of);
            let has_succeeded = call(context, request, key, first, second, &mut reply);
            if has_succeeded { Ok(reply) } else { Err(reply) }
        };
        TorchStore::new(call, &String::from_utf8_lossy(self.host.items()), port)
    }
}

impl RawStream {
    /// `None` for the host.
    #[inline]
    fn adopt(self) -> Outcome<Option<Stream>> {
        u32::try_from(self.device).ok().map(|device| self.on_gpu(device)).transpose()
    }

    fn on_gpu(self, device: u32) -> Outcome<Stream> {
        static KNOWN: Mutex<BTreeMap<(u32, usize), Stream>> = Mutex::new(BTreeMap::new());
        let (mut known, key) = (lock(&KNOWN), (device, self.handle.addr()));
        if let Some(stream) = known.get(&key) {
            return Ok(stream.clone());
        }
        if known.len() == MAX_STREAMS {
            known.clear();
        }
        // SAFETY: PyTorch never destroys its streams. Whoever gives it an external one must keep
        // that alive for as long as the group.
        let stream = unsafe { cuda::stream_from_raw(DeviceId::Cuda(device), self.handle) };
        Ok(known.entry(key).or_insert(stream.map_err(Fault::refusal)?).clone())
    }
}

impl RawStep {
    #[inline]
    fn read(&self, stream: Option<&Stream>) -> Step {
        use ReduceOp::*;
        // SAFETY: see the module's comment.
        let buffer = |&Span { data, len, dtype }: &Span| unsafe {
            match stream {
                Some(stream) => RawBuffer::on(stream.clone(), data, len, dtype),
                None => RawBuffer::new(data, len, dtype),
            }
        };
        let none = Span { data: ptr::null_mut(), len: 0, dtype: DType::U8 };
        let one = |spans: &[Span]| buffer(spans.first().unwrap_or(&none));
        let all = |spans: &[Span]| spans.iter().map(buffer).collect();
        let (inputs, outputs) = (self.inputs.items(), self.outputs.items());
        Step {
            kind: self.kind,
            op: [Sum, Avg, Product, Min, Max, And, Or, Xor][usize::from(self.reduction % 8)],
            peer: usize::try_from(self.peer).unwrap_or(usize::MAX),
            tag: self.tag.cast_unsigned(),
            operands: match outputs.len() {
                0 | 1 => Operands::One(one(inputs), one(outputs)),
                _ => Operands::Coalesced(all(inputs), all(outputs)),
            },
            counts: self.counts.items().to_vec(),
        }
    }
}

fn limit(milliseconds: i64) -> Option<Duration> {
    let limit = Duration::from_millis(u64::try_from(milliseconds).ok().filter(|&it| it > 0)?);
    Some(limit.min(rankwise_settings::NO_LIMIT))
}

fn give<T>(outcome: Outcome<T>, out: Out<'_, T>) -> Status {
    outcome.map(|value| out.write(Box::new(value))).err()
}

/// `RwApi`: its size, and then the functions in this order.
#[repr(C)]
pub(super) struct Api<const N: usize>(usize, [*const (); N]);

// SAFETY: it is never written.
unsafe impl<const N: usize> Sync for Api<N> {}

macro_rules! table {
    ($($function:ident),*) => {
        pub(super) static API: Api<{ [$(stringify!($function)),*].len() }> =
            Api(size_of::<Api<{ [$(stringify!($function)),*].len() }>>(), [$($function as *const ()),*]);
    };
}

table!(
    dtype,
    join,
    join_apart,
    subgroup,
    twin,
    shrink,
    borrow,
    disown,
    hand_over,
    are_same,
    reply,
    timeout,
    set_timeout,
    has_failed,
    uses_nccl,
    is_capturing,
    is_on_one_host,
    shared_memory,
    release_memory,
    refuse,
    abort,
    close,
    leave,
    release_group,
    run,
    sum_concatenated,
    start,
    start_task,
    is_completed,
    wait,
    precede,
    error,
    source,
    is_attended,
    when_completed,
    release_pending,
    refusal,
    show,
    release_error
);

extern "C" fn dtype(name: Bytes) -> i32 {
    let found = DType::ALL.iter().find(|it| it.long_name().as_bytes() == name.items());
    found.map_or(-1, |it| it.code().into())
}

extern "C" fn join(
    store: &RawStore,
    rank: usize,
    size: usize,
    job_ranks: *const usize,
    timeout: i64,
    out: Out<'_, Group>,
) -> Status {
    let job_ranks = List(job_ranks, size);
    give(Backend::join(&store.adopt(), (rank, size), job_ranks.items(), limit(timeout)), out)
}

extern "C" fn join_apart(
    store: &RawStore,
    rank: usize,
    size: usize,
    patience: i64,
    timeout: i64,
    out: Out<'_, Group>,
) -> Status {
    give(Backend::join_apart(&store.adopt(), (rank, size), limit(patience), limit(timeout)), out)
}

extern "C" fn subgroup(
    group: &Group,
    ranks: *const usize,
    count: usize,
    timeout: i64,
    out: Out<'_, Group>,
) -> Status {
    give(group.subgroup(List(ranks, count).items(), limit(timeout)), out)
}

extern "C" fn twin(group: &Group, out: Out<'_, Group>) -> Status {
    give(group.twin(), out)
}

extern "C" fn shrink(
    group: &Group,
    ranks: *const usize,
    count: usize,
    timeout: i64,
    is_default: bool,
    out: Out<'_, Group>,
) -> Status {
    give(group.shrink(List(ranks, count).items(), limit(timeout), is_default), out)
}

extern "C" fn borrow() -> Option<Box<Group>> {
    handover::take().map(|group| Box::new(Backend::borrow(group)))
}

extern "C" fn disown(group: &Group) {
    group.disown();
}

extern "C" fn hand_over(group: &Group, is_loan: bool) {
    handover::put(if is_loan { group.group.shared().clone() } else { group.hand_over() });
}

extern "C" fn are_same(one: &Group, other: &Group) -> bool {
    Arc::ptr_eq(one.group.shared(), other.group.shared())
}

extern "C" fn reply(reply: &mut Vec<u8>, bytes: Bytes) {
    reply.extend_from_slice(bytes.items());
}

extern "C" fn timeout(group: &Group) -> i64 {
    group.group.timeout().as_millis().try_into().unwrap_or(i64::MAX)
}

extern "C" fn set_timeout(group: &Group, timeout: i64) -> Status {
    let timeout = limit(timeout).unwrap_or(rankwise_settings::NO_LIMIT);
    group.group.set_timeout(timeout).err().map(|error| group.fault(error))
}

extern "C" fn has_failed(group: &Group) -> bool {
    group.group.error().inspect(crate::group::note_shown).is_some()
}

extern "C" fn uses_nccl(group: &Group) -> bool {
    group.group.uses_nccl()
}

extern "C" fn is_capturing(stream: RawStream) -> bool {
    matches!(stream.adopt(), Ok(Some(stream)) if stream.is_capturing().unwrap_or(false))
}

extern "C" fn is_on_one_host(group: &Group) -> bool {
    let group = &group.group;
    (0..group.size()).all(|rank| rank == group.rank() || group.shares_memory_with(rank))
}

extern "C" fn shared_memory(
    group: &Group,
    bytes: usize,
    data: &mut *mut u8,
    out: Out<'_, SharedBuffer<u8>>,
) -> Status {
    let buffer = group.shared_memory(bytes);
    give(
        buffer.map(|mut buffer| {
            *data = buffer.as_mut_ptr();
            buffer
        }),
        out,
    )
}

extern "C" fn release_memory(memory: Box<SharedBuffer<u8>>) {
    drop(memory);
}

extern "C" fn refuse(group: &Group) {
    let _the_caller_has_an_error = group.call(|| {
        group.group.refuse();
        Ok(())
    });
}

extern "C" fn abort(group: &Group, reason: Bytes) {
    group.group.abort(&String::from_utf8_lossy(reason.items()));
}

extern "C" fn close(group: &Group) -> Status {
    group.close().err()
}

extern "C" fn leave(group: &Group, reason: Bytes) -> Status {
    group.leave(&String::from_utf8_lossy(reason.items())).err()
}

extern "C" fn release_group(group: Box<Group>) {
    group.release();
}

extern "C" fn run(
    group: &Group,
    steps: *const RawStep,
    count: usize,
    stream: RawStream,
    timeout: i64,
) -> Status {
    let steps = List(steps, count);
    let run = |stream: Option<Stream>| {
        group.run(steps.items().iter().map(|it| it.read(stream.as_ref())), limit(timeout))
    };
    stream.adopt().inspect_err(|_| refuse(group)).and_then(run).err()
}

extern "C" fn sum_concatenated(
    group: &Group,
    parts: *const Span,
    count: usize,
    factor: f64,
) -> Status {
    // SAFETY: see the module's comment.
    let buffer = |&Span { data, len, dtype }: &Span| unsafe { RawBuffer::new(data, len, dtype) };
    let mut parts = Vec::from_iter(List(parts, count).items().iter().map(buffer));
    group.call(|| group.group.all_reduce_concatenated(&mut parts, factor)).err()
}

extern "C" fn start(
    group: &Group,
    steps: *const RawStep,
    count: usize,
    stream: RawStream,
    is_blocking: bool,
    out: Out<'_, Work>,
) -> Status {
    let steps = List(steps, count);
    let start = |stream: Option<Stream>| {
        let parts = steps.items().iter().map(|it| it.read(stream.as_ref()).start(&group.group));
        let start = || Pending::start(group, parts);
        if is_blocking { ProcessGroup::in_stream(start) } else { start() }
    };
    let is_collective = steps.items().iter().any(|it| !matches!(it.kind, Kind::Send | Kind::Recv));
    let stream = stream.adopt().inspect_err(|_| {
        if is_collective {
            refuse(group)
        }
    });
    give(stream.and_then(start).map(Pending::tracked), out)
}

extern "C" fn start_task(
    group: &Group,
    task: extern "C" fn(Context) -> Status,
    context: Context,
    bytes: usize,
    out: Out<'_, Work>,
) -> Status {
    let task = move |_: &_, _: &mut ()| task(context).map_or(Ok(()), |it| Err(it.into_error()));
    let start = || Box::new(group.group.start_task((), bytes, task)) as Box<dyn Part>;
    give(Pending::start(group, std::iter::once_with(start)), out)
}

extern "C" fn is_completed(work: &Work) -> bool {
    work.is_completed()
}

extern "C" fn wait(work: &Work, timeout: i64) -> Status {
    work.wait(limit(timeout)).err()
}

extern "C" fn precede(work: &Work, stream: RawStream) -> Status {
    let precede =
        |stream: Option<Stream>| stream.map_or_else(|| work.wait(None), |it| work.precede(&it));
    stream.adopt().and_then(precede).err()
}

extern "C" fn error(work: &Work) -> Status {
    work.error()
}

extern "C" fn source(work: &Work) -> i64 {
    work.source().and_then(|it| it.try_into().ok()).unwrap_or(-1)
}

extern "C" fn is_attended(work: &Work) -> bool {
    python_lives() && !work.is_inherited()
}

extern "C" fn when_completed(
    work: &Work,
    callback: extern "C" fn(Context, bool),
    context: Context,
) {
    work.when_completed(move || {
        let _running = Delay::for_callback();
        if python_lives() {
            callback(context, !exit::has_begun());
        }
    });
}

extern "C" fn release_pending(work: Box<Work>) {
    drop(work);
}

extern "C" fn refusal(reason: Bytes) -> Box<Fault> {
    Fault::refusal(String::from_utf8_lossy(reason.items()))
}

extern "C" fn show(error: &mut Fault) -> Bytes {
    Bytes::of(error.show().as_bytes())
}

extern "C" fn release_error(error: Box<Fault>) {
    drop(error);
}

fn python_lives() -> bool {
    // SAFETY: it may be called at any time, from any thread.
    unsafe { pyo3::ffi::Py_IsInitialized() != 0 }
}
