"""The classes that programs use."""

import contextlib
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._compression.compressor import Compressor, check_not_elastic, plain_name
from .._compression.replicas import Replicas
from .._elastic.spans import name_of
from .._errors import ArgumentError, Error
from .._groups import as_backend_errors
from . import _ranks
from ._gradients import Gradients, averager_of
from ._outside import Outside, find_holders
from ._state import Entries, find_kept, is_kept
from ._step import Stepper, Update
from ._tensors import NARROW, arranged, can_train, check, strides

_MASTER = "master"


class _Optimizer(torch.optim.Optimizer):
    def __init__(
        self,
        params: ParamsT | torch.nn.Module,
        *args: Any,  # noqa: ANN401 (they are passed on)
        model: torch.nn.Module | Iterable[torch.nn.Module] | None = None,
        process_group: dist.ProcessGroup | None = None,
        compress: str | None = None,
        **named: Any,  # noqa: ANN401
    ) -> None:
        self._begin(process_group, compress)
        if isinstance(params, torch.nn.Module):
            model, params = params if model is None else model, params.parameters()
        modules = [] if model is None else _modules_of(model)
        super().__init__(params, *args, **named)
        if self.defaults["differentiable"]:
            raise ArgumentError("rankwise.optim has no differentiable step")
        self._is_made, self._is_copy = True, False
        own = self._in_groups()
        parameters = {it: name for module in modules for name, it in module.named_parameters()}
        buffers = {it: name for module in modules for name, it in module.named_buffers()}
        self._of_model: list[Tensor] = list(parameters)
        self._names_in_model: list[str] = list(parameters.values())
        others = [it for it in (parameters | buffers).items() if it[0] not in own]
        self._enrol(range(len(self.param_groups)), others)
        self._follow_groups()
        is_early = self._averager.group(may_be_early=True) is None
        if model is None:
            modules = find_holders(own)
        self._outside = Outside(modules if model is None or is_early else [], is_early)

    def _begin(self, process_group: dist.ProcessGroup | None, compress: str | None) -> None:
        owner = functools.partial(_owned, weakref.ref(self))
        self._compressor = None if compress is None else Replicas(compress, owner)
        self._averager, self._stepper, self._is_made = averager_of(process_group), Stepper(), False
        self._is_on_subgroup = process_group is not None and process_group is not dist.group.WORLD
        self._gradients: list[Gradients] = []
        self._watched: set[Tensor] = set()
        # Those in the groups when they were last followed, and those of `model=`.
        self._own: dict[Tensor, None] = {}
        self._of_model, self._names_in_model = [], []
        self._outside = Outside([], is_early=False)
        self._is_copy, self._is_closed, self._is_paused = True, False, False
        # Whether the program may have kept anything that it has got through `state`.
        self._is_state_lent = False
        weakref.finalize(self, _drop, self._gradients).atexit = False  # type: ignore[misc]

    @property
    def compressor(self) -> Compressor | None:
        """With `compress=`, what has the residuals. They are no part of `state_dict`."""
        return self._compressor

    def _compression(self) -> str | None:
        return None if self._compressor is None else self._compressor.compression

    def _settings(self, group: dict[str, Any]) -> dict[str, Any]:
        """What the update reads of a group, as plain numbers."""
        return {
            "lr": float(group["lr"]),
            "weight_decay": float(group["weight_decay"]),
            "maximize": bool(group["maximize"]),
        }

    def _names(self, settings: dict[str, Any]) -> list[str]:
        """Those of a parameter's tensors of state."""
        raise NotImplementedError

    def _count(self, entry: dict[str, Any]) -> float:
        """The steps that a parameter has made, as far as the update cares."""
        raise NotImplementedError

    def _set_count(self, parameter: Tensor, steps: float) -> None:
        pass

    def _named(self, number: int) -> list[tuple[Tensor, str]]:
        group = self.param_groups[number]
        names = group.get("param_names", ())
        if len(names) != len(group["params"]):
            names = [f"parameter {it} of group {number}" for it in range(len(group["params"]))]
        return list(zip(group["params"], names, strict=True))

    def _in_groups(self) -> dict[Tensor, None]:
        return dict.fromkeys(it for group in self.param_groups for it in group["params"])

    def _enrol(self, numbers: Sequence[int], others: Sequence[tuple[Tensor, str]] = ()) -> None:
        """Broadcasts `others` and the parameters of these groups, and watches gradients."""
        named = [it for number in numbers for it in self._named(number)]
        named += [
            (it, f"{name} (tensor {at} of the model)") for at, (it, name) in enumerate(others)
        ]
        for tensor, name in named:
            check(tensor, name)
        with as_backend_errors(self._averager.given):
            if group := self._averager.group(may_be_early=True):
                facts = {name: _describe(it) for it, name in named}
                _ranks.agree(group, "optimizer", facts | {"compress": str(self._compression())})
                for tensor, _ in named:
                    group.broadcast(first := arranged(tensor.data, tensor, tensor.dtype))
                    if first.data_ptr() != tensor.data_ptr():
                        tensor.data.copy_(first)
            lists = [self.param_groups[number]["params"] for number in numbers]
            for parameters in *lists, self._of_model:
                if new := [it for it in parameters if it not in self._watched]:
                    self._averager.add(self._watch(new))

    def _watch(self, parameters: Sequence[Tensor]) -> Gradients:
        gradients = Gradients(list(dict.fromkeys(parameters)), self._averager, self._compressor)
        self._gradients.append(gradients)
        self._watched.update(parameters)
        return gradients

    def _follow_groups(self) -> Gradients | None:
        """Follows what the program has done to `param_groups`, and returns what is new there."""
        if self._is_closed or (own := self._in_groups()).keys() == self._own.keys():
            return None
        self._own, every = own, [*own, *self._of_model]
        present = set(every)
        for gradients in self._gradients:
            gradients.keep_only(present)
            for slot in gradients.slots:
                slot.is_updated = slot.parameter in own
        self._gradients[:] = [it for it in self._gradients if not it.is_released]
        self._watched &= present
        if self._compressor is not None:
            self._compressor.keep_only(present)
        if not (others := [it for it in every if it not in self._watched]):
            return None
        gradients = self._watch(others)
        gradients.is_paused = self._is_paused
        if not self._is_copy:
            self._averager.admit(gradients)
        return gradients

    def close(self) -> None:
        """Ends the averaging, so that a rank may run backward passes alone. All ranks call it.

        The gradients and the state can still be read.
        """
        self._is_closed = True
        for gradients in self._gradients:
            gradients.release()
        self._averager.tidy()

    def join_hook(self, **_: object) -> NoReturn:
        """`torch.distributed.algorithms.Join` asks for it."""
        raise ArgumentError(
            "rankwise.optim doesn't work with Join, since each rank has a part in every update. "
            "Give all ranks the same number of batches, as DistributedSampler does"
        )

    def _check_open(self) -> None:
        if self._is_closed:
            raise Error("this optimiser has been closed")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """All ranks call it, and get the first one's values of the new parameters."""
        self._check_open()
        super().add_param_group(param_group)
        if self._is_made:
            try:
                self._enrol([len(self.param_groups) - 1])
            except BaseException:
                self.param_groups.pop()
                raise

    @torch._disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._follow_groups()
        # A pass shows itself only after its first gradient, which would have to be copied.
        self._averager.offer_pool()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in it add up this rank's own gradients. The next one outside averages."""
        self._follow_groups()
        was_paused = self._is_paused
        try:
            self._pause(True)
            yield
        finally:
            self._pause(was_paused)

    def _pause(self, is_paused: bool) -> None:
        self._is_paused = is_paused
        for gradients in self._gradients:
            gradients.is_paused = is_paused

    @property
    def _entries(self) -> Entries:
        entries: Entries = vars(self)["state"]
        return entries

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        """All of it, on any rank by itself."""
        self._stepper.show(self._entries)
        self._is_state_lent = True
        return self._entries  # type: ignore[return-value]

    @state.setter
    def state(self, entries: defaultdict[Tensor, Any]) -> None:
        vars(self)["state"] = entries
        self._is_state_lent = self._is_made
        self._stepper.forget_failure()

    def _find_kept(self) -> set[Tensor]:
        """The parameters whose state the program can reach without asking for it again."""
        if is_kept(vars(self), "state"):
            kept = {it for group in self.param_groups for it in group["params"]}
        else:
            kept = find_kept(self._entries) if self._is_state_lent else set()
        self._is_state_lent = bool(kept)
        return kept

    def state_dict(self) -> dict[str, Any]:
        """All of it, on any rank by itself."""
        # Programs leave checkpoints lying about, and each step would have to bring them up to date.
        was_lent = self._is_state_lent
        try:
            return super().state_dict()
        finally:
            self._is_state_lent = was_lent

    def __getstate__(self) -> dict[str, Any]:
        if self._is_on_subgroup:
            raise ArgumentError("an optimiser with a process_group can't be copied: use state_dict")
        ours = {"_of_model": self._of_model, "_names_in_model": self._names_in_model}
        return super().__getstate__() | ours | {"_compress": self._compression()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_stepper" not in vars(self):
            self._begin(None, state.pop("_compress", None))
            self._is_made = True
        self._stepper.forget_failure()
        super().__setstate__(state)
        self._follow_groups()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Each rank loads the whole, which may be `torch.optim`'s, or from any number of ranks."""
        loaded: list[dict[str, Any]] = []

        # PyTorch rounds all state to its parameter's dtype, or else shares the caller's tensors.
        def copy_exactly(_: torch.optim.Optimizer) -> None:
            for ours, theirs in zip(self.param_groups, loaded[0]["param_groups"], strict=True):
                for parameter, key in zip(ours["params"], theirs["params"], strict=True):
                    for name, value in loaded[0]["state"].get(key, {}).items():
                        if not isinstance(value, Tensor):
                            continue
                        entry = self._entries[parameter]
                        if parameter.dtype in NARROW and name != "step":
                            entry[name] = value.to("cpu", torch.float32, copy=True)
                        elif entry[name] is value:
                            entry[name] = value.clone()

        with (
            self.register_load_state_dict_pre_hook(lambda _, it: loaded.append(it)),
            self.register_load_state_dict_post_hook(copy_exactly, prepend=True),
        ):
            super().load_state_dict(state_dict)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """`GradScaler` then leaves the unscaling to `step`. It refuses that for `float16`."""
        every = (it for group in self.param_groups for it in group["params"])
        return any(it.dtype == torch.float16 and it.requires_grad for it in every)

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, _: bool) -> None:
        pass

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # noqa: ANN401 (the closure's)
        """All ranks call it, with the same settings, weights and gradients."""
        self._check_open()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if not getattr(self, "found_inf", False):
            errors = as_backend_errors(self._averager.given)
            with torch.inference_mode(False), torch.no_grad(), errors:
                self._step()
        return loss

    def _step(self) -> None:
        if self._compressor is not None:
            check_not_elastic()
        if (new := self._follow_groups()) is not None:
            self._averager.catch_up(new)
        kept = self._find_kept()
        scale = getattr(self, "grad_scale", None)
        scale = 1.0 if scale is None else float(scale)
        updates, needs, facts = [], {}, {"the loss scale": str(scale)}
        for number, group in enumerate(self.param_groups):
            settings = self._settings(group)
            facts |= {f"{key} of group {number}": str(it) for key, it in settings.items()}
            names = self._names(settings)
            for parameter, name in self._named(number):
                check(parameter, name)
                facts[name] = _describe(parameter)
                if not can_train(parameter):
                    continue
                needs[parameter] = [*names, _MASTER] if parameter.dtype in NARROW else names
                if parameter.grad is not None:
                    steps = self._count(self._entries.get(parameter, {}))
                    facts[f"the gradient of {name}"] = "one"
                    facts[f"the steps so far of {name}"] = str(int(steps))
                    updates.append(Update(name, parameter, settings, steps + 1, 1 / scale))
        if ranks := self._averager.group():
            _ranks.agree(ranks, "optimizer_step", facts)
        self._outside.check(ranks, self._own)
        try:
            self._stepper.prepare(ranks, self._entries, needs, updates, kept)
            for update in updates:
                self._set_count(update.parameter, update.steps)
            self._stepper.run(updates)
        finally:
            self._stepper.end()


