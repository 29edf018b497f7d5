"""Makes `.grad` the mean over the ranks by the end of each backward pass, as DDP does."""

import functools
import itertools
import weakref
from array import array
from collections.abc import Callable, Container, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._compression.replicas import Replicas
from .._errors import ArgumentError, GroupFailedError
from .._groups import as_backend_errors, find_group
from .._native import ProcessGroup
from . import _ranks
from ._buckets import Overlap, Slot, average
from ._deferred import Backoff, Deferral, plain_gradient
from ._pool import ABSENT, ELSEWHERE, Pool
from ._tensors import can_train, check

_arrivals = itertools.count(1)


class Gradients:
    """Those of one parameter group."""

    def __init__(
        self, parameters: Sequence[Tensor], averager: "Averager", compressor: Replicas | None
    ) -> None:
        trainable = [
            it for it in parameters if can_train(it) and it.is_leaf and not it.is_inference()
        ]
        self.slots = [Slot(it, compressor) for it in trainable]
        self.is_paused = self.is_dropped = self.is_released = False
        self._averager = averager
        self._hooks = {
            slot: self._hook(slot, it) for slot, it in zip(self.slots, trainable, strict=True)
        }

    def _hook(self, slot: Slot, parameter: Tensor) -> RemovableHandle:
        # A frozen parameter takes no hook, but keeps one for when it thaws.
        trains = parameter.requires_grad
        hook: RemovableHandle = parameter.requires_grad_().register_post_accumulate_grad_hook(
            functools.partial(self._arrive, slot)
        )
        parameter.requires_grad_(trains)
        return hook

    def _arrive(self, slot: Slot, parameter: Tensor) -> None:
        plain_gradient(parameter)
        try:
            if self._averager.begin(self) and not self.is_dropped:
                slot.arrival = next(_arrivals)
                hooks = parameter._post_accumulate_grad_hooks or ()
                slot.is_final = len(hooks) == 1 and not self.is_paused
                self._averager.note(slot)
        except GroupFailedError:
            # Entering it for each gradient would take too long.
            with as_backend_errors(self._averager.given):
                raise

    def drop(self) -> None:
        """The optimiser is gone. The collector calls this, on each rank at another time.

        So the hooks stay for one more pass, in which this rank tells those that still average.
        """
        self.is_dropped = True
        if not self._averager.is_in_backward():
            for slot in self.slots:
                slot.parameter = None
                if slot.compressor is not None:
                    slot.compressor.clear()
            self._averager.tidy()

    def release(self) -> None:
        """Ends the averaging. All ranks call it between the same two passes."""
        for hook in self._hooks.values():
            hook.remove()
        for slot in self.slots:
            slot.parameter = None
        self.is_dropped, self.is_released, self._hooks = True, True, {}

    def keep_only(self, parameters: Container[Tensor | None]) -> None:
        for slot in [it for it in self.slots if it.parameter not in parameters]:
            self._hooks.pop(slot).remove()
            self.slots.remove(slot)
            slot.parameter = None
            if not self.slots:
                self.release()


