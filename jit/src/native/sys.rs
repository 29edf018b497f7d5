//! What only Linux, or only one architecture, offers.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use rustix::fs::{MemfdFlags, StatVfsMountFlags};

use super::Key;

/// Has the compiler use all that this processor can do.
pub(super) const NATIVE_CPU: &[&str] = if cfg!(target_arch = "x86_64") {
    &["-march=native"]
} else if cfg!(target_arch = "aarch64") {
    &["-mcpu=native"]
} else {
    &[]
};

/// What must be the same on two hosts for native code from one to run on the other.
pub(super) fn host() -> Key {
    static HOST: LazyLock<Key> = LazyLock::new(|| {
        let key = Key::new(std::env::consts::ARCH).with(processor());
        // SAFETY: the function returns a static C string.
        #[cfg(target_env = "gnu")]
        let key =
            key.with(unsafe { std::ffi::CStr::from_ptr(libc::gnu_get_libc_version()) }.to_bytes());
        key
    });
    *HOST
}

/// The vendor, the model and the feature bits, without the fields that number a core.
#[cfg(target_arch = "x86_64")]
fn processor() -> Vec<u8> {
    const EXTENDED: u32 = 0x8000_0000;
    // Leaf, subleaf, and the registers that count.
    const LEAVES: [(u32, u32, &str); 12] = [
        (0, 0, "bcd"),
        (1, 0, "acd"),
        (7, 0, "bcd"),
        (7, 1, "abcd"),
        (0xd, 0, "ad"),
        (0xd, 1, "a"),
        (0x14, 0, "b"),
        (0x19, 0, "b"),
        (0x1e, 1, "a"),
        (0x24, 0, "b"),
        (EXTENDED + 1, 0, "cd"),
        (EXTENDED + 8, 0, "b"),
    ];
    // SAFETY: every x86-64 processor has the instruction. Later versions of Rust know that.
    #[allow(unused_unsafe)]
    let ask = |leaf, subleaf| unsafe { std::arch::x86_64::__cpuid_count(leaf, subleaf) };
    let (last, last_extended) = (ask(0, 0).eax, ask(EXTENDED, 0).eax);
    // The kernel can switch off wide registers that the processor has.
    let mut bytes =
        vec![is_x86_feature_detected!("avx").into(), is_x86_feature_detected!("avx512f").into()];
    for (leaf, subleaf, registers) in LEAVES {
        if leaf <= last || (EXTENDED..=last_extended).contains(&leaf) {
            let answer = ask(leaf, subleaf);
            let all = "abcd".chars().zip([answer.eax, answer.ebx, answer.ecx, answer.edx]);
            let kept = all.filter(|(name, _)| registers.contains(*name));
            bytes.extend(kept.flat_map(|(_, value)| value.to_le_bytes()));
        }
    }
    bytes
}

/// The kernel's feature bits, and the model.
#[cfg(not(target_arch = "x86_64"))]
fn processor() -> Vec<u8> {
    // SAFETY: the function takes any number, and returns 0 for one that it does not know.
    let features = [libc::AT_HWCAP, libc::AT_HWCAP2].map(|kind| unsafe { libc::getauxval(kind) });
    let mut bytes = features.map(|bits| bits.to_le_bytes()).concat();
    for path in [
        "/sys/devices/system/cpu/cpu0/regs/identification/midr_el1",
        "/proc/sys/abi/sve_default_vector_length",
    ] {
        bytes.extend(fs::read(path).unwrap_or_default());
    }
    bytes
}

/// Has `run` called when the process exits, or this code is unloaded.
pub(super) fn at_exit(run: extern "C" fn()) {
    // SAFETY: `run` is a safe function, and it can't unwind.
    unsafe { libc::atexit(run) };
}

/// Runs `work`, and then puts this thread's floating-point mode back as it was.
pub(super) fn keeping_float_mode<T>(work: impl FnOnce() -> T) -> T {
    unsafe extern "C" {
        fn fegetenv(mode: *mut u128) -> libc::c_int;
        fn fesetenv(mode: *const u128) -> libc::c_int;
    }
    let mut mode = [0; 8];
    // SAFETY: `mode` is larger and more aligned than any platform's `fenv_t`.
    let is_saved = unsafe { fegetenv(mode.as_mut_ptr()) } == 0;
    let result = work();
    if is_saved {
        // SAFETY: this is the mode that the thread had, as `fegetenv` wrote it.
        unsafe { fesetenv(mode.as_ptr()) };
    }
    result
}

/// Whether `path` is on a file system from which no code may run.
pub(super) fn is_noexec(path: &Path) -> bool {
    rustix::fs::statvfs(path).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::NOEXEC))
}

/// Whether `path` grants rights that its mode does not show.
pub(super) fn has_access_list(path: &Path) -> bool {
    rustix::fs::getxattr(path, "system.posix_acl_access", &mut [0u8; 0]).is_ok()
}

/// A file in memory, and a path that names it while it is open, for debuggers too.
pub(super) fn memory_file() -> io::Result<(File, PathBuf)> {
    let file = File::from(rustix::fs::memfd_create("rankwise-jit", MemfdFlags::CLOEXEC)?);
    let path = fs::canonicalize("/proc/self")?.join(format!("fd/{}", file.as_raw_fd()));
    Ok((file, path))
}