def _modules_of(model: Any) -> list[torch.nn.Module]:  # noqa: ANN401 (it is checked here)
    is_one = isinstance(model, torch.nn.Module) or not isinstance(model, Iterable)
    modules = [model] if is_one else list(model)
    if others := [it for it in modules if not isinstance(it, torch.nn.Module)]:
        raise ArgumentError(f"model must be a module or modules, not a {type(others[0]).__name__}")
    return modules


def _owned(
    owner: "weakref.ref[_Optimizer]",
) -> tuple[dist.ProcessGroup | None, dict[str, Tensor]]:
    """What a compressor needs of its optimiser, which it must not keep alive."""
    if (optimizer := owner()) is None:
        raise Error("this compressor's optimiser is gone")
    groups = range(len(optimizer.param_groups))
    names = dict(it for number in groups for it in optimizer._named(number))
    names.update(zip(optimizer._of_model, optimizer._names_in_model, strict=False))
    parameters: dict[str, Tensor] = {}
    for number, (parameter, name) in enumerate(names.items()):
        # Several modules may have parameters of one name.
        name = plain_name(name)
        parameters[f"{name} ({number})" if name in parameters else name] = parameter
    return optimizer._averager.given, parameters


def _drop(groups: Sequence[Gradients]) -> None:
    for gradients in groups:
        gradients.drop()