class Averager:
    """It serves all optimisers of a group, since ranks may reach their parameters in any order.

    A pass ends with the ranks telling each other which parameters they have used. If they share
    memory, they then defer the means of large gradients. If not, they have begun on them already.
    """

    def __init__(self, given: dist.ProcessGroup | None) -> None:
        self.given = given
        self._members: list[Gradients] = []
        # Autograd holds the callback for as long as the pass lasts, however that ends.
        self._callback: weakref.ref[Callable[[], None]] | None = None
        self._is_collective = False
        self._pool: Pool | None = None
        self._move_to(None)

    def _move_to(self, group: ProcessGroup | None) -> None:
        self._group = group
        self._members = [it for it in self._members if not it.is_released]
        self._drop_pool()
        # Those that the pool was made for.
        self._slots: list[Slot] = []
        self._deferral: Deferral | None = None
        self._overlap: Overlap | None = None
        self._last_used: set[Slot] = set()
        # The passes in a row that have thrown a compressed mean away.
        self._wasteful_passes = 0
        self._backoff, self._was_read = Backoff(), False

    def group(self, may_be_early: bool = False) -> ProcessGroup | None:
        """The one at present: the default group may have been made, replaced or taken over.

        Asking for it starts the sums that DDP has put off. Within a pass that has to come before
        any call of ours, as a rank with plain buckets has started them already.
        """
        group = find_group(self.given, "rankwise.optim", may_be_early)
        if not _ranks.is_same(group, self._group):
            self._move_to(group)
        return group

    def add(self, member: Gradients) -> None:
        """A collective."""
        group = self.group(may_be_early=True)
        self._members.append(member)
        if group is not None:
            self._end_deferral()
            self._backoff, self._was_read = Backoff(), False
            self._agree_on_members(group, "optimizer")
            self._make_pool(group)

    def admit(self, member: Gradients) -> None:
        """As `add`, but the next pass lays out the pool. All ranks call it before that."""
        self._members.append(member)

    def catch_up(self, member: Gradients) -> None:
        """A collective. It averages gradients that came before their parameters were watched."""
        if (group := self.group()) is None:
            return
        counts = {"the number of their new parameters": str(len(member.slots))}
        _ranks.agree(group, "optimizer_step", counts)
        gradients = [None if it.parameter is None else it.parameter.grad for it in member.slots]
        # One that has been changed since, as by clipping, is left for the step to compare.
        flags = array("B", [0 if it is None else 2 if it._version else 1 for it in gradients])
        group.all_reduce(flags, "max")
        average(group, [it for it, flag in zip(member.slots, flags, strict=True) if flag == 1])

    def tidy(self) -> None:
        """Frees the pool once it serves nobody. Any new member makes all ranks lay out another."""
        if all(it.is_dropped for it in self._members):
            self._drop_pool()
            if self._deferral is not None:
                self._deferral.release()

    def _drop_pool(self) -> None:
        self._withdraw_pool()
        self._pool = None

    def offer_pool(self) -> None:
        """It holds until our next pass ends. Otherwise other models would fill the pool."""
        if (pool := self._pool) is not None:
            pool.offer()

    def _withdraw_pool(self, *_: object) -> None:
        if (pool := self._pool) is not None:
            pool.withdraw()

    def _make_pool(self, group: ProcessGroup) -> None:
        self._drop_pool()
        self._slots = [slot for member in self._members for slot in member.slots]
        if len(group.hosts) == 1 and (pool := Pool(group, self._slots)).addresses:
            self._pool = pool

    def is_in_backward(self) -> bool:
        return self._callback is not None and self._callback() is not None

    def begin(self, member: Gradients) -> bool:
        """Called for each gradient. It says whether there are others to average with."""
        is_first = not self.is_in_backward()
        turns_collective = not member.is_paused and (is_first or not self._is_collective)
        if (is_first or turns_collective) and not self._has_group(member):
            return False
        if is_first:
            callback = functools.partial(self._finish)
            self._callback = weakref.ref(callback, self._withdraw_pool)
            torch.autograd.Variable._execution_engine.queue_callback(callback)
            # The traceback of an error below would keep it, and the pass would never seem to end.
            del callback
            self._is_collective = False
            if self._overlap is not None:
                self._overlap.begin()
            self.offer_pool()
        # A copied optimiser counts only once it is used, as one rank alone may have made it.
        if member not in self._members:
            self._members.append(member)
        if turns_collective:
            self._is_collective = True
            self._end_deferral()
        return True

    def _has_group(self, member: Gradients) -> bool:
        try:
            return self.group() is not None
        except ArgumentError:
            if member.is_dropped:
                return False
            raise

    def _end_deferral(self) -> None:
        """The last pass's blocks become free once no rank can want them any more."""
        if (deferral := self._deferral) is None or self._group is None:
            return
        deferral.take_means()
        _ranks.agree(self._group, "backward", {})
        deferral.release()
        self._deferral, self._was_read = None, deferral.was_read

    def note(self, slot: Slot) -> None:
        if self._overlap is not None:
            self._overlap.note(slot)

    def _finish(self) -> None:
        try:
            if self._is_collective and (group := self.group()) is not None:
                with torch.no_grad(), as_backend_errors(self.given):
                    self._average(group)
        finally:
            self._callback = None
            self._withdraw_pool()

    def _average(self, group: ProcessGroup) -> None:
        early = []
        if self._overlap is not None:
            self._overlap.finish()
            early = self._overlap.buckets
        self._agree_on_members(group, "backward")
        alarms = [self._was_read, *(it.is_outdated for it in early)]
        (was_read, *outdated), used = self._find_used(group, alarms)
        is_resized, self._was_read = self._measure(used), False

        left = dict.fromkeys(used)
        for bucket, is_outdated in zip(early, outdated, strict=True):
            for slot, part in bucket.parts.items():
                if slot in left and not is_outdated:
                    slot.deliver(part)
                    del left[slot]
        if is_resized or self._slots != [it for member in self._members for it in member.slots]:
            self._make_pool(group)
        elif self._pool is not None and self._backoff.should_defer(bool(was_read)):
            left = dict.fromkeys(self._defer(group, self._pool, list(left)))
        average(group, list(left))
        for slot in used:
            slot.is_final = False

        if early:
            wasted = (it.compressor for it, flag in zip(early, outdated, strict=True) if flag)
            self._wasteful_passes = self._wasteful_passes + 1 if any(wasted) else 0
        if is_resized or self._pool is not None or set(used) != self._last_used:
            self._overlap, self._wasteful_passes = None, 0
        elif self._wasteful_passes > 1:
            # The residual goes with each mean that is thrown away, so there would be no feedback.
            self._overlap = None
        elif self._overlap is None:
            self._overlap = Overlap(group, used, self.group)
        self._last_used = set(used)

    def _agree_on_members(self, group: ProcessGroup, purpose: str) -> None:
        def counts() -> dict[str, str]:
            sizes = [len(it.slots) for it in self._members]
            return {"the sizes of their optimisers' groups": str(sizes)}

        if _ranks.differ(group, purpose, counts()):
            # Some may have had optimisers before they joined the group.
            for member in [it for it in self._members if it.is_dropped]:
                self._remove(member)
            _ranks.agree(group, purpose, counts())

    def _remove(self, member: Gradients) -> None:
        member.release()
        self._members.remove(member)

    def _find_used(
        self, group: ProcessGroup, alarms: Sequence[bool]
    ) -> tuple[list[int], list[Slot]]:
        """Which `alarms` any rank has raised, and which slots any has used, in the order of use."""
        slots = [slot for member in self._members if not member.is_paused for slot in member.slots]
        first = min((it.arrival for it in slots if it.arrival), default=0)
        for slot in slots:
            if slot.parameter is None or slot.parameter.grad is None:
                slot.arrival = 0
        flags = array("q", alarms)
        for member in self._members:
            flags.append(member.is_dropped)
            is_due = not member.is_paused
            flags.extend(
                it.arrival - first + 1 if it.arrival and is_due else 0 for it in member.slots
            )
        for slot in slots:
            slot.arrival = 0
        group.all_reduce(flags, "max")

        answers = iter(flags[len(alarms) :])
        used: dict[Slot, int] = {}
        for member in list(self._members):
            is_dropped, *arrivals = itertools.islice(answers, 1 + len(member.slots))
            if is_dropped:
                self._remove(member)
            else:
                used |= {slot: it for slot, it in zip(member.slots, arrivals, strict=True) if it}
        # Several optimisers may have been given one model.
        once = {id(it.parameter): it for it in used}
        return list(flags[: len(alarms)]), sorted(once.values(), key=used.__getitem__)

    def _measure(self, slots: Sequence[Slot]) -> bool:
        """Whether the program has changed the size or dtype of any."""
        changed = [it for it in slots if not it.is_as_measured()]
        for slot in changed:
            assert slot.parameter is not None
            check(slot.parameter, "a parameter")
            slot.measure()
        return bool(changed)

    def _defer(self, group: ProcessGroup, pool: Pool, slots: Sequence[Slot]) -> list[Slot]:
        """Returns those that some rank can't defer."""
        ours = array("q", map(pool.locate, slots))
        group.all_gather(ours, everyone := ours * group.size)
        deferral, left = Deferral(group.size), []
        self._deferral = deferral
        for number, slot in enumerate(slots):
            offsets = everyone[number :: len(slots)]
            if ELSEWHERE in offsets or slot.parameter is None:
                left.append(slot)
            else:
                pairs = zip(pool.addresses, offsets, strict=True)
                sources = [start + offset for start, offset in pairs if offset != ABSENT]
                deferral.defer(slot.parameter, slot.dtype, sources, pool)
        return left


_averagers: dict[dist.ProcessGroup | None, Averager] = {}


def watched_parameters() -> set[Tensor | None]:
    """Those whose gradients any optimiser averages."""
    members = (it for averager in _averagers.values() for it in averager._members)
    return {slot.parameter for it in members for slot in it.slots}


def averager_of(given: dist.ProcessGroup | None) -> Averager:
    given = None if given is dist.group.WORLD else given
    if given not in _averagers:
        _averagers[given] = Averager(given)
    return _averagers[given]
