//! Loads libfabric, and asks it what it offers.

use std::error::Error;
use std::ffi::{CStr, CString, c_char, c_int};
use std::net::{IpAddr, SocketAddr};
use std::sync::OnceLock;
use std::{io, mem, ptr, slice};

use libloading::os::unix::{Library as Handle, RTLD_LOCAL, RTLD_NOW};

use super::abi::*;
use crate::sys::fork::Birth;

const FILE: &str = "libfabric.so.1";
const OLDEST: u32 = 1 << 16 | 9;
/// From this version of the interface on, EFA uses its cards' RDMA.
const WANTED: u32 = 1 << 16 | 18;

#[derive(Debug)]
pub(super) struct Library {
    pub(super) birth: Birth,
    version: u32,
    getinfo: fi_getinfo,
    dupinfo: fi_dupinfo,
    freeinfo: fi_freeinfo,
    strerror: fi_strerror,
    pub(super) fabric: fi_fabric,
}

/// A way to open an endpoint: one provider on one device, at one address.
#[derive(Debug)]
pub(super) struct Info {
    pub(super) library: &'static Library,
    raw: *mut fi_info,
}

// SAFETY: it is plain data that nothing else refers to.
unsafe impl Send for Info {}

impl Library {
    /// The library is loaded once, and stays.
    pub(super) fn get() -> io::Result<&'static Self> {
        static LOADED: OnceLock<Result<Library, String>> = OnceLock::new();
        let loaded = LOADED.get_or_init(|| keeping_signal_handlers(Self::load));
        loaded.as_ref().map_err(|reason| io::Error::new(io::ErrorKind::NotFound, reason.clone()))
    }

    fn load() -> Result<Self, String> {
        let explain = |error: libloading::Error| {
            let cause = error.source().map_or(error.to_string(), ToString::to_string);
            format!(
                "libfabric cannot be loaded ({cause}); install it, or add the folder of {FILE} to \
                 LD_LIBRARY_PATH"
            )
        };
        // SAFETY: the functions have these types in every release, and the library is never unloaded.
        let library = unsafe {
            let handle = Handle::open(Some(FILE), RTLD_NOW | RTLD_LOCAL).map_err(explain)?;
            let handle = mem::ManuallyDrop::new(handle);
            Self {
                birth: Birth::now(),
                version: handle.get::<fi_version>(b"fi_version").map_err(explain)?(),
                getinfo: *handle.get(b"fi_getinfo").map_err(explain)?,
                dupinfo: *handle.get(b"fi_dupinfo").map_err(explain)?,
                freeinfo: *handle.get(b"fi_freeinfo").map_err(explain)?,
                strerror: *handle.get(b"fi_strerror").map_err(explain)?,
                fabric: *handle.get(b"fi_fabric").map_err(explain)?,
            }
        };
        if library.version < OLDEST {
            return Err(format!(
                "libfabric {} is too old; install 1.9 or later",
                library.version()
            ));
        }
        library.load_providers();
        Ok(library)
    }

    /// The first question loads the providers that are libraries of their own. This is the
    /// cheapest, and whatever is wrong shows at the next.
    fn load_providers(&self) {
        let (version, none, mut list) = (self.version.min(WANTED), ptr::null(), ptr::null_mut());
        // SAFETY: no address and no hints are needed, and the list is ours.
        unsafe {
            if (self.getinfo)(version, none, none, FI_PROV_ATTR_ONLY, ptr::null(), &mut list) == 0 {
                (self.freeinfo)(list);
            }
        }
    }

    pub(super) fn version(&self) -> String {
        format!("{}.{}", self.version >> 16, self.version & 0xffff)
    }

    /// The ways to an endpoint that links can use, best first, which `FI_PROVIDER` narrows down.
    /// With `source`, those that listen there.
    pub(super) fn offers(&'static self, source: Option<SocketAddr>) -> io::Result<Vec<Info>> {
        let hints = self.copy(ptr::null())?;
        let text = |text: String| CString::new(text).unwrap_or_default();
        let place = source.map(|it| (text(it.ip().to_string()), text(it.port().to_string())));
        let (node, service, flags) = match &place {
            Some((node, service)) => (node.as_ptr(), service.as_ptr(), FI_SOURCE),
            None => (ptr::null(), ptr::null(), 0),
        };
        let mut list = ptr::null_mut();
        // SAFETY: a fresh `fi_info` comes with all its attributes, and the strings outlive the call.
        let code = unsafe {
            let hints = &mut *hints.raw;
            hints.caps = FI_TAGGED | FI_LOCAL_COMM | FI_REMOTE_COMM;
            hints.mode = FI_CONTEXT | FI_CONTEXT2;
            (*hints.ep_attr).r#type = FI_EP_RDM;
            (*hints.tx_attr).msg_order = FI_ORDER_SAS;
            (*hints.rx_attr).msg_order = FI_ORDER_SAS;
            let domain = &mut *hints.domain_attr;
            (domain.threading, domain.resource_mgmt) = (FI_THREAD_DOMAIN, FI_RM_ENABLED);
            domain.mr_mode =
                FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
            (self.getinfo)(self.version.min(WANTED), node, service, flags, hints, &mut list)
        };
        if code == -FI_ENODATA {
            return Ok(Vec::new());
        }
        self.check("fi_getinfo", code as isize)?;
        let mut offers = Vec::new();
        while !list.is_null() {
            offers.push(Info { library: self, raw: list });
            // SAFETY: the list is ours, and each entry can be freed alone once it is unlinked.
            list = unsafe { mem::replace(&mut (*list).next, ptr::null_mut()) };
        }
        Ok(offers)
    }

    fn copy(&'static self, info: *const fi_info) -> io::Result<Info> {
        // SAFETY: callers pass null, which asks for an empty one.
        let raw = unsafe { (self.dupinfo)(info) };
        if raw.is_null() {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        Ok(Info { library: self, raw })
    }

    /// Turns what `call` returned into an error, if it is negative.
    pub(super) fn check(&self, call: &str, code: isize) -> io::Result<usize> {
        usize::try_from(code).map_err(|_| self.error(call, code.unsigned_abs() as c_int))
    }

    pub(super) fn error(&self, call: &str, number: c_int) -> io::Error {
        // SAFETY: it returns a C string for any number.
        let reason = unsafe { text((self.strerror)(number)) };
        let kind = io::Error::from_raw_os_error(number).kind();
        let hint = match number {
            libc::ENOMEM => " (raise ulimit -l)",
            libc::EMFILE => " (raise ulimit -n)",
            // The layer over verbs sizes a completion queue by it, which a card may find too long.
            libc::EINVAL if call == "fi_enable" => " (on soft-RoCE, set FI_UNIVERSE_SIZE=64)",
            _ => "",
        };
        io::Error::new(kind, format!("libfabric's {call} failed: {reason}{hint}"))
    }
}

