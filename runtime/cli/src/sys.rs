//! Process control that std lacks. The command's Linux-only and unsafe calls are all here.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::{fs, io, ptr};

use rustix::fs::{AtFlags, CWD};
use rustix::io::Errno;
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions};
use rustix::thread::{CpuSet, sched_setaffinity};

/// Forks, with no signal blocked. Returns the child's id in the parent and `None` in the child.
pub fn fork() -> io::Result<Option<Pid>> {
    if fs::read_dir("/proc/self/task")?.count() != 1 {
        return Err(io::Error::other("cannot fork a process that has started threads"));
    }
    let mut none = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` fills the set before it is read. This is the only thread, so the child
    // inherits no lock that another thread holds.
    let pid = unsafe {
        libc::sigemptyset(none.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, none.as_ptr(), ptr::null_mut());
        libc::fork()
    };
    if pid < 0 { Err(io::Error::last_os_error()) } else { Ok(Pid::from_raw(pid)) }
}

/// Whether this process was started with the signal ignored, as `nohup` does.
pub fn is_ignored(signal: i32) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action, the call only writes the old one. All zeros is a valid action.
    unsafe {
        libc::sigaction(signal, ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// Makes this process the parent of every descendant whose own parent dies.
pub fn adopt_orphans() -> io::Result<()> {
    Ok(process::set_child_subreaper(Some(process::getpid()))?)
}

/// Has the child killed when the calling thread ends, and gives it this descriptor limit.
pub fn tie_to_this_thread(command: &mut Command, descriptors: Rlimit) {
    let parent = process::getpid();
    let prepare = move || {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if process::getppid() != Some(parent) {
            return Err(Errno::SRCH.into());
        }
        Ok(process::setrlimit(Resource::Nofile, descriptors)?)
    };
    // SAFETY: the closure makes three system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
}

/// Confines the child to `cpus` before it runs anything, so that all its pages are first touched there.
pub fn pin(command: &mut Command, cpus: &[usize]) {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(move || Ok(sched_setaffinity(None, &set)?)) };
}

#[derive(Debug)]
pub enum Reaped {
    Child(Pid, ExitStatus),
    AllRunning,
    NoChildren,
}

/// Collects one child that has ended, without waiting.
pub fn reap() -> Reaped {
    match process::wait(WaitOptions::NOHANG) {
        Ok(Some((pid, status))) => Reaped::Child(pid, ExitStatus::from_raw(status.as_raw())),
        Ok(None) => Reaped::AllRunning,
        Err(_) => Reaped::NoChildren,
    }
}

/// A line of the kernel's process table.
#[derive(Debug, PartialEq)]
pub struct Process {
    pub pid: Pid,
    /// `None`, like `session`, if its leader is outside this PID namespace, as under `docker exec`.
    pub group: Option<Pid>,
    pub session: Option<Pid>,
    /// It is past the point of no return, though its parent may not have been told yet.
    pub is_exiting: bool,
    /// By a signal.
    pub is_stopped: bool,
    parent: Option<Pid>,
}

impl Process {
    pub fn find(pid: Pid) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        Self::parse(pid, &String::from_utf8_lossy(&stat))
    }

    fn parse(pid: Pid, stat: &str) -> Option<Self> {
        const PF_EXITING: u32 = 4;
        // The name comes first, in brackets, and may itself hold brackets and spaces.
        let fields: Vec<&str> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        let id = |field: usize| Pid::from_raw(fields.get(field)?.parse::<i32>().ok()?.max(0));
        let flags: u32 = fields.get(6)?.parse().ok()?;
        let is_exiting = flags & PF_EXITING != 0;
        let is_stopped = fields[0] == "T";
        Some(Self { pid, parent: id(1), group: id(2), session: id(3), is_exiting, is_stopped })
    }
}

/// This process's descendants, parents first, leaving out `spared` and everything under them.
pub fn descendants(spared: &[Pid]) -> Vec<Process> {
    let mut children: HashMap<Option<Pid>, Vec<Process>> = HashMap::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let pid = entry.file_name().to_str().and_then(|name| Pid::from_raw(name.parse().ok()?));
        if let Some(process) = pid.filter(|pid| !spared.contains(pid)).and_then(Process::find) {
            children.entry(process.parent).or_default().push(process);
        }
    }
    let mut found = children.remove(&Some(process::getpid())).unwrap_or_default();
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        found.extend(children.remove(&Some(parent.pid)).unwrap_or_default());
        next += 1;
    }
    found
}

/// Turns a crash, such as ONNX Runtime's on an integer division that overflows, into a message and
/// the status of a failure.
pub fn exit_on_crash() {
    extern "C" fn report(signal: i32) {
        let name = signal_hook::low_level::signal_name(signal).unwrap_or("a signal");
        for part in ["rankwise: running the model crashed with ", name, "\n"] {
            // SAFETY: the pointer and length are a string's, and `write` may be called here.
            unsafe { libc::write(libc::STDERR_FILENO, part.as_ptr().cast(), part.len()) };
        }
        signal_hook::low_level::exit(crate::exit::FAILURE.into());
    }
    for signal in [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGABRT] {
        // SAFETY: zeros are a valid action, and the handler neither locks nor allocates.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = report as extern "C" fn(i32) as usize;
            action.sa_flags = libc::SA_ONSTACK;
            libc::sigaction(signal, &action, ptr::null_mut());
        }
    }
}

/// A new file in `folder` that vanishes with this process unless it gets a name.
pub fn nameless_file(folder: &Path) -> io::Result<fs::File> {
    fs::File::options().write(true).custom_flags(libc::O_TMPFILE).open(folder)
}

pub fn give_name(nameless: &fs::File, path: &Path) -> io::Result<()> {
    let handle = format!("/proc/self/fd/{}", nameless.as_raw_fd());
    Ok(rustix::fs::linkat(CWD, handle, CWD, path, AtFlags::SYMLINK_FOLLOW)?)
}

/// 128 random bits, in hexadecimal.
pub fn random_id() -> io::Result<String> {
    Ok(format!("{:032x}", random()?))
}

pub fn random() -> io::Result<u128> {
    let mut bytes = [0; 16];
    // Requests of up to 256 bytes are always filled whole.
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(u128::from_le_bytes(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_name_may_hold_brackets() {
        let pid = Pid::from_raw(9).unwrap();
        let found = Process::parse(pid, "9 (a) R 1 (b) Z 7 8 8 0 -1 4194308 0 0").unwrap();
        let (parent, group) = (Pid::from_raw(7), Pid::from_raw(8));
        assert_eq!(
            found,
            Process { pid, parent, group, session: group, is_exiting: true, is_stopped: false }
        );
    }

    #[test]
    fn leaders_outside_the_namespace_have_no_id() {
        let pid = Pid::from_raw(9).unwrap();
        let found = Process::parse(pid, "9 (a) R 0 0 0 0 -1 4194304 0 0").unwrap();
        assert_eq!((found.parent, found.group, found.session), (None, None, None));
    }
}
