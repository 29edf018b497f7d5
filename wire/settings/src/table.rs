//! Every `RANKWISE_*` variable. Each also has a row in docs/configuration.md.

macro_rules! table {
    ($($(#[$about:meta])* $section:ident { $($item:ident = $name:literal,)* })*) => {
        $($(#[$about])*
        pub mod $section {
            $(#[doc = concat!("`", $name, "`.")]
            pub const $item: crate::Variable = crate::Variable($name);)*

            /// The names of these variables.
            pub const NAMES: &[&str] = &[$($name),*];
        })*

        /// The names of all variables.
        pub fn names() -> impl Iterator<Item = &'static str> {
            [$($section::NAMES),*].into_iter().flatten().copied()
        }
    };
}

table! {
    /// The options of a process group.
    group {
        ADDRESS = "RANKWISE_ADDRESS",
        ALGORITHM = "RANKWISE_ALGORITHM",
        CHECK_FINITE = "RANKWISE_CHECK_FINITE",
        ENCRYPT = "RANKWISE_ENCRYPT",
        FABRIC_DEVICE = "RANKWISE_FABRIC_DEVICE",
        JOB = "RANKWISE_JOB",
        NCCL = "RANKWISE_NCCL",
        PORTS = "RANKWISE_PORTS",
        REPRODUCIBLE = "RANKWISE_REPRODUCIBLE",
        STORE_FILE = "RANKWISE_STORE_FILE",
        THREADS = "RANKWISE_THREADS",
        TIMEOUT = "RANKWISE_TIMEOUT",
        TOKEN = "RANKWISE_TOKEN",
        TRACE = "RANKWISE_TRACE",
        TRANSPORT = "RANKWISE_TRANSPORT",
    }

    /// What `rankwise run` sets for its ranks.
    launcher {
        CHANNEL = "RANKWISE_LAUNCHER",
    }

    /// What makes a process a newcomer to an elastic job.
    elastic {
        JOIN = "RANKWISE_JOIN",
    }

    /// What the Python package reads when PyTorch is imported.
    torch {
        REPLACE_GLOO = "RANKWISE_REPLACE_GLOO",
    }

    /// The JIT's variables.
    jit {
        CACHE = "RANKWISE_JIT_CACHE",
        CACHE_SIZE = "RANKWISE_JIT_CACHE_SIZE",
        INTERPRET = "RANKWISE_JIT_INTERPRET",
        KEEP = "RANKWISE_JIT_KEEP",
        THREADS = "RANKWISE_JIT_THREADS",
        TIMEOUT = "RANKWISE_JIT_TIMEOUT",
        WORK = "RANKWISE_JIT_WORK",
    }

    /// The variables of GPUs.
    cuda {
        LIBRARIES = "RANKWISE_CUDA_LIBRARIES",
    }

    /// The debugger's variables.
    debugger {
        SERVER = "RANKWISE_DEBUGGER",
        TOKEN = "RANKWISE_DEBUGGER_TOKEN",
        WATCH = "RANKWISE_WATCH",
        WATCH_DIR = "RANKWISE_WATCH_DIR",
    }
}

/// Those that do nothing unless the program makes a call, each with what follows "is set, but".
pub(crate) const OPT_IN: [(crate::Variable, &str); 2] = [
    (
        debugger::SERVER,
        "this program has not attached a debugger, so no server sees it. In Python that \
         needs a PyTorch model. A Rust program must call rankwise_debugger::attach on its session, \
         or report to that crate's Probe",
    ),
    (
        debugger::WATCH,
        "this program has not attached a watch, so nothing is watched. In Python that needs a \
         PyTorch model. A Rust program must call rankwise_watch::attach or \
         rankwise_debugger::attach on its session, or report to a Probe",
    ),
];
