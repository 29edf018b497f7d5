//! A reliable endpoint, with registered bounce buffers for each peer.
//!
//! The provider is given no other memory, and this is freed only after the endpoint has closed. So
//! no operation ever has to be cancelled, which not every provider can do.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::{c_int, c_void};
use std::os::fd::RawFd;
use std::{io, mem, ptr, slice};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::abi::*;
use super::library::Info;

/// The longest message.
pub(super) const SLOT_BYTES: usize = 64 << 10;
/// How many messages may be posted for one peer in each direction.
const SLOTS: usize = 8;
/// The slots for sending, those for receiving, and a context for each.
const LANE_BYTES: usize = 2 * SLOTS * (SLOT_BYTES + size_of::<fi_context2>());
pub(super) const MAX_NAME_BYTES: usize = 256;

/// One of libfabric's objects, all of which start with a `fid`. Dropping it closes it.
#[derive(Debug)]
struct Object<T>(*mut T);

impl<T> Object<T> {
    fn open(info: &Info, call: &str, open: impl FnOnce(*mut *mut T) -> c_int) -> io::Result<Self> {
        let mut raw = ptr::null_mut();
        info.library.check(call, open(&mut raw) as isize)?;
        Ok(Self(raw))
    }

    fn fid(&self) -> *mut fid {
        self.0.cast()
    }

    fn bind<U>(&self, other: &Object<U>, flags: u64) -> isize {
        // SAFETY: both are open.
        unsafe { ((*(*self.fid()).ops).bind)(self.fid(), other.fid(), flags) as isize }
    }

    fn enable(&self) -> isize {
        // SAFETY: it is open, and the command has no argument.
        unsafe { ((*(*self.fid()).ops).control)(self.fid(), FI_ENABLE, ptr::null_mut()) as isize }
    }

    /// Says whether it is closed now.
    fn close(&mut self) -> bool {
        // SAFETY: it is open, and is not used once it has closed.
        if !self.0.is_null() && unsafe { ((*(*self.fid()).ops).close)(self.fid()) } == 0 {
            self.0 = ptr::null_mut();
        }
        self.0.is_null()
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        self.close();
    }
}

/// A lane's memory.
#[derive(Debug)]
struct Buffers(*mut c_void);

impl Buffers {
    fn new() -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, at an address of the kernel's choice.
        unsafe {
            let buffers =
                Self(mm::mmap_anonymous(ptr::null_mut(), LANE_BYTES, access, MapFlags::PRIVATE)?);
            // After a fork, a write would otherwise move this process off the pages that the card has.
            mm::madvise(buffers.0, LANE_BYTES, Advice::LinuxDontFork)?;
            Ok(buffers)
        }
    }

    fn slot(&self, slot: usize) -> *mut c_void {
        self.0.wrapping_byte_add(slot * SLOT_BYTES)
    }

    fn context(&self, slot: usize) -> *mut c_void {
        self.slot(2 * SLOTS).wrapping_byte_add(slot * size_of::<fi_context2>())
    }
}

