//! Lends a group's engine to the thread that runs a task, for the task's blocking calls.

use std::cell::RefCell;

use super::Queue;
use crate::engine::Engine;
use crate::progress::AbortOnPanic;
use crate::{ArgumentError, Error};

thread_local! {
    /// The tasks that this thread is in, by their queue's address. A call takes the engine out.
    static LENT: RefCell<Vec<(usize, Option<Engine>)>> = const { RefCell::new(Vec::new()) };
}

fn address(queue: &Queue) -> usize {
    std::ptr::from_ref(queue).addr()
}

fn swap(queue: &Queue, engine: &mut Option<Engine>) {
    LENT.with_borrow_mut(|all| {
        let lent = all.iter_mut().find(|(owner, _)| *owner == address(queue));
        lent.into_iter().for_each(|(_, lent)| std::mem::swap(lent, engine));
    });
}

/// Moves the engine back to where it was, also in a panic.
struct Moved<'a> {
    queue: &'a Queue,
    engine: &'a mut Option<Engine>,
    ends_task: bool,
}

impl Drop for Moved<'_> {
    fn drop(&mut self) {
        swap(self.queue, self.engine);
        if self.ends_task {
            LENT.with_borrow_mut(Vec::pop);
        }
    }
}

pub(super) fn lend<T>(queue: &Queue, engine: &mut Option<Engine>, task: impl FnOnce() -> T) -> T {
    LENT.with_borrow_mut(|all| all.push((address(queue), engine.take())));
    let _moved = Moved { queue, engine, ends_task: true };
    task()
}

pub(super) fn is_inside(queue: &Queue) -> bool {
    let is_lent = |all: &RefCell<Vec<_>>| all.borrow().iter().any(|(it, _)| *it == address(queue));
    LENT.try_with(is_lent).unwrap_or(false)
}

/// Runs a blocking call of the task that this thread is in.
#[inline(never)]
pub(super) fn with_engine<T>(
    queue: &Queue,
    body: impl FnOnce(&mut Engine) -> Result<T, Error>,
) -> Result<T, Error> {
    let mut engine = None;
    swap(queue, &mut engine);
    let moved = Moved { queue, engine: &mut engine, ends_task: false };
    let engine = moved.engine.as_mut().ok_or(ArgumentError::InsideTask)?;
    let on_panic = AbortOnPanic(&queue.health, || ());
    let result = body(engine);
    std::mem::forget(on_panic);
    result
}
