//! Sends and receives.

use rankwise_devices::{Buffer, BufferMut};

use super::ProcessGroup;
use crate::device::Operands;
use crate::operation::{input, one};
use crate::site::Caller;
use crate::{Error, Received, Work};

/// Messages.
impl ProcessGroup {
    /// Sends `data` to rank `to`, which may be this rank.
    ///
    /// A message of up to 64 KiB does not wait for its receive, as long as less than 1 MiB to that
    /// rank is unreceived, counting 128 bytes extra for each message. Messages to one rank with one
    /// tag arrive in order. A group holds at most 16,384 sends and receives at once.
    ///
    /// A longer message waits, so two ranks that exchange long messages should each call
    /// [`start_send`](Self::start_send) first. For a message to this rank itself, both limits are
    /// 64 MiB. Messages advance while a collective waits, and one tag never holds up another.
    #[track_caller]
    pub fn send<B: Buffer + ?Sized>(&self, data: &B, to: usize, tag: u64) -> Result<(), Error> {
        let _caller = Caller::here().enter();
        self.check_call()?;
        match Operands::of(&mut input(&data)) {
            Some(data) => self.messages.send_from_device(data, (), to, tag).outlast(&self.health),
            None => self.messages.send(data.view(), to, tag),
        }
    }

    /// Starts [`send`](Self::send).
    ///
    /// A GPU's buffer is copied to host memory, where it stays until it has been sent. That memory
    /// is pinned until the group's sends hold 256 MiB. Beyond that it is ordinary memory, and this
    /// call waits for the buffer's stream, though never for the receiver. Receives have a limit of
    /// the same size.
    #[track_caller]
    pub fn start_send<B: Buffer + Send + 'static>(&self, data: B, to: usize, tag: u64) -> Work<B> {
        let _caller = Caller::here().enter();
        if let Err(error) = self.check_call() {
            return Work::failed(error, data, self.queue.clone());
        }
        match Operands::of(&mut input(&data)) {
            Some(operands) => self.messages.send_from_device(operands, data, to, tag),
            None => self.messages.start_send(data, to, tag),
        }
    }

    /// Receives the next message with `tag` from rank `from` into the start of `data`.
    ///
    /// A message that is longer than `data`, or has another dtype, gives [`Error::Unfit`] and stays.
    /// The deadline counts from the last traffic with that rank, whatever its tag.
    #[track_caller]
    pub fn recv<B: BufferMut + ?Sized>(
        &self,
        data: &mut B,
        from: usize,
        tag: u64,
    ) -> Result<Received, Error> {
        self.receive(data, Some(from), tag)
    }

    /// Starts [`recv`](Self::recv).
    #[track_caller]
    pub fn start_recv<B: BufferMut + Send + 'static>(
        &self,
        data: B,
        from: usize,
        tag: u64,
    ) -> Work<(B, Received), B> {
        self.start_receiving(data, Some(from), tag)
    }

    /// [`recv`](Self::recv) from whichever rank sends first.
    #[track_caller]
    pub fn recv_any<B: BufferMut + ?Sized>(
        &self,
        data: &mut B,
        tag: u64,
    ) -> Result<Received, Error> {
        self.receive(data, None, tag)
    }

    /// Starts [`recv_any`](Self::recv_any).
    #[track_caller]
    pub fn start_recv_any<B: BufferMut + Send + 'static>(
        &self,
        data: B,
        tag: u64,
    ) -> Work<(B, Received), B> {
        self.start_receiving(data, None, tag)
    }

    #[inline]
    #[track_caller]
    fn receive(
        &self,
        mut data: impl BufferMut,
        from: Option<usize>,
        tag: u64,
    ) -> Result<Received, Error> {
        let _caller = Caller::here().enter();
        self.check_call()?;
        let Some(data) = Operands::of(&mut one(&mut data)) else {
            return self.messages.recv(data.view_mut(), from, tag);
        };
        let work = self.messages.recv_to_device(data, (), from, tag);
        work.outlast(&self.health).map(|((), received)| received)
    }

    #[track_caller]
    fn start_receiving<B: BufferMut + Send + 'static>(
        &self,
        mut data: B,
        from: Option<usize>,
        tag: u64,
    ) -> Work<(B, Received), B> {
        let _caller = Caller::here().enter();
        if let Err(error) = self.check_call() {
            return Work::failed(error, data, self.queue.clone());
        }
        match Operands::of(&mut one(&mut data)) {
            Some(operands) => self.messages.recv_to_device(operands, data, from, tag),
            None => self.messages.start_recv(data, from, tag),
        }
    }
}
