"""Optimizers with the arguments and the state_dict of `torch.optim`."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .integrations.dtensor.parameters import Layout, gathered, gradient_shards, layout_of, shards, whole_norm
from .ops import muon
from .ops.adamw import Step, adamw, step_in_torch
from .ops.common import integer, one_of, positive
from .runtime.memo import PLAIN
from .runtime.modes import state
from .runtime.routing import refuse

__all__ = ["AdamW", "Muon"]

TENSORS_PER_CALL = 1024  # bounds the time that it takes to plan a call


class _Batch(NamedTuple):
    """Parameters that one call steps. With a layout they are DTensors, and `lists` holds this rank's shards."""

    group: dict[str, Any]
    layout: Layout | None
    params: list[Tensor]
    lists: dict[str, list[Tensor]]  # "param", "grad", and each kind of state


def _moments(amsgrad: bool) -> tuple[str, ...]:
    return ("exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * amsgrad)


def _joined(vectors: list[Tensor]) -> Tensor:
    return vectors[0] if len(vectors) == 1 else torch.cat([each.to(vectors[0].device) for each in vectors])


def _evaluated(closure: Callable[[], Any] | None) -> Any:
    with torch.enable_grad():
        return None if closure is None else closure()


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW`, in a few launches for all parameters. `fused`, `foreach` and `capturable` change nothing.

    `max_grad_norm` clips the norm of all gradients together, inside the step, and leaves the gradients as they are.
    The norm before clipping is then in `grad_norm`. With `stochastic_rounding`, bfloat16 parameters and second moments
    round up or down at random, so that updates below one ulp add up.

    Parameters may be DTensors, as FSDP2 and tensor parallelism make them. The norm is then that of all ranks' shards.
    """

    def __init__(
        self, *args: Any, max_grad_norm: float | None = None, stochastic_rounding: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.max_grad_norm = None if max_grad_norm is None else positive("max_grad_norm", max_grad_norm)
        self.stochastic_rounding = bool(stochastic_rounding)
        self.grad_norm: Tensor | None = None
        if self.defaults["differentiable"] and (self.max_grad_norm or self.stochastic_rounding):
            raise ValueError("differentiable=True goes with neither max_grad_norm nor stochastic_rounding")
        # GradScaler then sets `grad_scale` and `found_inf`, and does not synchronise.
        self._step_supports_amp_scaling = not self.defaults["differentiable"]

    def __getstate__(self) -> dict[str, Any]:
        names = ("max_grad_norm", "stochastic_rounding", "grad_norm", "_step_supports_amp_scaling")
        return super().__getstate__() | {name: getattr(self, name) for name in names}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        """Also the last part of `load_state_dict`. Step counts live beside their parameters."""
        super().__setstate__(saved)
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
        if not each:
            each["step"] = torch.zeros((), dtype=torch.float32, device=param.device)
            for name in _moments(amsgrad):
                each[name] = torch.zeros_like(param)
        return each

    def _batches(self) -> Iterator[_Batch]:
        """The parameters that have gradients, in lists of one group, device, dtype and layout.

        The kinds come in the same order on every rank, which collectives and the rounding of replicas rely on.
        """
        for group in self.param_groups:
            kinds: dict[Any, tuple[list[Tensor], list[Tensor]]] = {}
            for param in group["params"]:
                if (grad := param.grad) is not None:
                    if grad.is_sparse:
                        raise TypeError("AdamW takes no sparse gradients; use torch.optim.SparseAdam for those")
                    layout = None if type(param) in PLAIN else layout_of(param)
                    empty = (param.to_local() if layout else param).numel() == 0  # these need no kernel
                    kinds.setdefault((param.device, param.dtype, grad.dtype, layout), ([], []))[empty].append(param)
            for (*_, layout), halves in kinds.items():
                for params in halves:
                    for start in range(0, len(params), TENSORS_PER_CALL):
                        yield self._batch(group, layout, params[start : start + TENSORS_PER_CALL])

    def _batch(self, group: dict[str, Any], layout: Layout | None, params: list[Any]) -> _Batch:
        states = [self._state_of(param, group["amsgrad"]) for param in params]
        lists = {name: [each[name] for each in states] for name in _moments(group["amsgrad"])} | {"param": params}
        grads = [param.grad for param in params]
        if layout:
            lists = {name: shards(tensors, layout, name) for name, tensors in lists.items()}
            grads = gradient_shards(grads, layout)
        return _Batch(group, layout, params, lists | {"grad": grads, "step": [each["step"] for each in states]})

    def _divisor(self, batches: list[_Batch]) -> Tensor | None:
        """What the gradients are divided by: the loss scale, times the factor by which their norm is too large."""
        scale = getattr(self, "grad_scale", None)
        if self.max_grad_norm is None:
            return scale
        by_layout: dict[Layout | None, list[Tensor]] = {}
        for batch in batches:
            grads = batch.lists["grad"]
            each = torch._foreach_norm(grads, 2, dtype=torch.promote_types(grads[0].dtype, torch.float32))
            by_layout.setdefault(batch.layout, []).append(torch.stack(each))
        norms = [whole_norm(_joined(each), layout) if layout else _joined(each) for layout, each in by_layout.items()]
        norm = torch.linalg.vector_norm(_joined(norms)).float()
        self.grad_norm = norm if scale is None else norm / scale.to(norm.device)
        excess = ((self.grad_norm + 1e-6) / self.max_grad_norm).clamp(min=1.0)
        return excess if scale is None else excess * scale.to(norm.device)

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if self.defaults["differentiable"]:
            refuse("adamw", "no kernel is differentiable", state.strict)
            plain_step: Any = torch.optim.Adam.step  # torch may have wrapped it to run the hooks, which have run
            return (plain_step.__wrapped__ if getattr(plain_step, "hooked", False) else plain_step)(self, closure)
        loss = _evaluated(closure)
        with torch.no_grad():
            if batches := list(self._batches()):
                shared, salt = (self._divisor(batches), getattr(self, "found_inf", None)), 0
                for batch in batches:
                    self._update(batch.group, batch.lists, shared, salt)
                    if batch.layout:  # a DTensor has a version of its own, apart from its shard's
                        torch.autograd.graph.increment_version(batch.params)
                    salt += len(batch.params)
        return loss

    def _update(
        self, group: dict[str, Any], lists: dict[str, list[Tensor]], shared: tuple[Any, ...], salt: int
    ) -> None:
        device, lr, (beta1, beta2) = lists["param"][0].device, group["lr"], group["betas"]
        on_gpu = isinstance(lr, Tensor) and lr.device.type != "cpu"
        scalars = [
            t if t is None else t.to(device, torch.float32).reshape(()) for t in (lr if on_gpu else None, *shared)
        ]
        step = Step._make(
            [
                *(lists[name] for name in ("param", "grad", "exp_avg", "exp_avg_sq", "step")),
                *(*scalars, bool(group["maximize"]), self.stochastic_rounding, salt * self.stochastic_rounding),
                *(0.0 if on_gpu else float(lr), 1 - float(beta1), 1 - float(beta2)),
                *(float(group["eps"]), float(group["weight_decay"])),
            ]
        )
        if group["amsgrad"]:
            refuse("adamw", "no kernel takes amsgrad", state.strict)
            step_in_torch(step, lists["max_exp_avg_sq"])
        else:
            adamw(step)


def _muon_options(group: dict[str, Any]) -> tuple[Any, ...]:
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

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = _evaluated(closure)
        with torch.no_grad():
            # Every group is checked before any is changed.
            for group, options, lists in list(self._batches()):
                if layout := layout_of(lists[0][0]):
                    for matrices in zip(*lists, strict=True):
                        with gathered(matrices, layout, changed=(0, 2)) as wholes:
                            self._update(group, options, [[whole] for whole in wholes])
                else:
                    self._update(group, options, lists)
        return loss

    def _batches(self) -> Iterator[tuple[dict[str, Any], tuple[Any, ...], list[list[Tensor]]]]:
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

    def _update(self, group: dict[str, Any], options: tuple[Any, ...], lists: list[list[Tensor]]) -> None:
        device, lr = lists[0][0].device, group["lr"]
        lr_tensor = lr.to(device, torch.float32).reshape(()) if isinstance(lr, Tensor) and not lr.is_cpu else None
        eps = torch.full((), group["eps"], dtype=self._precision, device=device)
        numbers = map(float, (lr if lr_tensor is None else 0.0, group["momentum"], group["weight_decay"]))
        muon.muon(muon.Step._make([*lists, eps, lr_tensor, *options, *numbers]))