def _describe(tensor: Tensor) -> str:
    order = "" if tensor.is_contiguous() else f" with strides {list(strides(tensor))}"
    return f"{name_of(tensor.dtype)} {list(tensor.shape)}{order}"


class SGD(_Optimizer, torch.optim.SGD):
    """`torch.optim.SGD` for data-parallel training on CPUs, without DDP.

    The rules of `rankwise.optim.AdamW` apply.
    """

    def _settings(self, group: dict[str, Any]) -> dict[str, Any]:
        return super()._settings(group) | {
            "momentum": float(group["momentum"]),
            "dampening": float(group["dampening"]),
            "nesterov": bool(group["nesterov"]),
        }

    def _names(self, settings: dict[str, Any]) -> list[str]:
        return ["momentum_buffer"] if settings["momentum"] else []

    def _count(self, entry: dict[str, Any]) -> float:
        return float(entry.get("momentum_buffer") is not None)


class _Adam(_Optimizer):
    def _settings(self, group: dict[str, Any]) -> dict[str, Any]:
        return super()._settings(group) | {
            "betas": [float(it) for it in group["betas"]],
            "eps": float(group["eps"]),
            "amsgrad": bool(group["amsgrad"]),
            "decoupled_weight_decay": bool(group["decoupled_weight_decay"]),
        }

    def _names(self, settings: dict[str, Any]) -> list[str]:
        return ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 2 + settings["amsgrad"]]

    def _count(self, entry: dict[str, Any]) -> float:
        return float(entry.get("step", 0))

    def _set_count(self, parameter: Tensor, steps: float) -> None:
        entry = self._entries[parameter]
        if isinstance(count := entry.get("step"), Tensor) and not count.is_inference():
            count.fill_(steps)
        else:
            entry["step"] = torch.tensor(steps, dtype=torch.float32, device="cpu")