impl Drop for Buffers {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing is posted in it.
        let _ = unsafe { mm::munmap(self.0, LANE_BYTES) };
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Slot {
    Free,
    /// It belongs to the provider.
    Posted,
    /// It holds a message of this length, which is yet to be posted or to be taken.
    Full(usize),
}

/// All traffic with one peer. A peer that has stopped therefore holds up no other.
#[derive(Debug)]
struct Lane {
    region: Object<fid_mr>,
    buffers: Buffers,
    slots: [Slot; 2 * SLOTS],
    /// The tag of messages from the peer, which only it is told.
    tag: u64,
    /// The peer's address, and the tag of messages to it.
    destination: Option<(u64, u64)>,
    unsent: VecDeque<usize>,
    /// The slots in the order in which they were posted, which is that of the messages.
    receiving: VecDeque<usize>,
}

/// The fields close in this order.
#[derive(Debug)]
pub(super) struct Endpoint {
    endpoint: Object<fid_ep>,
    lanes: Vec<Lane>,
    /// The lanes by the address of their first context.
    contexts: BTreeMap<usize, usize>,
    queue: Object<fid_cq>,
    addresses: Object<fid_av>,
    domain: Object<fid_domain>,
    fabric: Object<fid_fabric>,
    pub(super) info: Info,
    /// What peers address it by.
    pub(super) name: Vec<u8>,
    /// Readable when there is progress to make, if the provider has such a descriptor.
    pub(super) wait: Option<RawFd>,
}

// SAFETY: `FI_THREAD_DOMAIN` lets any thread use the objects, one at a time, as `&mut self` has it.
unsafe impl Send for Endpoint {}

impl Endpoint {
    pub(super) fn open(info: Info, peers: usize) -> io::Result<Self> {
        let (library, none) = (info.library, ptr::null_mut());
        if info.longest_message() < SLOT_BYTES {
            return Err(io::Error::other(format!("{}'s messages are too short", info.provider())));
        }
        // SAFETY: each object is open when its table is used, and zeros are valid attributes. The
        // name and the descriptor have the room that the calls are told of or expect.
        unsafe {
            let fabric = Object::open(&info, "fi_fabric", |it| {
                (library.fabric)((*info.raw()).fabric_attr, it, none)
            })?;
            let domain = Object::open(&info, "fi_domain", |it| {
                ((*(*fabric.0).ops).domain)(fabric.0, info.raw(), it, none)
            })?;
            let calls = *(*domain.0).ops;
            let mut attributes = fi_av_attr { count: peers, ..mem::zeroed() };
            attributes.r#type = (*(*info.raw()).domain_attr).av_type;
            let addresses = Object::open(&info, "fi_av_open", |it| {
                (calls.av_open)(domain.0, &mut attributes, it, none)
            })?;
            let open_queue = |wait_obj| {
                let size = 2 * SLOTS * peers.min(info.most_receives() / SLOTS).max(64);
                let mut attributes =
                    fi_cq_attr { size, format: FI_CQ_FORMAT_MSG, wait_obj, ..mem::zeroed() };
                Object::open(&info, "fi_cq_open", |it| {
                    (calls.cq_open)(domain.0, &mut attributes, it, none)
                })
            };
            let (queue, can_wait) = match open_queue(FI_WAIT_FD) {
                Ok(queue) => (queue, true),
                Err(_) => (open_queue(FI_WAIT_NONE)?, false),
            };
            let endpoint = Object::open(&info, "fi_endpoint", |it| {
                (calls.endpoint)(domain.0, info.raw(), it, none)
            })?;
            library.check("fi_ep_bind", endpoint.bind(&addresses, 0))?;
            library.check("fi_ep_bind", endpoint.bind(&queue, FI_SEND | FI_RECV))?;
            library.check("fi_enable", endpoint.enable())?;

            let (mut name, mut len) = (vec![0u8; MAX_NAME_BYTES], MAX_NAME_BYTES);
            let getname = (*(*endpoint.0).cm).getname;
            let code = getname(endpoint.fid(), name.as_mut_ptr().cast(), &mut len);
            library.check("fi_getname", code as isize)?;
            name.truncate(len);

            let (mut fd, control): (RawFd, _) = (-1, (*(*queue.fid()).ops).control);
            let has_fd = can_wait && control(queue.fid(), FI_GETWAIT, (&raw mut fd).cast()) == 0;
            let (wait, (lanes, contexts)) = (has_fd.then_some(fd), Default::default());
            Ok(Self {
                endpoint,
                lanes,
                contexts,
                queue,
                addresses,
                domain,
                fabric,
                info,
                name,
                wait,
            })
        }
    }

    /// Makes room for another peer's messages, and returns the lane's number.
    pub(super) fn add_lane(&mut self, secret: u64) -> io::Result<usize> {
        let (number, most) = (self.lanes.len(), self.info.most_receives() / SLOTS);
        if number == most {
            return Err(io::Error::other(format!(
                "{} has receives for only {most} peers (raise FI_OFI_RXM_RX_SIZE or FI_EFA_RX_SIZE)",
                self.info.provider()
            )));
        }
        let (buffers, key) = (Buffers::new()?, number as u64 + 1);
        // SAFETY: the memory is mapped until the region has closed.
        let region = Object::open(&self.info, "fi_mr_reg", |it| unsafe {
            let (register, access) = ((*(*self.domain.0).mr).reg, FI_SEND | FI_RECV);
            let len = 2 * SLOTS * SLOT_BYTES;
            register(self.domain.fid(), buffers.0, len, access, 0, key, 0, it, ptr::null_mut())
        })?;
        if self.info.binds_memory_to_endpoint() {
            self.info.library.check("fi_mr_bind", region.bind(&self.endpoint, 0))?;
            self.info.library.check("fi_mr_enable", region.enable())?;
        }
        let mut tag = secret & self.info.tag_mask();
        while self.lanes.iter().any(|lane| lane.tag == tag) {
            tag = tag.wrapping_add(1) & self.info.tag_mask();
        }
        self.contexts.insert(buffers.context(0).addr(), number);
        let (slots, (destination, unsent, receiving)) =
            ([Slot::Free; 2 * SLOTS], Default::default());
        self.lanes.push(Lane { region, buffers, slots, tag, destination, unsent, receiving });
        Ok(number)
    }

