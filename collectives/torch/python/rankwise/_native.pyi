"""The native half of this package. `src/lib.rs` defines it."""

from ._arrays import ProcessGroup as ProcessGroup
from ._arrays import Received as Received
from ._arrays import ScaledSum as ScaledSum
from ._arrays import Work as Work

VERSION: str
C_INTERFACE: int

def close_groups(status: int) -> None: ...
def compile_and_load(source: str, flags: list[str], notice: str) -> None: ...
def error_fields(message: str) -> dict[str, object]: ...
def raise_interruption() -> None: ...
