//! CUDA graphs, as another library would capture and replay them.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use rankwise_devices::Stream;
use rankwise_devices::cuda::{Current, Library};

type Handle = *mut c_void;

pub struct Graph {
    executable: Handle,
    stream: Stream,
}

/// Calls a function of the driver, whose parameters must be these arguments' types.
macro_rules! driver {
    ($name:literal($($argument:expr => $type:ty),*)) => {{
        let name: &CStr = $name;
        // SAFETY: each is called as cuda.h declares it, with live handles.
        let code = unsafe {
            let function: unsafe extern "C" fn($($type),*) -> i32 =
                Library::driver().unwrap().symbol(name).unwrap();
            function($($argument),*)
        };
        assert_eq!(code, 0, "{name:?}");
    }};
}

impl Graph {
    /// Captures what `queue` puts on `stream`, in the strictest mode.
    pub fn capture(stream: &Stream, queue: impl FnOnce()) -> Self {
        let (current, mut graph, mut executable) =
            (Current::of(stream).unwrap(), null_mut(), null_mut());
        driver!(c"cuStreamBeginCapture_v2"(current.stream() => Handle, 0 => u32));
        queue();
        driver!(c"cuStreamEndCapture"(current.stream() => Handle, &mut graph => *mut Handle));
        driver!(c"cuGraphInstantiateWithFlags"(&mut executable => *mut Handle, graph => Handle, 0 => u64));
        driver!(c"cuGraphDestroy"(graph => Handle));
        Self { executable, stream: stream.clone() }
    }

    pub fn replay(&self) {
        let current = Current::of(&self.stream).unwrap();
        driver!(c"cuGraphLaunch"(self.executable => Handle, current.stream() => Handle));
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let _current = Current::of(&self.stream).unwrap();
        driver!(c"cuGraphExecDestroy"(self.executable => Handle));
    }
}