    pub(super) fn tag(&self, lane: usize) -> u64 {
        self.lanes[lane].tag
    }

    /// Tells a lane where its peer is, unless it knows.
    pub(super) fn direct(&mut self, lane: usize, name: &[u8], tag: u64) -> io::Result<()> {
        if self.lanes[lane].destination.is_some() {
            return Ok(());
        }
        // The provider goes by the format for the length, so a short name must not end the memory.
        let (mut padded, mut address) = ([0u64; MAX_NAME_BYTES / 8 + 1], FI_ADDR_UNSPEC);
        // SAFETY: the table is open, and no more is copied than fits.
        let count = unsafe {
            let (table, to) = (self.addresses.0, padded.as_mut_ptr().cast::<u8>());
            to.copy_from(name.as_ptr(), name.len().min(MAX_NAME_BYTES));
            ((*(*table).ops).insert)(table, to.cast(), 1, &mut address, 0, ptr::null_mut())
        };
        if self.info.library.check("fi_av_insert", count as isize)? != 1 {
            return Err(io::Error::other("libfabric does not accept the peer's address"));
        }
        self.lanes[lane].destination = Some((address, tag));
        Ok(())
    }

    pub(super) fn has_room(&self, lane: usize) -> bool {
        self.lanes[lane].slots[..SLOTS].contains(&Slot::Free)
    }

    /// Copies `parts` into one message for [`post`](Self::post). The lane must have room.
    pub(super) fn enqueue(&mut self, lane: usize, parts: [&[u8]; 3]) {
        let lane = &mut self.lanes[lane];
        let slot = lane.slots[..SLOTS].iter().position(|&slot| slot == Slot::Free);
        let slot = slot.expect("the lane has room");
        // SAFETY: a free slot is ours.
        let room = unsafe { slice::from_raw_parts_mut(lane.buffers.slot(slot).cast(), SLOT_BYTES) };
        let len = parts.iter().fold(0, |len, part| {
            room[len..][..part.len()].copy_from_slice(part);
            len + part.len()
        });
        lane.slots[slot] = Slot::Full(len);
        lane.unsent.push_back(slot);
    }

    pub(super) fn discard_unsent(&mut self, lane: usize) {
        let Lane { unsent, slots, .. } = &mut self.lanes[lane];
        unsent.drain(..).for_each(|slot| slots[slot] = Slot::Free);
    }

    /// Posts the lane's free receives and its messages, and says whether the provider took them all.
    pub(super) fn post(&mut self, lane: usize) -> io::Result<bool> {
        let (endpoint, library, lane) = (self.endpoint.0, self.info.library, &mut self.lanes[lane]);
        let is_taken = |call, code| match code == -FI_EAGAIN as isize {
            true => Ok(false),
            false => library.check(call, code).map(|_| true),
        };
        // SAFETY: both objects are open.
        let (calls, key) = unsafe { (*(*endpoint).tagged, (*lane.region.0).mem_desc) };
        while let Some(slot) = (SLOTS..2 * SLOTS).find(|&slot| lane.slots[slot] == Slot::Free) {
            let (bytes, context) = (lane.buffers.slot(slot), lane.buffers.context(slot));
            // SAFETY: the slot and its context are left alone until the operation completes.
            let code = unsafe {
                (calls.recv)(endpoint, bytes, SLOT_BYTES, key, FI_ADDR_UNSPEC, lane.tag, 0, context)
            };
            if !is_taken("fi_trecv", code)? {
                return Ok(false);
            }
            lane.slots[slot] = Slot::Posted;
            lane.receiving.push_back(slot);
        }
        while let (Some(&slot), Some((address, tag))) = (lane.unsent.front(), lane.destination)
            && let Slot::Full(len) = lane.slots[slot]
        {
            let (bytes, context) = (lane.buffers.slot(slot), lane.buffers.context(slot));
            // SAFETY: as above.
            let code = unsafe { (calls.send)(endpoint, bytes, len, key, address, tag, context) };
            if !is_taken("fi_tsend", code)? {
                return Ok(false);
            }
            lane.slots[slot] = Slot::Posted;
            lane.unsent.pop_front();
        }
        Ok(true)
    }

