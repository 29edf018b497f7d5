//! A way to a port on loopback that shows what passes, and can alter or cut it.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

#[derive(Debug)]
pub struct Relay {
    pub address: SocketAddr,
    /// To the target, and from it.
    pub there: Arc<Tap>,
    pub back: Arc<Tap>,
    streams: Arc<Mutex<Vec<TcpStream>>>,
}

/// One direction of all of a relay's connections.
#[derive(Debug, Default)]
pub struct Tap {
    seen: Mutex<Vec<u8>>,
    flips_next: AtomicBool,
    flip_offset: Mutex<Option<usize>>,
}

impl Relay {
    pub fn to(target: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (there, back, streams) = Default::default();
        let relay = Self { address: listener.local_addr().unwrap(), there, back, streams };
        let (there, back, streams) =
            (relay.there.clone(), relay.back.clone(), relay.streams.clone());
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let mut streams = streams.lock().unwrap();
                let Ok(far) = TcpStream::connect(target) else { return };
                for (from, to, tap) in [(&near, &far, there.clone()), (&far, &near, back.clone())] {
                    let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    let flip_offset = tap.flip_offset.lock().unwrap().take();
                    thread::spawn(move || tap.pass(from, to, flip_offset));
                }
                streams.extend([near, far]);
            }
        });
        relay
    }

    /// Ends all connections, and makes no new one while the result is held.
    pub fn cut(&self) -> MutexGuard<'_, Vec<TcpStream>> {
        let mut streams = self.streams.lock().unwrap();
        streams.drain(..).for_each(|stream| drop(stream.shutdown(Shutdown::Both)));
        streams
    }

    pub fn has_shown(&self, bytes: &[u8]) -> bool {
        [&self.there, &self.back]
            .iter()
            .any(|tap| tap.seen().windows(bytes.len()).any(|it| it == bytes))
    }
}

impl Tap {
    pub fn seen(&self) -> Vec<u8> {
        self.seen.lock().unwrap().clone()
    }

    /// Flips a bit of what passes next.
    pub fn flip(&self) {
        self.flips_next.store(true, Ordering::SeqCst);
    }

    /// Flips a bit of the byte at `offset` in the next connection that is made.
    pub fn flip_in_next_connection(&self, offset: usize) {
        *self.flip_offset.lock().unwrap() = Some(offset);
    }

    fn pass(
        &self,
        mut from: TcpStream,
        mut to: TcpStream,
        flip_offset: Option<usize>,
    ) -> io::Result<()> {
        to.set_nodelay(true)?;
        let (mut buffer, mut offsets) = ([0; 4096], 0..);
        while let length @ 1.. = from.read(&mut buffer).unwrap_or(0) {
            buffer[length - 1] ^= u8::from(self.flips_next.swap(false, Ordering::SeqCst));
            for (byte, offset) in buffer[..length].iter_mut().zip(&mut offsets) {
                *byte ^= u8::from(Some(offset) == flip_offset);
            }
            self.seen.lock().unwrap().extend(&buffer[..length]);
            to.write_all(&buffer[..length])?;
        }
        to.shutdown(Shutdown::Write)
    }
}
