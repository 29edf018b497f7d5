//! Who makes a call: a site in one word, which the call can record with a single store.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fmt;
use std::marker::PhantomData;
use std::panic::Location;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Instant;

use super::Site;

/// Generated code could make new sites without end, and each is kept for good.
const MAX_SITES: usize = 1 << 16;
/// Set in the address of a [`Site`], and clear in that of a [`Location`].
const IS_SITE: usize = 1;
const _: () = assert!(align_of::<Site>() > IS_SITE && align_of::<Location<'_>>() > IS_SITE);

thread_local! {
    static ENTERED: Cell<Option<Caller>> = const { Cell::new(None) };
}

static INTERPRETER: OnceLock<&'static dyn Interpreter> = OnceLock::new();

/// What runs the user's code, in a process where that is not Rust.
pub trait Interpreter: Sync {
    /// The line of the user's code for which this thread is making a call. Every call asks.
    fn caller(&self) -> Option<Caller>;

    /// Where the program is now, in at most `max_bytes` of text, or else why that is not known.
    ///
    /// The thread that answers other ranks asks, while the program may be stuck with any lock held.
    /// So this must take none of them, must not call a group, and must stop at `deadline`.
    fn stack(&self, max_bytes: usize, deadline: Instant) -> String;
}

/// Has all groups of this process ask `interpreter`. Only the first counts.
pub fn set_interpreter(interpreter: &'static dyn Interpreter) {
    INTERPRETER.get_or_init(|| interpreter);
}

#[inline]
pub(super) fn interpreter() -> Option<&'static dyn Interpreter> {
    INTERPRETER.get().copied()
}

/// A [`Site`] in this process, as cheap to copy as a reference.
///
/// A call is credited to the line that made it. A library passes that on to its own caller with
/// `#[track_caller]`, or for all that it does in a function like this:
///
/// ```
/// use rankwise_collectives::site::Caller;
/// use rankwise_collectives::{Error, ProcessGroup};
///
/// #[track_caller]
/// fn wait_twice(world: &ProcessGroup) -> Result<(), Error> {
///     let _caller = Caller::here().enter();
///     (0..2).try_for_each(|_| world.barrier())
/// }
/// # wait_twice(&ProcessGroup::from_env()?)?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Caller(NonNull<()>);

// SAFETY: it stands for a `&'static Location` or a `&'static Site`, and both are `Send` and `Sync`.
unsafe impl Send for Caller {}
// SAFETY: as above.
unsafe impl Sync for Caller {}

impl Caller {
    /// The one that this thread has [entered](Self::enter), or else the
    /// [interpreter's](Interpreter), or else the line of Rust that calls this.
    #[inline]
    #[track_caller]
    pub fn here() -> Self {
        match ENTERED.get().or_else(|| interpreter()?.caller()) {
            Some(caller) => caller,
            None => Location::caller().into(),
        }
    }

    /// Takes a lock, so keep the result. It is `None` once the process has 65,536 different ones.
    pub fn at(file: &str, line: u32) -> Option<Self> {
        Self::of(Site::new(file, line))
    }

    /// [`at`](Self::at) for any site.
    pub fn of(site: Site) -> Option<Self> {
        static KNOWN: Mutex<BTreeSet<&'static Site>> = Mutex::new(BTreeSet::new());
        let mut known = crate::lock(&KNOWN);
        let site = match known.get(&site) {
            Some(&site) => site,
            None if known.len() == MAX_SITES => return None,
            None => &*Box::leak(Box::new(site)),
        };
        known.insert(site);
        Some(Self(NonNull::from(site).cast().map_addr(|address| address | IS_SITE)))
    }

    /// Its file and line.
    pub fn site(self) -> Site {
        let pointer = self.0.as_ptr();
        if pointer.addr() & IS_SITE != 0 {
            // SAFETY: only `of` sets the bit, in the address of a site that it has leaked.
            return unsafe { &*pointer.map_addr(|it| it & !IS_SITE).cast::<Site>() }.clone();
        }
        // SAFETY: any other was made from a `&'static Location`.
        let location = unsafe { &*pointer.cast::<Location<'static>>() };
        Site::new(location.file(), location.line())
    }

    /// Credits this thread's calls to it until the result is dropped, and those of the
    /// [tasks](crate::ProcessGroup::start_task) that it starts meanwhile.
    #[inline]
    pub fn enter(self) -> Entered {
        Entered::new(Some(self))
    }

    /// What a task that is started here is credited to. With `None` its calls keep their own lines.
    #[track_caller]
    pub(crate) fn of_task() -> Option<Self> {
        if ENTERED.get().is_some() || interpreter().is_some() { Some(Self::here()) } else { None }
    }
}

impl From<&'static Location<'static>> for Caller {
    #[inline]
    fn from(location: &'static Location<'static>) -> Self {
        Self(NonNull::from(location).cast())
    }
}

impl fmt::Debug for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.site())
    }
}

/// The time for which a thread's calls are credited to a [`Caller`].
#[derive(Debug)]
#[must_use = "it counts only until it is dropped"]
pub struct Entered {
    outer: Option<Caller>,
    on_this_thread: PhantomData<*const ()>,
}

impl Entered {
    #[inline]
    pub(crate) fn new(caller: Option<Caller>) -> Self {
        Self { outer: ENTERED.replace(caller), on_this_thread: PhantomData }
    }
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        ENTERED.set(self.outer);
    }
}

#[derive(Debug, Default)]
pub(crate) struct AtomicCaller(AtomicPtr<()>);

impl AtomicCaller {
    #[inline]
    pub(crate) fn set(&self, caller: Caller) {
        // A loop's calls then leave the cache line shared.
        if !ptr::eq(self.0.load(Ordering::Relaxed), caller.0.as_ptr()) {
            self.0.store(caller.0.as_ptr(), Ordering::Release);
        }
    }

    pub(crate) fn get(&self) -> Option<Caller> {
        NonNull::new(self.0.load(Ordering::Acquire)).map(Caller)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entered_caller_counts_until_it_is_dropped() {
        let foreign = Caller::at("train.py", 41).unwrap();
        assert_eq!(foreign.0, Caller::at("train.py", 41).unwrap().0);
        let entered = foreign.enter();
        drop(Caller::here().enter());
        assert_eq!(Caller::here().site(), Site::new("train.py", 41));
        drop(entered);
        assert_eq!(Caller::here().site(), Site::new(file!(), line!()));
    }
}