impl Info {
    pub(super) fn raw(&self) -> *mut fi_info {
        self.raw
    }

    fn parts(&self) -> (&fi_info, &fi_fabric_attr, &fi_domain_attr, &fi_ep_attr, &fi_rx_attr) {
        // SAFETY: the library fills in all attributes, and they live as long as `self`.
        unsafe {
            let info = &*self.raw;
            (info, &*info.fabric_attr, &*info.domain_attr, &*info.ep_attr, &*info.rx_attr)
        }
    }

    /// Such as `verbs;ofi_rxm`: the core provider, and the layers over it.
    pub(super) fn provider(&self) -> String {
        // SAFETY: it is null or a C string.
        unsafe { text(self.parts().1.prov_name) }
    }

    pub(super) fn device(&self) -> String {
        // SAFETY: it is null or a C string.
        unsafe { text(self.parts().2.name) }
    }

    /// Whether the kernel's sockets carry it, in place of a card.
    pub(super) fn is_sockets(&self) -> bool {
        matches!(self.provider().split(';').next(), Some("tcp" | "net" | "udp" | "sockets"))
    }

    pub(super) fn ip(&self) -> Option<IpAddr> {
        let info = self.parts().0;
        if !(FI_SOCKADDR..=FI_SOCKADDR_IN6).contains(&info.addr_format) || info.src_addr.is_null() {
            return None;
        }
        // SAFETY: the address has that length.
        let bytes = unsafe { slice::from_raw_parts(info.src_addr.cast::<u8>(), info.src_addrlen) };
        match c_int::from(u16::from_ne_bytes(*bytes.first_chunk()?)) {
            libc::AF_INET => Some((*bytes.get(4..)?.first_chunk::<4>()?).into()),
            libc::AF_INET6 => Some((*bytes.get(8..)?.first_chunk::<16>()?).into()),
            _ => None,
        }
    }

    pub(super) fn binds_memory_to_endpoint(&self) -> bool {
        self.parts().2.mr_mode & FI_MR_ENDPOINT != 0
    }

    /// The bits of a tag that the provider matches.
    pub(super) fn tag_mask(&self) -> u64 {
        u64::MAX.checked_shr(self.parts().3.mem_tag_format.leading_zeros()).unwrap_or(u64::MAX)
    }

    pub(super) fn longest_message(&self) -> usize {
        self.parts().3.max_msg_size
    }

    /// How many receives may be posted at once.
    pub(super) fn most_receives(&self) -> usize {
        self.parts().4.size
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: the library allocated it, and it is freed once.
        unsafe { (self.library.freeinfo)(self.raw) };
    }
}

/// # Safety
///
/// `string` must be null or a C string.
unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}

/// libfabric or a provider pulls in PSM, which takes these signals as it loads and answers them by
/// exiting. Ctrl-C would no longer reach Python, nor `SIGTERM` a job that wants to save itself.
fn keeping_signal_handlers<T>(load: impl FnOnce() -> T) -> T {
    use libc::{SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM};
    let handlers = [SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT].map(|signal| {
        // SAFETY: zeros are a valid `sigaction`, and this call only reads the current one.
        unsafe {
            let mut action = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            (signal, action)
        }
    });
    let loaded = load();
    for (signal, action) in handlers {
        // SAFETY: it is the action that was in place.
        unsafe { libc::sigaction(signal, &action, ptr::null_mut()) };
    }
    loaded
}

/// Has `exit` call `hook`, before the destructor of a libfabric that is already loaded.
pub(super) fn before_unloading(hook: extern "C" fn()) {
    // SAFETY: always safe.
    unsafe { libc::atexit(hook) };
}