    /// Takes the lane's next message, if it has come.
    pub(super) fn take(&mut self, lane: usize) -> Option<&[u8]> {
        let lane = &mut self.lanes[lane];
        let slot = *lane.receiving.front()?;
        let Slot::Full(len) = lane.slots[slot] else { return None };
        lane.receiving.pop_front();
        lane.slots[slot] = Slot::Free;
        // SAFETY: the receive is complete, and the borrow keeps it from being posted again.
        Some(unsafe { slice::from_raw_parts(lane.buffers.slot(slot).cast(), len) })
    }

    /// Lets the provider work, tells `note` the lane and the outcome of each operation that has
    /// ended, and says whether any has. An error is one that belongs to no lane.
    pub(super) fn progress(
        &mut self,
        mut note: impl FnMut(usize, io::Result<()>),
    ) -> io::Result<bool> {
        let (queue, library) = (self.queue.0, self.info.library);
        let mut entries = [fi_cq_msg_entry { op_context: ptr::null_mut(), flags: 0, len: 0 }; 16];
        // SAFETY: the queue is open, and has entries of this format.
        let count =
            unsafe { ((*(*queue).ops).read)(queue, entries.as_mut_ptr().cast(), entries.len()) };
        if count == -FI_EAVAIL as isize {
            let mut room = [0u64; GROWN_BYTES / 8];
            let entry = room.as_mut_ptr().cast::<fi_cq_err_entry>();
            // SAFETY: there is room for the entry, and zeros ask for no details.
            let (count, entry) = unsafe { (((*(*queue).ops).readerr)(queue, entry, 0), *entry) };
            if count == 1 {
                let error = library.error("transfer", entry.err.saturating_abs());
                match self.complete(entry.op_context, None) {
                    Some(lane) => note(lane, Err(error)),
                    // A provider also reports on its own operations, and on strangers' connections.
                    None => log::debug!("{error}"),
                }
            }
            return Ok(count == 1);
        }
        if count == -FI_EAGAIN as isize {
            return Ok(false);
        }
        let entries = &entries[..library.check("fi_cq_read", count)?];
        for entry in entries {
            self.complete(entry.op_context, Some(entry.len)).inspect(|&lane| note(lane, Ok(())));
        }
        Ok(!entries.is_empty())
    }

    /// Takes back the slot that `context` stands for, and returns its lane.
    fn complete(&mut self, context: *mut c_void, len: Option<usize>) -> Option<usize> {
        let (&first, &number) = self.contexts.range(..=context.addr()).next_back()?;
        let (lane, slot) =
            (&mut self.lanes[number], (context.addr() - first) / size_of::<fi_context2>());
        let state = lane.slots.get_mut(slot).filter(|state| **state == Slot::Posted)?;
        match len.filter(|_| slot >= SLOTS) {
            Some(len) => *state = Slot::Full(len.min(SLOT_BYTES)),
            None => {
                *state = Slot::Free;
                lane.receiving.retain(|&other| other != slot);
            }
        }
        Some(number)
    }

    /// Whether the provider has nothing left to do before [`wait`](Self::wait) becomes readable.
    /// After any answer but success, it need never become so.
    pub(super) fn may_sleep(&mut self) -> bool {
        let (fabric, mut queue) = (self.fabric.0, self.queue.fid());
        // SAFETY: both are open, and the queue has a descriptor.
        self.wait.is_none()
            || unsafe { (*(*fabric).ops).trywait.is_some_and(|it| it(fabric, &mut queue, 1) == 0) }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // An endpoint may refuse to close while memory is bound to it.
        if !self.endpoint.close() {
            self.lanes.iter_mut().for_each(|lane| _ = lane.region.close());
        }
        if !self.endpoint.close() {
            // The card may still write there.
            mem::forget(mem::take(&mut self.lanes));
        }
    }
}