class Adam(_Adam, torch.optim.Adam):
    """`torch.optim.Adam` for data-parallel training on CPUs, without DDP.

    The rules of `rankwise.optim.AdamW` apply.
    """


class AdamW(_Adam, torch.optim.AdamW):
    """`torch.optim.AdamW` for data-parallel training on CPUs, without DDP.

    It averages the gradients in each backward pass, and gives DDP's results up to rounding. The
    ranks of a host divide the update and share one copy of the state. Without shared memory, or
    under `Elastic`, each rank keeps the whole state and does the whole update.

    All ranks make it after `init_process_group`, and get the first rank's parameters. They then
    call `backward`, `step`, `add_param_group` and `close` together. It also works on a model inside
    DDP, and in Hugging Face's Trainer through `optimizers=`.

    Arguments
    ---------
    The arguments are those of `torch.optim`, except that `foreach`, `fused` and `capturable` change
    nothing, and `differentiable` is refused. There are three more:

    - `model` is a module, or several, whose parameters and buffers are all broadcast once and whose
      gradients are all averaged, even those that another optimiser updates. A model in place of
      `params` implies it. Without it, the ranks compare the rest of the modules that hold the
      parameters, and a difference is an error. If ranks differ on purpose, list only the modules
      that they share, or pass `model=[]`.
    - `process_group` is the group to average in, if not the default one.
    - `compress` is `"bf16"`, `"int8"` or `"int4"`, for gradients that cross between hosts.

    Gradients and state
    -------------------
    - After `backward`, `.grad` is the mean over the ranks. On one host that mean is normally taken
      inside `step`, so reading or clipping `.grad` costs an extra all-reduce. Where an error asks
      for it, pass `p.grad.detach()` in place of `p.grad`.
    - A parameter that only some ranks have used counts as zero on the others. One that no rank has
      used is left alone.
    - All ranks may edit `param_groups` alike. A new parameter is averaged from the next `zero_grad`
      on.
    - `bfloat16` and `float16` weights have `float32` state, including a `master` copy in which
      small updates add up. Results therefore differ from `torch.optim`'s, and checkpoints are
      larger. Setting a weight replaces its master. Gradients keep the weights' dtype, so small
      `float16` gradients underflow unless you use a `GradScaler`.
    - `state_dict` returns the whole state, and one rank may call it alone. Every rank must load it.
    - Reading `state` makes a private copy of it. While you keep a reference into that copy, each
      step must copy and compare that part.
    - A forked child gets the weights as they were at the fork. Reading the state, or a gradient
      that has not been averaged yet, is an error there, so copy those before the fork.

    Errors
    ------
    A rank updates its part for all, so each step checks that the ranks agree on settings, shapes,
    state, and any weights and gradients that the program has changed. If they don't, all raise
    `rankwise.Error` with the ranks and the parameter. Differing weights are found only during the
    update, which leaves all ranks with one mixture of them.

    A failure of the group is both a `dist.DistBackendError` and a `GroupFailedError`. If a rank
    dies outside the update, the survivors can call `dist.shrink_group(error.ranks)` and go on from
    `zero_grad`, provided the optimiser uses the default group. If it dies during the update, only
    some elements are new, so `step` and `state_dict` raise errors until you load a checkpoint.
    """
