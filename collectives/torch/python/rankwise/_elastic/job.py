"""The class that programs use."""

import atexit
import os
import sys
from collections.abc import Iterator, Sequence
from datetime import timedelta
from types import TracebackType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import Dataset

from .. import _default, _watch
from .._errors import ArgumentError, OutsideError
from .._native import ElasticRank
from . import collectives
from .loader import Loader, seed_all
from .state import Plain, State, Stateful
from .tensors import Tensors, find_parameters


class Elastic:
    """Data-parallel training that continues when ranks die, leave or join.

    docs/elastic.md is the guide. When the constructor returns, `state` holds the running job's
    state, the latest checkpoint's, or else rank 0's. Under `rankwise run --replace`, a program may
    make only one job, since a newcomer starts from the top and can join only the first.

    Arguments
    ---------
    - `dataset` has a length and takes an index. It must be the same on all ranks.
    - `batch_size` is the number of samples in a step, over all ranks.
    - `state` lists everything that a step changes: objects with `state_dict` and `load_state_dict`,
      and dictionaries of plain values. It is saved as `batches()` begins, so a resumed job repeats
      whatever the loop does before that call.
    - `micro_batch_size` cuts every step into batches of that size, whoever computes them. Choose it
      so that each rank gets several. By default a rank's whole share is one batch.
    - `seed` decides the order of the samples and the random numbers. With `shuffle`, each epoch has
      its own order. Without `drop_last`, an epoch's last step is filled from the next epoch.
    - `checkpoints` is a folder to save in and resume from. `checkpoint_interval` defaults to 50
      times what the last checkpoint took, and at least a second.
    - `timeout` is how long a rank may keep the others waiting before it is left out. It defaults to
      the default group's if there is one, or else to `RANKWISE_TIMEOUT` or 10 minutes.
    - `compress` is "bf16", "int8" or "int4", for the sums between hosts.
    - `local_steps`, `merge_after`, `outer_lr` and `outer_momentum` have ranks train alone between
      outer steps, as docs/slow-links.md describes.
    - Further arguments are `DataLoader`'s, except `sampler`, `batch_sampler` and `generator`.

    Gradients, buffers and random numbers
    -------------------------------------
    Inside the loop over `batches()`, `.grad` is None, and `optimizer.step()` is an error. After the
    loop, the step's mean has been added to the earlier `.grad`, so gradients can be accumulated
    over steps. A batch is weighted by its number of samples. For a mean over tokens, divide a
    batch's summed loss by its number of samples times a constant.

    Each batch starts from the buffers that the step began with, and the step ends with the mean of
    the results. Buffers with `persistent=False` are each rank's own. The global generators of
    PyTorch, NumPy and Python are seeded before each batch and after each step, so nothing depends
    on which rank draws.

    Your own collectives
    --------------------
    The job keeps the default group current, so `dist.get_rank()` and `dist.get_world_size()` change
    with the members. Ranks keep their order, and newcomers come last. Make subgroups again after a
    change.

    `all_reduce`, `reduce` and `barrier` complete among the survivors of a death. So do `broadcast`
    and `broadcast_object_list`, but they raise `RootLostError` until the next step if the root has
    died or been renumbered. Other collectives, and all on subgroups, raise `DistBackendError`. If
    you catch either error, the job goes on at the next `batches()`.

    A rank that dies right after a step has counted in the gradients, but is missing from a later
    `all_reduce` of the loss. Sum the numbers of samples too if that mean must be exact. Before a
    newcomer's first step, `barrier` returns at once and other collectives raise `OutsideError`.

    Joining and leaving
    -------------------
    A newcomer fetches only those 4 MiB blocks of the state that differ from its own, so frozen
    weights that it has loaded itself cost nothing. It then replays the steps that it has missed, by
    running your loop with no batches and with the members' gradients. It jumps to the current step
    instead if those gradients outweigh the state, or if the program calls collectives that don't
    survive a death. During a join, each member holds one more copy of the state, and rank 0 up to
    two. A rank that comes after the job has finished exits with status 0.

    On SIGTERM a rank completes its step and exits with status 143. A program with its own handler
    for the signal keeps that handler, and can call `leave()` there.

    Checkpoints
    -----------
    To resume, the number of samples, `batch_size`, `seed`, `shuffle` and `drop_last` must be
    unchanged. A damaged file is skipped with a warning, but if no file is whole the job doesn't
    start. A failure to write is a warning, except for the last checkpoint. Values other than
    tensors are loaded with `weights_only=True`, so allow your own classes with
    `torch.serialization.add_safe_globals`. `torch.load` can't read the files. To extract the model,
    start the same program with the same folder and save `model.state_dict()`.

    Compression
    -----------
    `compress` applies to the `float32`, `bfloat16` and `float16` parameters that train when the job
    begins, and takes two more `float32` copies of their gradients. Checkpoints include the
    residuals. A rank that leaves hands its residual to the others, and one that dies loses it.

    Local steps
    -----------
    Such a job needs `with`, whose end gives all ranks the mean of their weights and buffers. The
    optimiser's state and a `GradScaler`'s scale stay each rank's own. An `outer_lr` of 1 with an
    `outer_momentum` of 0 makes each outer step a plain mean. `float64` weights are refused. Only
    parameters that require gradients when the job is made can train, so to thaw a parameter later,
    freeze it after that call.

    Ranks join, leave and save checkpoints only at outer steps. A newcomer gets rank 0's state while
    the members wait, and a checkpoint has rank 0's optimiser state. The arguments for local steps
    may change when a job resumes.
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
        check = torch._disable_dynamo(lambda optimizer, *_: self._check_step(optimizer))
        self._step_hook = register_optimizer_step_pre_hook(check)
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

    def _check_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._state.is_updated_by(optimizer):
            return
        self._state.check_listed(optimizer)
        if self._is_in_step:
            raise ArgumentError(
                "call optimizer.step() after the loop over batches() has run to its end. Until "
                "then .grad is None, so the step would change nothing"
            )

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
        self._step_hook.remove()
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
