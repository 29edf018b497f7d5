//! One of the library's operations within a call of PyTorch's.

use std::any::Any;
use std::fmt::Debug;
use std::task::Waker;
use std::time::Duration;

use rankwise_collectives::{Error, Stream, Work};

/// A [`Work`] of any type.
pub(super) trait Part: Any + Debug + Send + Sync {
    fn is_completed(&self) -> bool;

    fn wait_completed(&self, limit: Option<Duration>) -> bool;

    fn wake_when_completed(&self, waker: &Waker);

    fn synchronize_stream(&self, stream: &Stream) -> Result<(), Error>;

    fn error(&self) -> Option<Error>;
}

impl<T: Send + 'static, B: Send + 'static> Part for Work<T, B> {
    fn is_completed(&self) -> bool {
        self.is_completed()
    }

    fn wait_completed(&self, limit: Option<Duration>) -> bool {
        self.wait_completed(limit)
    }

    fn wake_when_completed(&self, waker: &Waker) {
        self.wake_when_completed(waker);
    }

    fn synchronize_stream(&self, stream: &Stream) -> Result<(), Error> {
        self.synchronize_stream(stream)
    }

    fn error(&self) -> Option<Error> {
        self.peek_error()
    }
}
