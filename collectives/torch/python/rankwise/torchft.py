"""A process group for torchft, which must be installed."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torchft.process_group import ProcessGroupWrapper  # type: ignore[import-not-found]

from . import _backend

__all__ = ["ProcessGroupRankwise"]


class ProcessGroupRankwise(ProcessGroupWrapper):  # type: ignore[misc]
    """Takes the place of `torchft.ProcessGroupGloo`, with the same `timeout`.

    An operation fails as soon as a replica dies, and its error names that replica's rank. The next
    quorum still waits for the lighthouse's heartbeat timeout.

    All replicas need the same `RANKWISE_TOKEN`, or none. Set it if you start them with separate
    calls of `rankwise run`, since each would make up its own. This class is tested with torchft
    0.2.0, which needs `opentelemetry-sdk==1.39.*`.
    """

    _pg: dist.ProcessGroup | None

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> dist.ProcessGroup:
        ranks, name = list(range(world_size)), f"torchft_quorum_{self._quorum_id}"
        backend = _backend.join(store, rank, ranks, self._timeout, name, None, has_members=False)
        group = dist.ProcessGroup(store, rank, world_size)
        group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
        for device in _backend.devices():
            group._register_backend(
                torch.device(device), dist.ProcessGroup.BackendType.CUSTOM, backend
            )
        with torch._C._DisableTorchDispatch():
            torch.ops.rankwise.regroup(group.boxed())
        return group

    def getBackendName(self) -> str:
        return "torchft-rankwise"

    def abort(self, errored: bool = True) -> None:
        """`configure` calls it with no error, when a slower peer may be in its last operation."""
        if errored:
            super().abort()
        else:
            self.shutdown()

    def shutdown(self) -> None:
        """Leaves the group. It may be configured again."""
        group, self._pg = self._pg, None
        if group is not None:
            with torch._C._DisableTorchDispatch():
                torch.ops.rankwise.leave(group.boxed())

    def errored(self) -> Exception | None:
        """Only on a GPU can an operation fail after its `wait` has returned."""
        if (group := self._pg) is None or not torch.cuda.is_initialized():
            return None
        with torch._C._DisableTorchDispatch():
            has_failed = torch.ops.rankwise.has_failed(group.boxed())
        return dist.DistBackendError("the group has failed or was aborted") if has_failed else None

    def set_timeout(self, timeout: timedelta) -> None:
        """It holds from now on, also for the present group."""
        super().set_timeout(timeout)
        if (group := self._pg) is not None:
            group._get_backend(torch.device("cpu")).set_timeout(timeout)
