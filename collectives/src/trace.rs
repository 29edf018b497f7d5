//! A timeline of all ranks' operations in one file, in the JSON array form of Chrome's trace format.
//!
//! That form needs no closing bracket, so ranks only ever append, and a crash leaves it readable.

use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::{self, Write as _};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rankwise_transport::limits::check_file_size;

use crate::call::digest;
use crate::{Call, Error, lock};

const FLUSH_BYTES: usize = 64 << 10;
const FLUSH_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub(crate) struct Trace {
    rank: usize,
    pending: Mutex<Pending>,
}

#[derive(Debug)]
struct Pending {
    /// `None` once writing has failed.
    file: Option<File>,
    events: String,
    flushed: Duration,
    /// For messages and for collectives, when the last slice on each track ended, in microseconds.
    tracks: [Vec<u128>; 2],
}

/// Wall-clock time, as only that compares between hosts.
pub(crate) fn now() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

impl Trace {
    pub(crate) fn open(
        folder: &Path,
        job: [u8; 16],
        rank: usize,
        host: &str,
    ) -> Result<Self, Error> {
        let path = folder.join(format!("rankwise-{:08x}.json", u128::from_le_bytes(job) as u32));
        let open = || {
            fs::create_dir_all(folder)
                .and_then(|()| File::options().create(true).append(true).mode(0o600).open(&path))
        };
        let file = open().map_err(Error::system(format!("write the trace {}", path.display())))?;
        let name = quoted(&format!("rank {rank} on {host}"));
        let events = format!(
            ",\n{{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":{},\"args\":{{\"name\":{name}}}}}",
            rank + 1
        );
        let trace = Self {
            rank,
            pending: Mutex::new(Pending {
                file: Some(file),
                events,
                flushed: now(),
                tracks: Default::default(),
            }),
        };
        trace.flush();
        Ok(trace)
    }

    /// Adds an operation of `group` that has just ended.
    pub(crate) fn add(&self, group: u64, call: Call, began: Duration, error: Option<&Error>) {
        let ended = now();
        // Whole microseconds, since a reader's doubles would round finer times into overlaps.
        let (start, end) = (began.as_micros(), ended.max(began).as_micros());
        // Perfetto takes process 0 for the idle task.
        let process = self.rank + 1;
        let error = error
            .map_or(String::new(), |error| format!(",\"error\":{}", quoted(&format!("{error:#}"))));
        let mut pending = lock(&self.pending);
        let thread = pending.track(process, call.is_collective(), start, end);
        let _strings_never_fail = write!(
            pending.events,
            ",\n{{\"ph\":\"X\",\"name\":\"{}\",\"pid\":{process},\"tid\":{thread},\"ts\":{},\"dur\":{},\
             \"args\":{{\"call\":\"{call}\",\"operation\":{},\"group\":\"{group:x}\"{error}}}}}",
            call.name(),
            start,
            end - start,
            call.sequence(),
        );
        let overdue = ended.saturating_sub(pending.flushed) > FLUSH_INTERVAL;
        if overdue || !error.is_empty() || pending.events.len() > FLUSH_BYTES {
            pending.flush();
        }
    }

    pub(crate) fn flush(&self) {
        lock(&self.pending).flush();
    }
}

impl Pending {
    /// The number of a track that is free from `start`. Perfetto drops slices that overlap on one.
    fn track(&mut self, process: usize, is_collective: bool, start: u128, end: u128) -> u64 {
        let tracks = &mut self.tracks[usize::from(is_collective)];
        let index =
            tracks.iter().position(|&busy_until| busy_until <= start).unwrap_or(tracks.len());
        // Perfetto wants these to be unique across processes.
        let thread = digest([process as u64, is_collective.into(), index as u64]) >> 33;
        if index == tracks.len() {
            tracks.push(0);
            let name = if is_collective { "collectives" } else { "messages" };
            let _strings_never_fail = write!(
                self.events,
                ",\n{{\"ph\":\"M\",\"name\":\"thread_name\",\"pid\":{process},\"tid\":{thread},\
                 \"args\":{{\"name\":\"{name}\"}}}}",
            );
        }
        tracks[index] = end;
        thread
    }

    fn flush(&mut self) {
        if let Some(file) = &mut self.file
            && !self.events.is_empty()
            && let Err(error) = append(file, &self.events)
        {
            crate::warn(format_args!("the trace ends here: {error}"));
            self.file = None;
        }
        self.events.clear();
        self.flushed = now();
    }
}

fn append(file: &mut File, events: &str) -> io::Result<()> {
    // Appending alone is atomic on a local disk. The lock extends that to shared folders, and is
    // not waited for long, since its holder may be the frozen rank that the trace should show.
    let locked = (0..100).any(|_| match file.try_lock() {
        Err(fs::TryLockError::WouldBlock) => {
            std::thread::sleep(Duration::from_millis(1));
            false
        }
        _ => true,
    });
    let len = file.metadata()?.len();
    let written = check_file_size(len + events.len() as u64).and_then(|()| match len {
        0 => file.write_all(format!("[{}", &events[1..]).as_bytes()),
        _ => file.write_all(events.as_bytes()),
    });
    if locked {
        if written.is_err() {
            // Half an event, as a full disk leaves, would make the rest unreadable.
            let _nothing_more_to_try = file.set_len(len);
        }
        let _released_on_close = file.unlock();
    }
    written
}

fn quoted(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' | '\0'..='\x1f' => format!("\\u{:04x}", u32::from(c)),
        c => c.to_string(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}
