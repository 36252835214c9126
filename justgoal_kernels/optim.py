"""Optimizers with the arguments and the state_dict of `torch.optim`."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._compat import SUPPORTS_AMP_SCALING, disable_dynamo, foreach_norm, modes_active
from .integrations.dtensor.parameters import Layout, gathered, gradient_shards, layout_of, shards, whole_norm
from .ops.common import integer, one_of, positive
from .ops.optimizers import adamw, muon
from .runtime.dispatch.memo import PLAIN, Memo
from .runtime.dispatch.modes import state
from .runtime.dispatch.routing import refuse, validate
from .runtime.dispatch.storage import require_storage
from .runtime.dispatch.updates import Call
from .runtime.plans.plan import picker

__all__ = ["AdamW", "Muon"]

TENSORS_PER_CALL = 1024  # bounds the time that it takes to plan a call
# AdamW's own options. A group has their keys only where they are set, so that its state is otherwise just torch's:
# torch.distributed.checkpoint demands every key that the optimizer has.
_OPTIONS = ("max_grad_norm", "stochastic_rounding")
_known_kinds = Memo()


class _Batch(NamedTuple):
    """Parameters that one call steps. With a layout they are DTensors, and `lists` holds this rank's shards."""

    group: dict[str, Any]
    layout: Layout | None
    params: list[Tensor]
    lists: dict[str, list[Tensor]]  # "param", "grad", and each kind of state

    @property
    def limit(self) -> float | None:
        limit = self.group.get("max_grad_norm")
        return None if limit is None else float(limit)


def _moments(amsgrad: bool) -> tuple[str, ...]:
    return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if amsgrad else ("exp_avg", "exp_avg_sq")


def _joined(vectors: list[Tensor]) -> Tensor:
    return vectors[0] if len(vectors) == 1 else torch.cat([each.to(vectors[0].device) for each in vectors])


def _kinds(tensors: tuple[Any, ...]) -> list[tuple[Layout | None, Callable[..., Any]]]:
    """Of parameters followed by their gradients: what picks each list of one device, dtype and layout.

    The kinds come in the same order on every rank, which collectives and the rounding of replicas rely on.
    """
    count = len(tensors) // 2
    places: dict[Any, tuple[list[int], list[int]]] = {}
    for index, (param, grad) in enumerate(zip(tensors[:count], tensors[count:], strict=True)):
        if grad is not None:
            if grad.is_sparse:
                raise TypeError("AdamW takes no sparse gradients; use torch.optim.SparseAdam for those")
            layout = None if type(param) in PLAIN else layout_of(param)
            empty = (param.to_local() if layout else param).numel() == 0  # these need no kernel
            places.setdefault((param.device, param.dtype, grad.dtype, layout), ([], []))[empty].append(index)
    kinds = [
        (layout, picker(indices[start : start + TENSORS_PER_CALL]))
        for (*_, layout), halves in places.items()
        for indices in halves
        for start in range(0, len(indices), TENSORS_PER_CALL)
    ]
    if not modes_active():
        _known_kinds.get(None, tensors, lambda: kinds)
    return kinds


def _norm(batches: Iterable[_Batch]) -> Tensor:
    """The norm of all their gradients. That of a parameter which is listed twice counts once."""
    by_layout: dict[Layout | None, list[Tensor]] = {}
    counted: set[int] = set()
    for batch in batches:
        pairs = zip(map(id, batch.params), batch.lists["grad"], strict=True)
        new = {key: grad for key, grad in pairs if key not in counted}
        counted.update(new)
        if grads := list(new.values()):
            require_storage(itertools.repeat("a gradient"), grads)
            each = foreach_norm(grads, 2, dtype=torch.promote_types(grads[0].dtype, torch.float32))
            by_layout.setdefault(batch.layout, []).append(torch.stack(each))
    norms = [whole_norm(_joined(each), layout) if layout else _joined(each) for layout, each in by_layout.items()]
    return torch.linalg.vector_norm(_joined(norms)).float()


def _evaluated(closure: Callable[[], Any] | None) -> Any:
    with torch.enable_grad():
        return None if closure is None else closure()


