"""The class that programs use."""

import atexit
import os
import sys
from collections.abc import Iterator, Sequence
from datetime import timedelta
from types import TracebackType
from typing import Any

import torch
from torch.utils.data import Dataset

from .. import _default, _watch
from .._errors import ArgumentError, OutsideError
from .._native import ElasticRank
from . import collectives
from .loader import Loader, seed_all
from .state import Plain, State, Stateful
from .tensors import Tensors, find_parameters


class Elastic:
    """Data-parallel training that outlives any of its ranks, with the same result.

    `batch_size` is the number of samples in a step, over all ranks. `state` lists everything that a
    step changes: the model, its optimiser, and whatever else has a `state_dict`. When this returns
    they hold the running job's state, the latest checkpoint's, or else rank 0's.

    With `micro_batch_size`, a step is cut into batches of that size, which are the same whoever
    computes them. `checkpoints` is a folder to save in and resume from. A rank that keeps the
    others waiting for `timeout` is left out.

    `compress` is "bf16", "int8" or "int4", for what ranks sum between hosts. With `local_steps`,
    each rank trains alone for so many steps, and then an outer step with `outer_lr` and
    `outer_momentum` applies the mean of their progress (DiLoCo). It runs beside the next
    `merge_after` steps. Such a job needs `with`, whose end gives all ranks the same weights.

    Further arguments are `DataLoader`'s.
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        batch_size: int,
        state: Sequence[Stateful | dict[Any, Any]],
        *,
        micro_batch_size: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        checkpoints: str | os.PathLike[str] | None = None,
        checkpoint_interval: float | timedelta | None = None,
        timeout: float | timedelta | None = None,
        compress: str | None = None,
        local_steps: int | None = None,
        merge_after: int | None = None,
        outer_lr: float | None = None,
        outer_momentum: float | None = None,
        **loader_arguments: Any,  # noqa: ANN401 (they are passed on)
    ) -> None:
        objects = _checked(state)
        parameters = find_parameters(objects)
        self._loader = Loader(dataset, loader_arguments)
        self._state = State(objects, parameters)
        self._tensors = Tensors(objects, parameters)
        settings = {
            "samples": len(dataset),  # type: ignore[arg-type]
            "batch_size": batch_size,
            "micro_batch_size": micro_batch_size,
            "seed": seed,
            "shuffle": bool(shuffle),
            "drop_last": bool(drop_last),
            "checkpoints": None if checkpoints is None else os.path.expanduser(checkpoints),
            "checkpoint_interval": checkpoint_interval,
            "timeout": timeout,
            "compress": compress,
            "local_steps": local_steps,
            "merge_after": merge_after,
            "outer_lr": outer_lr,
            "outer_momentum": outer_momentum,
        }
        self._has_local_steps = local_steps is not None
        self._rank = ElasticRank(settings, self._tensors.layout(), self._state, _default.take())
        self._pid = os.getpid()
        self._shown: tuple[int, int, int] | None = None
        self._has_been_member = self._is_in_step = self._is_closed = False
        self._is_asked_to_leave = self._is_entered = False
        self._follow()
        # The step that the job has jumped to, until the program has looked.
        self._unseen_jump: int | None = self._step or None
        seed_all(self._seed)
        collectives.route(self._run)
        atexit.register(self._close_at_exit)

    @property
    def step(self) -> int:
        """The number of steps that have been completed. It jumps on a rank that has missed some."""
        self._unseen_jump = None
        return self._step

    @property
    def epoch(self) -> int:
        """The epoch that the coming step begins in, from 0."""
        self._unseen_jump = None
        return self._epoch

    @property
    def address(self) -> str:
        """What `RANKWISE_JOIN` must be for a process of this host to join the job."""
        return self._rank.address()

    def batches(self) -> Iterator[Any]:
        """This rank's batches of the next step: perhaps none, and after a death, more.

        For each, call `backward` on the mean loss over its samples. Once the loop has ended, `step`
        is one more, and every `.grad` has had the mean over all samples of the step added to it.
        With `local_steps`, that is the mean over this rank's samples.
        """
        if self._is_closed:
            raise ArgumentError("the job has been closed")
        if self._is_in_step:
            raise ArgumentError("the last loop over batches() was left before its end")
        if self._unseen_jump not in (None, self._step):
            raise ArgumentError(
                f"this rank has jumped to step {self._unseen_jump}, but its loop counts the steps "
                "itself, and would make too many. Write `while job.step < steps:`"
            )
        self._state.check_optimizers()
        if self._has_local_steps and not self._is_entered:
            raise ArgumentError(
                "with local_steps, ranks have weights of their own until the job ends. Train "
                "inside `with rankwise.Elastic(...) as job:`, and save the model after that block"
            )
        self._is_in_step, loads, first = True, None, self._step
        while True:
            if self._is_asked_to_leave:
                self._rank.leave()
            try:
                batch = self._rank.next_batch()
            except SystemExit:
                self._end(has_succeeded=False)
                raise
            self._follow()
            # A rank that was left out begins again, with the others' state.
            if loads != self._state.loads:
                self._tensors.begin_step()
                loads = self._state.loads
            if batch is None:
                break
            _watch.begin_step(self._step + 1)
            samples = self._loader.fetch(batch, self._rank.upcoming)
            seed_all(batch[0])
            self._tensors.begin_batch(self._rank)
            yield samples
            self._tensors.end_batch(self._rank)
        self._tensors.end_step(self._rank)
        if self._has_local_steps:
            self._state.weights.check_frozen(self._rank.used(len(self._tensors.parameters)))
        else:
            # It compares the ranks' weights, which in local steps are meant to differ.
            _watch.end_batches(self, self._step, self._tensors.parameters)
        seed_all(self._seed)
        self._is_in_step = False
        if self._step != first + 1:
            self._unseen_jump = self._step - 1

    def leave(self) -> None:
        """Does what SIGTERM does: the process exits once a step is complete.

        A signal handler or another thread may call it.
        """
        self._is_asked_to_leave = True

    def close(self) -> None:
        """Ends this rank's part after its last step, and saves a checkpoint.

        It waits for the other ranks. So does the program's exit, but that saves nothing.
        After local steps, it gives all ranks the same weights.
        """
        self._end(has_succeeded=True, saves=True)

    def __enter__(self) -> "Elastic":  # noqa: PYI034 (Python 3.10 has no Self)
        self._is_entered = True
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        is_orderly = isinstance(error, SystemExit) and not error.code
        self._end(has_succeeded=kind is None or is_orderly, saves=kind is None)

    def _close_at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        try:
            # This saves nothing: it may have exited in mid-step, or for weights of no use.
            self._end(has_succeeded=not hasattr(sys, "last_value") or hasattr(sys, "ps1"))
            self._rank.abandon()
        except Exception as error:  # noqa: BLE001 (raised here, it would leave the status 0)
            print(f"rankwise: {error}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)

    def _end(self, has_succeeded: bool, saves: bool = False) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        collectives.route(None)
        self._tensors.close()
        try:
            if has_succeeded:
                self._rank.finish(saves)
                self._follow()
            else:
                self._rank.abandon()
        finally:
            self._loader.close()
            # The exit handler keeps this object, to close the group. It need not keep the model.
            self._state.release()
            del self._tensors

    def _follow(self) -> None:
        self._step, self._epoch, self._seed, rank, size, group = self._rank.standing()
        if (rank, size, group) != self._shown:
            _default.follow(self._rank.group(), rank, size)
            self._shown = rank, size, group
            self._has_been_member |= group != 0

    def _run(self, call: collectives.Call, may_skip: bool) -> None:
        try:
            call(self._rank)
        except OutsideError:
            # What a rank computes after it was left out is thrown away when it comes back.
            if not (call is ElasticRank.barrier or (may_skip and self._has_been_member)):
                raise
        finally:
            self._follow()


def _checked(state: object) -> list[Stateful]:
    objects: list[Any] = list(state) if isinstance(state, list | tuple) else [state]
    objects = [Plain(it) if isinstance(it, dict) else it for it in objects]
    for it in objects:
        if isinstance(it, Plain) and any(
            hasattr(v, "state_dict") for v in it.state_dict().values()
        ):
            raise ArgumentError("state must list the model and the optimiser themselves")
        if not (hasattr(it, "state_dict") and hasattr(it, "load_state_dict")):
            raise ArgumentError(
                f"state must be a list of objects with a state_dict, not {type(it)}"
            )
        # It makes its scale at the first loss, which a rank with no batch never has.
        if isinstance(it, torch.amp.GradScaler) and it.is_enabled():
            it.scale(torch.zeros((), device=it._device))
    if not find_parameters(objects):
        raise ArgumentError("state has no parameters: it must include the model")
    return objects
