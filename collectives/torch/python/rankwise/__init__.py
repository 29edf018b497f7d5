"""Collectives for PyTorch and NumPy, whose failures name the rank at fault.

`Elastic`, `optim.AdamW`, `compress`, `empty`, `WatchError` and `ProcessGroup` each have their own
help. The rest of this text is the reference for the backend that
`dist.init_process_group("rankwise")` selects. docs/pytorch.md is its guide, and docs/cuda.md covers
CUDA tensors.

Forming groups
--------------
Ranks meet through the store that PyTorch made, so torchrun and every `init_method` work, and
`RANKWISE_STORE_FILE` has no effect. A store of your own needs all of `Store`'s methods.
`pg_options` are ignored. PyTorch allows `dist.split_group` only with `device_id=`, and before 2.16
only with a GPU; `group.split_group` always works.

Calls pass through PyTorch's dispatcher, so `torch.compile`, `torch.func`, tensor subclasses and the
profiler treat them as they treat Gloo's. The flight recorder and `TORCH_DIST_NAN_CHECK` need
PyTorch 2.14, and on 2.14 and 2.15 the recorder also needs `TORCH_FR_BUFFER_SIZE`.
`RANKWISE_CHECK_FINITE=1` checks for NaN on any version.

Tensors
-------
- Contiguous tensors are used in place. Strided tensors, and inputs that overlap outputs, are
  copied. A list of parts is joined into a temporary tensor unless the parts lie back to back.
- Parts may be uneven in `all_gather`, `reduce_scatter`, `all_to_all` and `all_to_all_single`. Ranks
  may use different forms of one call, such as `all_gather` and `all_gather_single`.
- Complex tensors support `SUM`, `AVG` and `PREMUL_SUM`, and `PRODUCT` through `group.allreduce`. A
  `view_as_real` view matches complex tensors and other such views, but no plain real tensor.
- `float8_e4m3fn` and `float8_e5m2` are reduced in `float32` and rounded once. Other 8-bit floats
  and packed integers can be moved but not reduced.
- Sparse COO tensors support `all_reduce` with `SUM` or `AVG`.
- `AVG` of integers rounds towards zero. With `PREMUL_SUM`, each rank has its own factor.
- Wait for a `Work` before you use its tensors again. Dropping it cancels nothing.

DDP on one host
---------------
The gradients are summed in place when the backward pass ends, with the same bits as through DDP's
buckets. DDP makes its usual copies with `gradient_as_bucket_view`, a communication hook, a group
that spans hosts, more than one thread, or another collective during the backward pass. It also
copies a gradient that is under 128 KiB or shares its memory. If a sum fails, its gradients may be
left partly summed. Until the pass ends, don't write to a finished gradient through `data_ptr()` or
its storage.

Errors
------
A failure raises `dist.DistBackendError` with the fields of `Error`, whose ranks are those of the
whole job. A call that is only refused leaves the group working, and has empty fields.

- When the group's timeout passes without progress, or a `monitored_barrier` expires, the group
  fails on every rank. When `work.wait(timeout)` expires, only the caller gets an error, and the
  operation goes on. The timeout of an `irecv` counts only during `wait()`.
- Ctrl-C during a wait fails the group. `Future.wait()` is PyTorch's own, and ignores Ctrl-C. A
  future made by `then` turns an error into a `RuntimeError` with the same text.
- A signal handler that runs during a wait may destroy the waiting group, but not otherwise use it.
  To checkpoint on a signal, set a flag in the handler.
- If an exception ends a rank, its peers' errors quote that exception.
- Groups that were not destroyed finish their work and close at exit. If an operation failed and
  nobody waited for it, `destroy_process_group` raises the error, or else the process prints it and
  exits with status 1.

Lines, stacks and stragglers
----------------------------
An error credits a call to the innermost line outside PyTorch, rankwise, the standard library and
installed packages. A stack is read from memory without stopping its thread, on CPython 3.10 to
3.15, and is cut to 16 KiB. A process that is stopped, as by SIGSTOP, can't give one.

The lowest rank warns of stragglers, so it must take part in the work. A step is a call of
`optimizer.step()` outside compiled code, and a program without steps is judged by its collectives.
Waiting for a message, or for a broadcast before the first step, blames nobody. Time for which a
rank had no core is not held against it, so on an overloaded machine a straggler may go unnamed.

Changing a group's members
--------------------------
Only the ranks that stay call `dist.shrink_group`, all with the same list, which may include healthy
ranks. It needs neither rank 0 nor the store. If another rank has died meanwhile, it raises an error
that names that rank; call it again with both. `SHRINK_ABORT` fails unfinished operations rather
than waiting for them. For a subgroup, list ranks of that subgroup. After a shrink, an error's
`ranks` has the new numbers, while its text keeps the launcher's.

From PyTorch 2.14, `dist._reconfigure(uuid, handles)` gives a group other members in place, even
after a failure. With `enable_reconfigure=True`, the group has no members until the first such call.
The members meet through the store of `init_process_group`, which therefore should not live in a
rank that may die. They all need the same `RANKWISE_TOKEN`, or none. Make subgroups again
afterwards.

RANKWISE_REPLACE_GLOO
---------------------
Set the variable on every rank before Python starts. It replaces the class `ProcessGroupGloo`, so it
also covers a default backend, Gloo's part of `"cpu:gloo,cuda:nccl"`, and programs that construct
the class themselves. Subclasses of it are refused. Gloo's timeout and the first interface in
`GLOO_SOCKET_IFNAME` apply, and its other options are ignored. If rankwise can't be loaded, making a
group raises an error rather than falling back to Gloo. `TORCH_DEVICE_BACKEND_AUTOLOAD=0` disables
the variable.

Unlike Gloo, rankwise keeps jobs apart. If a group joins processes of different launches, such as a
trainer and an inference server, give them the same `RANKWISE_JOB` and `RANKWISE_TOKEN`.
"""

import importlib
import sys
from typing import TYPE_CHECKING

from ._errors import (
    ArgumentError,
    CallSite,
    Error,
    ExcludedError,
    GroupFailedError,
    NoMajorityError,
    OutsideError,
    RendezvousError,
    RootLostError,
    UnfitError,
    WatchError,
)
from ._native import VERSION, ProcessGroup, Received, ScaledSum, Work
from ._piece import Piece

if TYPE_CHECKING:
    from . import optim as optim
    from ._compression.compressor import Compressor as Compressor
    from ._compression.models import compress as compress
    from ._elastic.job import Elastic as Elastic
    from ._shared import empty as empty

__all__ = [
    "ArgumentError",
    "CallSite",
    "Error",
    "ExcludedError",
    "GroupFailedError",
    "NoMajorityError",
    "OutsideError",
    "Piece",
    "ProcessGroup",
    "Received",
    "RendezvousError",
    "RootLostError",
    "ScaledSum",
    "UnfitError",
    "WatchError",
    "Work",
    "__version__",
]
__version__: str = VERSION


def __getattr__(name: str) -> object:
    """What needs PyTorch is imported when it is asked for."""
    if name == "Elastic":
        from ._elastic.job import Elastic

        return Elastic
    if name == "Compressor":
        from ._compression.compressor import Compressor

        return Compressor
    if name == "compress":
        from ._compression.models import compress

        return compress
    if name == "empty":
        from ._shared import empty

        return empty
    if name == "optim":
        return importlib.import_module(".optim", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


# If PyTorch comes later, `rankwise_autoload` does this.
if (_torch := sys.modules.get("torch")) is not None and _torch.distributed.is_available():
    from ._backend import register as _register

    _register()
