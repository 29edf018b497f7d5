//! The limits that `ulimit` sets on a process.

use std::io;

use rustix::process::{Resource, getrlimit};

/// Fails if this process may not make a file of `len` bytes. Trying would kill it with `SIGXFSZ`.
pub fn check_file_size(len: u64) -> io::Result<()> {
    match getrlimit(Resource::Fsize).current {
        Some(limit) if len > limit => Err(io::Error::new(
            io::ErrorKind::FileTooLarge,
            format!("{len} bytes exceed the limit of {limit} on a file's size (ulimit -f)"),
        )),
        _ => Ok(()),
    }
}

pub(crate) fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}
