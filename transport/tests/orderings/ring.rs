//! One direction of a ring, so small that both of its circles fill and wrap around.

use std::sync::Arc;

use loom::sync::{Condvar, Mutex};
use loom::thread;

use crate::Data;
use crate::protocol::{Bell, Signal};

const CELLS: u64 = 2;
/// Which pieces go through the bulk bytes, where there is room for one.
const IS_BULK: [bool; 4] = [false, true, false, true];

/// A bell, and the socket that wakes whoever listens to it.
#[derive(Default)]
struct Doorbell {
    bell: Bell,
    pressed: Mutex<bool>,
    readable: Condvar,
}

impl Doorbell {
    /// Tries, then listens and tries again, and only then sleeps.
    fn wait_until(&self, mut ready: impl FnMut() -> bool) {
        while !ready() {
            self.bell.listen();
            if ready() {
                return;
            }
            let mut pressed = self.pressed.lock().unwrap();
            while !std::mem::take(&mut *pressed) {
                pressed = self.readable.wait(pressed).unwrap();
            }
        }
    }

    fn ring(&self) {
        if self.bell.ring() {
            *self.pressed.lock().unwrap() = true;
            self.readable.notify_one();
        }
    }
}

#[derive(Default)]
struct Ring {
    cells: [(Signal, Data); CELLS as usize],
    bulk: Data,
    cells_read: Signal,
    bulk_read: Signal,
    data: Doorbell,
    space: Doorbell,
}

impl Ring {
    /// Each piece's number, whether it is bulk, its cell's signal, and where its bytes lie.
    fn pieces(&self) -> impl Iterator<Item = (u64, bool, &Signal, &Data)> {
        (0..).zip(IS_BULK).map(|(index, is_bulk)| {
            let (signal, inline) = &self.cells[(index % CELLS) as usize];
            (index, is_bulk, signal, if is_bulk { &self.bulk } else { inline })
        })
    }

    fn write(&self) {
        let (mut bulk, mut freed) = (0, (0, 0));
        for (index, is_bulk, signal, data) in self.pieces() {
            let has_room =
                |freed: (u64, u64)| index - freed.0 < CELLS && (!is_bulk || bulk == freed.1);
            self.space.wait_until(|| {
                if !has_room(freed) {
                    freed = (self.cells_read.read(), self.bulk_read.read());
                }
                has_room(freed)
            });
            data.replace(100 + index);
            signal.publish(index + 1);
            bulk += u64::from(is_bulk);
            self.data.ring();
        }
    }

    fn read(&self) {
        let mut bulk = 0;
        for (index, is_bulk, signal, data) in self.pieces() {
            self.data.wait_until(|| signal.read() == index + 1);
            assert_eq!(data.replace(0), 100 + index);
            bulk += u64::from(is_bulk);
            self.bulk_read.publish(bulk);
            self.cells_read.publish(index + 1);
            self.space.ring();
        }
    }
}

pub fn stream() {
    let ring = Arc::new(Ring::default());
    let writer = ring.clone();
    thread::spawn(move || writer.write());
    ring.read();
}
