"""The rankwise backend for torch.distributed: ``init_process_group("rankwise")``."""

from ._versions import check_torch

check_torch()  # First, since the other modules use what other versions lack.

from ._join import register  # noqa: E402
from ._native import VERSION  # noqa: E402
from ._shared import empty  # noqa: E402

__all__ = ["__version__", "empty", "register"]
__version__: str = VERSION

register()
