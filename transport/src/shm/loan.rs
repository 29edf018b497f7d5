//! Lets another process of the host copy a rank's ordinary memory once, through the kernel.
//!
//! A reader checks the lender's seal after each read, since a lender that has failed may already be
//! rewriting its buffer.

use std::io;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use crate::sys::{host, os};

/// What a peer needs to read some bytes: the process, where its loan's seal lies, the seal, and where
/// the bytes lie.
pub type Ticket = [u64; 4];

/// Bytes that peers may read for as long as this lives.
///
/// A lender that fails cannot wait for its readers. So a loan has a random *seal*, which is broken when
/// it ends, and which a reader looks at after it has read. The seal also tells the lender from a process
/// that has the same number in the reader's namespace.
#[derive(Debug)]
pub struct Loan<'a> {
    seal: Box<AtomicU64>,
    bytes: PhantomData<&'a [u8]>,
}

impl<'a> Loan<'a> {
    /// A loan of nothing so far.
    pub fn new() -> io::Result<Self> {
        let seal = u64::from_ne_bytes(host::random_bytes()?) | 1;
        Ok(Self { seal: Box::new(seal.into()), bytes: PhantomData })
    }

    /// Lends `bytes`.
    pub fn ticket(&mut self, bytes: &'a [u8]) -> Ticket {
        let [seal, bytes] =
            [self.seal.as_ptr().expose_provenance(), bytes.as_ptr().expose_provenance()];
        [std::process::id().into(), seal as u64, self.seal.load(Ordering::Relaxed), bytes as u64]
    }

    /// Fails unless the ticket's loan stands, and the kernel lets this process read it.
    pub fn check([pid, address, seal, _]: Ticket) -> io::Result<()> {
        let mut found = [0; 8];
        os::read_process(pid, address, &mut found)?;
        if u64::from_ne_bytes(found) == seal { Ok(()) } else { Err(io::ErrorKind::NotFound.into()) }
    }

    /// Fills `into` with what was lent. After an error it may hold anything.
    pub fn read(ticket: Ticket, into: &mut [u8]) -> io::Result<()> {
        os::read_process(ticket[0], ticket[3], into)?;
        fence(Ordering::SeqCst);
        Self::check(ticket)
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.seal.store(0, Ordering::Relaxed);
        // The compiler knows of no reader.
        std::hint::black_box(&self.seal);
        fence(Ordering::SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_can_be_read_until_their_loan_ends() {
        let (bytes, mut copy) = ([7; 100], [0; 100]);
        let mut loan = Loan::new().unwrap();
        let ticket = loan.ticket(&bytes);
        match Loan::read(ticket, &mut copy) {
            Ok(()) => assert_eq!(copy, bytes),
            // A sandbox may forbid it.
            Err(error) => assert!(matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOSYS))),
        }
        drop(loan);
        assert!(Loan::read(ticket, &mut copy).is_err());
    }
}
