//! Runs what follows an operation, such as the callbacks of its future.
//!
//! These may take the GIL, or wait for other operations, so the group's own thread can't run them.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use crate::exit::CALLBACK_GRACE;
use crate::sync::lock;

/// Callbacks run one at a time, unless one takes this long: it may be waiting for a later one.
const TURN: Duration = Duration::from_millis(100);
const MAX_THREADS: usize = 256;
const MAX_IDLE: Duration = Duration::from_secs(10);

thread_local! {
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

struct Callback {
    run: Box<dyn FnOnce() + Send>,
    /// Another callback asked for it, and is likely to be waiting.
    is_nested: bool,
}

#[derive(Default)]
struct State {
    ready: VecDeque<Callback>,
    /// When the callback whose turn it is began.
    turn: Option<Instant>,
    threads: usize,
    running: usize,
    is_closed: bool,
}

#[derive(Default)]
pub(super) struct Callbacks {
    state: Mutex<State>,
    changed: Condvar,
}

struct Waiting(Arc<Callbacks>, Mutex<Option<Callback>>);

impl Wake for Waiting {
    fn wake(self: Arc<Self>) {
        let Some(callback) = lock(&self.1).take() else { return };
        let mut state = lock(&self.0.state);
        match callback.is_nested {
            true => state.ready.push_front(callback),
            false => state.ready.push_back(callback),
        }
        self.0.find_thread(state);
    }
}

impl Callbacks {
    /// Waking it queues `run`.
    pub(super) fn waker(self: &Arc<Self>, run: impl FnOnce() + Send + 'static) -> Waker {
        let callback = Callback { run: Box::new(run), is_nested: IS_INSIDE.get() };
        Arc::new(Waiting(self.clone(), Mutex::new(Some(callback)))).into()
    }

    /// Sees to it that a thread is free for what is ready.
    fn find_thread(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        if state.ready.is_empty() {
            return;
        }
        if state.threads > state.running || state.threads == MAX_THREADS {
            drop(state);
            return self.changed.notify_all();
        }
        state.threads += 1;
        drop(state);
        let this = self.clone();
        let thread = thread::Builder::new().name("rankwise-future".into());
        if thread.spawn(move || this.serve(MAX_IDLE)).is_err() {
            // Better to hold up the group than never to complete a future.
            self.serve(Duration::ZERO);
        }
    }

    fn serve(self: &Arc<Self>, patience: Duration) {
        let (mut state, mut idle_since) = (lock(&self.state), Instant::now());
        loop {
            let pause = match state.ready.front() {
                Some(next) if next.is_nested => Duration::ZERO,
                Some(_) => {
                    state.turn.map_or(Duration::ZERO, |it| TURN.saturating_sub(it.elapsed()))
                }
                None if state.is_closed || idle_since.elapsed() >= patience => break,
                None => patience,
            };
            if pause.is_zero() {
                state = self.run_next(state);
                idle_since = Instant::now();
            } else {
                let waited = self.changed.wait_timeout(state, pause);
                state = waited.unwrap_or_else(PoisonError::into_inner).0;
            }
        }
        state.threads -= 1;
    }

    fn run_next<'a>(
        self: &'a Arc<Self>,
        mut state: MutexGuard<'a, State>,
    ) -> MutexGuard<'a, State> {
        let Some(Callback { run, is_nested }) = state.ready.pop_front() else { return state };
        let turn = (!is_nested).then(Instant::now);
        state.turn = turn.or(state.turn);
        state.running += 1;
        self.find_thread(state);

        let was_inside = IS_INSIDE.replace(true);
        run();
        IS_INSIDE.set(was_inside);

        let mut state = lock(&self.state);
        state.running -= 1;
        state.turn.take_if(|latest| Some(*latest) == turn);
        if state.is_closed {
            self.changed.notify_all();
        }
        state
    }

    /// Waits for the callbacks of a group whose operations have all ended.
    pub(super) fn drain(&self) {
        let mut state = lock(&self.state);
        state.is_closed = true;
        self.changed.notify_all();
        let own = usize::from(IS_INSIDE.get());
        let is_busy = |it: &mut State| it.running > own || !it.ready.is_empty();
        drop(self.changed.wait_timeout_while(state, CALLBACK_GRACE, is_busy));
    }
}

impl fmt::Debug for Callbacks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Callbacks").finish_non_exhaustive()
    }
}
