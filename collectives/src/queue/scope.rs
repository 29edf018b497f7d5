//! User code that runs while its thread holds a group's engine: a task, or an update's closure.
//!
//! A call that it makes on the same group would wait for itself. So a task's blocking calls find the
//! engine here, and every other is refused.

use std::cell::RefCell;

use crate::ArgumentError;
use crate::engine::Engine;
use crate::health::Health;

struct Scope {
    /// The address of the group's health.
    group: usize,
    refusal: ArgumentError,
    /// A task's, except during one of its calls.
    engine: Option<Box<Engine>>,
}

thread_local! {
    /// Those that this thread is in, outermost first.
    static SCOPES: RefCell<Vec<Scope>> = const { RefCell::new(Vec::new()) };
}

fn address(group: &Health) -> usize {
    std::ptr::from_ref(group).addr()
}

fn innermost<T>(group: &Health, look: impl FnOnce(&mut Scope) -> T) -> Option<T> {
    let find = |all: &RefCell<Vec<Scope>>| {
        all.borrow_mut().iter_mut().rfind(|it| it.group == address(group)).map(look)
    };
    SCOPES.try_with(find).ok().flatten()
}

/// Runs the closure when it is dropped, also in a panic.
struct Finally<T, F: FnMut(&mut T)>(T, F);

impl<T, F: FnMut(&mut T)> Drop for Finally<T, F> {
    fn drop(&mut self) {
        self.1(&mut self.0);
    }
}

/// Runs `body`, whose calls on the group get `engine`, or else `refusal`.
pub(crate) fn enter<T>(
    group: &Health,
    refusal: ArgumentError,
    engine: &mut Option<Box<Engine>>,
    body: impl FnOnce() -> T,
) -> T {
    let _thread_is_ending = SCOPES.try_with(|all| {
        all.borrow_mut().push(Scope { group: address(group), refusal, engine: engine.take() });
    });
    let _leave = Finally(engine, |engine| {
        if let Ok(Some(scope)) = SCOPES.try_with(|all| all.borrow_mut().pop()) {
            **engine = scope.engine;
        }
    });
    body()
}

/// Why this thread cannot wait for the group's engine, if it cannot.
#[inline]
pub(super) fn refusal(group: &Health) -> Option<ArgumentError> {
    let is_in_any = SCOPES.try_with(|all| !all.borrow().is_empty()) == Ok(true);
    if is_in_any { innermost(group, |scope| scope.refusal.clone()) } else { None }
}

/// Runs `body` with the engine of the task that this thread is in, if it is in one.
pub(super) fn with_engine<T>(group: &Health, body: impl FnOnce(&mut Engine) -> T) -> Option<T> {
    let engine = innermost(group, |scope| scope.engine.take())?;
    let mut taken = Finally(engine, |engine| {
        innermost(group, |scope| scope.engine = engine.take());
    });
    taken.0.as_deref_mut().map(body)
}