def _check_group(group: dict[str, Any], differentiable: bool) -> None:
    if (limit := group.get("max_grad_norm")) is not None:
        positive("max_grad_norm", limit)
    if differentiable and any(map(group.get, _OPTIONS)):
        raise ValueError("differentiable=True goes with neither max_grad_norm nor stochastic_rounding")
    if group.get("differentiable") and not differentiable:
        raise ValueError("differentiable=True is for the whole optimizer, not for one parameter group")
    if not group.get("decoupled_weight_decay", True):
        raise ValueError("AdamW decouples weight decay in every group; use torch.optim.Adam for the other kind")


def _option(name: str, off: Any) -> property:
    """An option as an attribute of the optimizer. Setting it sets it in every group."""

    def set_everywhere(optimizer: torch.optim.Optimizer, value: Any) -> None:
        for options in (optimizer.defaults, *optimizer.param_groups):
            options[name] = value

    return property(lambda optimizer: optimizer.defaults.get(name, off), set_everywhere)


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW`, in a few launches for all parameters. `fused`, `foreach` and `capturable` change nothing.

    `max_grad_norm` clips the norm of all gradients together, inside the step, and leaves the gradients as they are.
    The norm before clipping is then in `grad_norm`. With `stochastic_rounding`, bfloat16 parameters and second moments
    round up or down at random, so that updates below one ulp add up. A parameter group may set either for itself.
    Groups with the same `max_grad_norm` are clipped together.

    Parameters may be DTensors, as FSDP2 and tensor parallelism make them. The norm is then that of all ranks' shards.
    """

    max_grad_norm = _option("max_grad_norm", None)
    stochastic_rounding = _option("stochastic_rounding", False)

    def __init__(
        self, *args: Any, max_grad_norm: float | None = None, stochastic_rounding: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        if max_grad_norm is not None:
            self._set_default("max_grad_norm", positive("max_grad_norm", max_grad_norm))
        if stochastic_rounding:
            self._set_default("stochastic_rounding", True)
        self._check_groups()
        self.grad_norm: Tensor | None = None

    def _set_default(self, name: str, value: Any) -> None:
        for options in (self.defaults, *self.param_groups):
            options.setdefault(name, value)

    def _check_groups(self) -> None:
        for group in self.param_groups:
            _check_group(group, self.defaults["differentiable"])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):  # torch refuses anything else
            _check_group(param_group, self.defaults["differentiable"])
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"grad_norm": self.grad_norm}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        """Also the last part of `load_state_dict`, where a group keeps the options that the saved one lacks.

        Step counts live beside their parameters.
        """
        for before, group in zip(getattr(self, "param_groups", ()), saved["param_groups"], strict=False):
            group.update({name: before[name] for name in _OPTIONS if name in before and name not in group})
        super().__setstate__({name: value for name, value in saved.items() if name not in _OPTIONS})
        for name in filter(saved.get, _OPTIONS):  # where a pickle of version 0.1.0 has them
            self._set_default(name, saved[name])
        for param, each in self.state.items():
            if isinstance(param, Tensor) and "step" in each and not self.defaults["differentiable"]:
                each["step"] = each["step"].to(param.device, torch.float32, copy=True)

    def state_dict(self) -> dict[str, Any]:
        """As torch's for the same arguments, which has the step counts on the CPU unless fused or capturable."""
        saved = super().state_dict()
        for group in saved["param_groups"]:
            for index in group["params"] if not (group["fused"] or group["capturable"]) else ():
                if "step" in (each := saved["state"].get(index, {})):
                    saved["state"][index] = each | {"step": each["step"].cpu()}
        return saved

    def _state_of(self, param: Tensor, amsgrad: bool) -> dict[str, Any]:
        each = self.state[param]
        each["step"] = torch.zeros((), dtype=torch.float32, device=param.device)
        for name in _moments(amsgrad):
            each[name] = torch.zeros_like(param)
        return each

    def _batches(self) -> Iterator[_Batch]:
        for group in self.param_groups:
            params = group["params"]
            tensors = (*params, *[param.grad for param in params])
            kinds = params and (_known_kinds.recent(None, tensors) or _kinds(tensors))
            for layout, pick in kinds:
                yield self._batch(group, layout, list(pick(params)), list(pick(tensors[len(params) :])))

    def _batch(self, group: dict[str, Any], layout: Layout | None, params: list[Any], grads: list[Any]) -> _Batch:
        states = [self.state[param] or self._state_of(param, group["amsgrad"]) for param in params]
        lists = {name: [each[name] for each in states] for name in _moments(group["amsgrad"])} | {"param": params}
        if layout:
            lists = {name: shards(tensors, layout, name) for name, tensors in lists.items()}
            grads = gradient_shards(grads, layout)
        return _Batch(group, layout, params, lists | {"grad": grads, "step": [each["step"] for each in states]})

    def _divisors(self, batches: list[_Batch]) -> dict[Any, Tensor | None]:
        """By `max_grad_norm`, what gradients are divided by: the loss scale, times the excess of their norm."""
        scale, norms = getattr(self, "grad_scale", None), []
        divisors: dict[Any, Tensor | None] = {None: scale}
        for limit in dict.fromkeys(batch.limit for batch in batches if batch.limit is not None):
            norm = _norm(batch for batch in batches if batch.limit == limit)
            norms.append(norm if scale is None else norm / scale.to(norm.device))
            excess = ((norms[-1] + 1e-6) / limit).clamp(min=1.0)
            divisors[limit] = excess if scale is None else excess * scale.to(norm.device)
        if len(norms) > 1:
            norms = [torch.linalg.vector_norm(_joined([norm[None] for norm in norms]))]
        self.grad_norm = norms[0] if norms else None
        return divisors

    @disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._check_groups()
        if self.defaults["differentiable"]:
            refuse("adamw", "no kernel is differentiable", state.strict)
            plain_step: Any = torch.optim.Adam.step  # torch may have wrapped it to run the hooks, which have run
            return (plain_step.__wrapped__ if getattr(plain_step, "hooked", False) else plain_step)(self, closure)
        loss = _evaluated(closure)
        with torch.no_grad():
            batches = list(self._batches())
            for call in list(self._calls(batches)):  # all are checked before any runs
                call()
            for batch in batches:
                if batch.layout:  # a DTensor has a version of its own, apart from its shard's
                    torch.autograd.graph.increment_version(batch.params)
        return loss

    def _calls(self, batches: list[_Batch]) -> Iterator[Call]:
        divisors, found_inf, salt = self._divisors(batches), getattr(self, "found_inf", None), 0
        for batch in batches:
            yield self._call(batch.group, batch.lists, (divisors[batch.limit], found_inf), salt)
            salt += len(batch.params)

    def _call(self, group: dict[str, Any], lists: dict[str, list[Tensor]], shared: tuple[Any, ...], salt: int) -> Call:
        device, lr, (beta1, beta2) = lists["param"][0].device, group["lr"], group["betas"]
        on_gpu = isinstance(lr, Tensor) and lr.device.type != "cpu"
        stochastic = bool(group.get("stochastic_rounding"))
        scalars = [
            t if t is None else t.to(device, torch.float32).reshape(()) for t in (lr if on_gpu else None, *shared)
        ]
        step = adamw.Step._make(
            [
                *(lists[name] for name in ("param", "grad", "exp_avg", "exp_avg_sq", "step")),
                *(*scalars, bool(group["maximize"]), stochastic, salt if stochastic else 0),
                *(0.0 if on_gpu else float(lr), 1 - float(beta1), 1 - float(beta2)),
                *(float(group["eps"]), float(group["weight_decay"])),
            ]
        )
        if not group["amsgrad"]:
            return adamw.updater.prepare(step)
        refuse("adamw", "no kernel takes amsgrad", state.strict)
        validate(adamw.updater.op, step)
        require_storage(itertools.repeat("max_exp_avg_sq"), lists["max_exp_avg_sq"])
        return functools.partial(adamw.step_in_torch, step, lists["max_exp_avg_sq"])


def _takes_loss_scale(optimizer: AdamW) -> bool:
    """True for GradScaler alone, which then hands `grad_scale` and `found_inf` to the step and does not synchronise.

    Lightning reads the same attribute as "its gradients cannot be unscaled before the step", and refuses to clip them,
    even with no scaler. Ours can be. False is right for any reader, so it is the answer to all others.
    """
    frame = inspect.currentframe()
    reader = frame.f_back.f_globals.get("__name__") if frame and frame.f_back else None
    return reader == torch.amp.GradScaler.__module__ and not optimizer.defaults["differentiable"]


# torch's constructor assigns it for `fused=True`, which changes nothing here.
setattr(AdamW, SUPPORTS_AMP_SCALING, property(_takes_loss_scale, lambda optimizer, value: None))


def _muon_options(group: dict[str, Any]) -> tuple[Any, ...]:
    if name := next(filter(group.get, _OPTIONS), None):
        raise ValueError(f"Muon has no option {name}, but a parameter group sets it")
    if len(coefficients := tuple(map(float, group["ns_coefficients"]))) != 3:
        raise ValueError(f"ns_coefficients must be three numbers, not {group['ns_coefficients']!r}")
    if not 0 <= (iterations := integer("ns_steps", group["ns_steps"])) < 100:
        raise ValueError(f"ns_steps must be from 0 to 99, not {iterations}")
    adjustment = one_of("adjust_lr_fn", group["adjust_lr_fn"], muon.ADJUSTMENTS)
    return bool(group["nesterov"]), iterations, adjustment, *coefficients


class Muon(torch.optim.Muon):
    """`torch.optim.Muon`, with matrices of one shape in one batch.

    Of a DTensor, every rank gathers the whole matrix, steps it, and keeps its own shard.
    """

    _precision = torch.bfloat16  # of the iteration

    @disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = _evaluated(closure)
        with torch.no_grad():
            for call in list(self._calls()):  # all are checked before any runs
                call()
        return loss

    def _calls(self) -> Iterator[Call]:
        for group, options, lists in self._batches():
            if layout := layout_of(lists[0][0]):
                for name, tensors in zip(("a parameter", "a gradient", "a momentum_buffer"), lists, strict=True):
                    require_storage(itertools.repeat(name), (each.to_local() for each in tensors if layout_of(each)))
                yield functools.partial(self._step_gathered, group, options, lists, layout)
            else:
                yield self._call(group, options, lists)

    def _step_gathered(
        self, group: dict[str, Any], options: tuple[Any, ...], lists: list[list[Tensor]], layout: Layout
    ) -> None:
        for matrices in zip(*lists, strict=True):
            with gathered(matrices, layout, changed=(0, 2)) as wholes:
                self._call(group, options, [[whole] for whole in wholes])()

    def _batches(self) -> Iterator[tuple[dict[str, Any], tuple[Any, ...], list[list[Any]]]]:
        """Lists of parameters, gradients and momenta, of one group, device, dtype and layout."""
        for group in self.param_groups:
            kinds: dict[Any, list[list[Tensor]]] = {}
            for param in group["params"]:
                if (grad := param.grad) is None:
                    continue
                if grad.is_sparse or param.is_complex():
                    raise TypeError("Muon takes neither sparse gradients nor complex parameters")
                if "momentum_buffer" not in (each := self.state[param]):
                    each["momentum_buffer"] = torch.zeros_like(param, dtype=grad.dtype)
                muon.check_matrix(param, each["momentum_buffer"])
                if param.numel():
                    lists = kinds.setdefault((param.device, param.dtype, grad.dtype, layout_of(param)), [[], [], []])
                    for tensors, tensor in zip(lists, (param, grad, each["momentum_buffer"]), strict=True):
                        tensors.append(tensor)
            yield from ((group, _muon_options(group), lists) for lists in kinds.values())

    def _call(self, group: dict[str, Any], options: tuple[Any, ...], lists: list[list[Tensor]]) -> Call:
        device, lr = lists[0][0].device, group["lr"]
        lr_tensor = lr.to(device, torch.float32).reshape(()) if isinstance(lr, Tensor) and not lr.is_cpu else None
        eps = torch.full((), group["eps"], dtype=self._precision, device=device)
        numbers = map(float, (lr if lr_tensor is None else 0.0, group["momentum"], group["weight_decay"]))
        return muon.updater.prepare(muon.Step._make([*lists, eps, lr_tensor, *options, *numbers]))
