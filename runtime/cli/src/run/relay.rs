//! Copies the ranks' output to ours, in whole lines.
//!
//! One thread does all the writing, so lines don't mix even where both streams lead to one pipe,
//! and a slow reader holds up the ranks but never the handling of signals.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crossbeam_channel::{Receiver, Sender};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};

use super::event::Event;
use super::lines::Lines;

const READ_BYTES: usize = 64 << 10;
/// Enough reads to empty the largest pipe, yet a rank that never pauses can't hold up a note.
const DRAIN_ROUNDS: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sink {
    Stdout,
    Stderr,
}

/// The supervisor's handle on the thread.
#[derive(Debug)]
pub struct Relay {
    orders: Sender<Order>,
    waker: PipeWriter,
}

#[derive(Debug)]
enum Order {
    Follow(Source),
    Note(String),
    Finish,
}

#[derive(Debug)]
struct Source {
    pipe: PipeReader,
    lines: Lines,
    sink: Sink,
    ended: bool,
}

impl Relay {
    pub fn start(events: Sender<Event>) -> io::Result<Self> {
        let (orders, inbox) = crossbeam_channel::unbounded();
        let (woken, waker) = io::pipe()?;
        rustix::io::ioctl_fionbio(&waker, true)?;
        let (sources, buffer, closed) = (Vec::new(), vec![0; READ_BYTES], Vec::new());
        let copier = Copier { woken, sources, buffer, closed, events: events.clone() };
        std::thread::Builder::new().name("relay".into()).spawn(move || {
            let complete = copier.run(&inbox);
            let _ = events.send(Event::OutputEnded { complete });
        })?;
        Ok(Self { orders, waker })
    }

    pub fn follow(&self, pipe: impl Into<OwnedFd>, label: &str, sink: Sink) {
        let (pipe, lines) = (pipe.into().into(), Lines::new(label.to_owned()));
        self.order(Order::Follow(Source { pipe, lines, sink, ended: false }));
    }

    /// Prints a message of the launcher's own, after what the ranks have written so far.
    pub fn note(&self, text: String) {
        self.order(Order::Note(text));
    }

    /// Writes what is left, then sends [`Event::OutputEnded`].
    pub fn finish(&self) {
        self.order(Order::Finish);
    }

    fn order(&self, order: Order) {
        // Neither failure matters: the thread has finished, or is being woken already.
        let _ = self.orders.send(order);
        let _ = (&self.waker).write(&[0]);
    }
}

struct Copier {
    woken: PipeReader,
    sources: Vec<Source>,
    buffer: Vec<u8>,
    /// Sinks that refused a write, and why.
    closed: Vec<(Sink, Errno)>,
    events: Sender<Event>,
}

impl Copier {
    /// Returns false if output was lost that somebody wanted.
    fn run(mut self, inbox: &Receiver<Order>) -> bool {
        loop {
            match inbox.try_recv() {
                Ok(Order::Follow(source)) => self.sources.push(source),
                Ok(Order::Note(text)) => {
                    self.drain();
                    self.note(&text);
                }
                Err(error) if error.is_empty() => _ = self.copy_ready(None),
                Ok(Order::Finish) | Err(_) => break,
            }
        }
        self.drain();
        for mut source in std::mem::take(&mut self.sources) {
            let mut out = Vec::new();
            source.lines.finish(&mut out);
            self.write(source.sink, &out);
        }
        self.closed.iter().all(|&(_, error)| error == Errno::PIPE)
    }

    fn drain(&mut self) {
        for _ in 0..DRAIN_ROUNDS {
            if !self.copy_ready(Some(&Timespec::default())) {
                break;
            }
        }
    }

    /// Reads once from each pipe that has something, and says whether any had.
    fn copy_ready(&mut self, timeout: Option<&Timespec>) -> bool {
        // Closing the ranks' pipes lets them find out, as with no launcher, that the reader has gone.
        self.sources.retain(|it| !it.ended && !self.closed.contains(&(it.sink, Errno::PIPE)));
        let pipes = self.sources.iter().map(|source| &source.pipe).chain([&self.woken]);
        let mut polled: Vec<_> = pipes.map(|pipe| PollFd::new(pipe, PollFlags::IN)).collect();
        let _ = retry_on_intr(|| poll(&mut polled, timeout));
        let ready: Vec<_> =
            (0..polled.len()).filter(|&i| !polled[i].revents().is_empty()).collect();

        let mut out = Vec::new();
        for &index in &ready {
            let Some(source) = self.sources.get_mut(index) else {
                let _ = self.woken.read(&mut self.buffer);
                continue;
            };
            match retry_on_intr(|| rustix::io::read(&source.pipe, &mut self.buffer)) {
                Ok(0) | Err(_) => {
                    source.lines.finish(&mut out);
                    source.ended = true;
                }
                Ok(length) => source.lines.push(&self.buffer[..length], &mut out),
            }
            let sink = source.sink;
            self.write(sink, &out);
            out.clear();
        }
        !ready.is_empty()
    }

    fn note(&mut self, text: &str) {
        self.write(Sink::Stderr, format!("rankwise: {text}\n").as_bytes());
    }

    fn write(&mut self, sink: Sink, bytes: &[u8]) {
        if self.closed.iter().any(|&(closed, _)| closed == sink) {
            return;
        }
        let written = match sink {
            Sink::Stdout => write_all(io::stdout().as_fd(), bytes),
            Sink::Stderr => write_all(io::stderr().as_fd(), bytes),
        };
        if let Err(error) = written {
            self.closed.push((sink, error));
            if error != Errno::PIPE {
                self.note(&format!("cannot write the ranks' output: {error}"));
                let _ = self.events.send(Event::OutputLost);
            }
        }
    }
}

fn write_all(file: BorrowedFd<'_>, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match rustix::io::write(file, bytes) {
            Ok(length) => bytes = &bytes[length..],
            Err(Errno::INTR) => {}
            // Another program that shares the terminal or pipe has made it non-blocking.
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&file, PollFlags::OUT)], None),
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
