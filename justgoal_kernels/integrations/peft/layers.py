"""Runs linear layers that have PEFT's LoRA adapters, or bitsandbytes' 4-bit weights, in one node of ops/lora."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ops.common import KERNEL_DTYPES
from ...ops.fp8.weights import Weight
from ...ops.lora.node import is_eager, project
from ...ops.lora.operands import Adapter, Projection, reference, with_dropout, would_underflow
from ...runtime.dispatch.memo import PLAIN
from ..patch import probe
from ..patch.assumptions import is_library_code, other_than_linear
from ..patch.autocast import dtype_for
from ..patch.fastpath import note
from ..patch.fp8 import layers as fp8
from ..patch.fp8.copies import with_copies
from ..patch.guards import REPLACED_FORWARD, base_class, call_obstacle, parameter
from ..patch.probe import Refused, noise
from . import versions
from .recognise import code_obstacle
from .versions import Parts

OP = "lora_linear"
_PLAIN_OR_NONE, _CASTABLE = {*PLAIN, type(None)}, set(KERNEL_DTYPES)


def _adapter(parts: Parts) -> Adapter:
    return Adapter(parameter(parts.a, "weight"), parameter(parts.b, "weight"), parts.scale)


def _dropped(layer: Any, dropout: Any, adapter: Adapter, x: Tensor, like: Tensor) -> Adapter:
    if type(dropout) is nn.Identity or not dropout.training:
        return adapter
    return with_dropout(adapter, x, dropout.p, versions.dropout_dtype(layer, like, adapter.a))


def _confirm(cls: type) -> None:
    """With two of three adapters active, dropout on one of them, and then disabled and merged."""

    def linear(inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
        return nn.Linear(inputs, outputs, bias, dtype=torch.float64)

    def seeded(function: Any, x: Tensor) -> Tensor:
        torch.default_generator.manual_seed(1)
        return function(x)

    def ours(layer: Any, x: Tensor) -> Tensor:
        adapters = [_dropped(layer, each.dropout, _adapter(each), x, x) for each in versions.active_adapters(layer)]
        return reference(x, Projection(base.weight, base.bias, adapters))

    base, settings = linear(6, 5, True), {"first": (nn.Identity(), 0.7), "second": (nn.Dropout(0.4), 3.0)}
    adapters = [Parts(name, linear(6, 2), linear(2, 5), *each) for name, each in settings.items()]
    adapters.append(Parts("idle", linear(6, 2), linear(2, 5), nn.Identity(), 1.0))
    for state in versions.PROBED_STATES:
        layer = versions.assemble(cls, base, adapters, ["first", "absent", "second"], **state)
        mine, theirs = (functools.partial(seeded, each) for each in (functools.partial(ours, layer), layer.forward))
        if found := probe.difference(mine, theirs, [noise(2, 3, 6)], layer.parameters()):
            raise Refused(f"a probe found other {found} than those of LoRA")


def _dropout_obstacle(dropout: Any) -> str | None:
    cls = type(dropout)
    if cls is not nn.Identity and (cls is not nn.Dropout or dropout.inplace):
        return "it is no plain nn.Dropout"
    if not is_library_code(cls.forward):
        return REPLACED_FORWARD
    return None if cls is nn.Identity or is_library_code(F.dropout) else "another library has replaced dropout"


def adapter_obstacle(layer: Any, parts: Parts, on_its_device: bool = False) -> str | None:
    """Why the adapter is more than `scale * B(A(dropout(x)))`."""
    if variant := versions.variant(layer, parts.name):
        return f"its adapter is a variant of LoRA, {variant}"
    for role, factor in (("lora_A", parts.a), ("lora_B", parts.b)):
        if reason := call_obstacle(factor, on_its_device) or other_than_linear(factor):
            return f"{role}: {reason}"
        if parameter(factor, "bias") is not None:
            return f"{role}: it has a bias"
    if reason := call_obstacle(parts.dropout) or _dropout_obstacle(parts.dropout):
        return f"lora_dropout: {reason}"
    return None if type(parts.scale) in (float, int) else "its scaling is no plain number"


def _base_obstacle(layer: Any) -> str | None:
    if type(layer) is nn.Linear:
        return other_than_linear(layer)
    if versions.key(layer) not in versions.FOUR_BIT_LINEARS:
        return fp8.obstacle(layer) if fp8.is_planned(layer) else other_than_linear(layer)
    return code_obstacle(layer) or versions.four_bit_obstacle(layer)


def obstacle(layer: Any) -> str | None:
    """Why the layer's forward is not a plain, FP8 or 4-bit product, perhaps with plain LoRA adapters.

    A compiler is given the other libraries' own code, whose elementwise steps it fuses.
    """
    if type(layer) is nn.Linear or torch.compiler.is_compiling():
        return other_than_linear(layer)
    if versions.key(layer) not in versions.LORA_LINEARS:
        return _base_obstacle(layer)
    base = versions.base_layer(layer)
    if reason := call_obstacle(base, on_its_device=True) or _base_obstacle(base):
        return f"base_layer: {reason}"
    if reason := code_obstacle(layer, _confirm):
        return reason
    for parts in versions.active_adapters(layer):
        if reason := adapter_obstacle(layer, parts, on_its_device=True):
            return reason
    return None


def _weight(base: Any, x: Tensor, dtype: torch.dtype) -> tuple[Any, bool]:
    """It is a `Weight` if the call runs in FP8, in this dtype. Also whether it has 4 bits. Raises `Refused`."""
    if type(base) is nn.Linear or not fp8.is_planned(base):
        return parameter(base, "weight"), type(base) is not nn.Linear
    if (weight := fp8.weight_of(base, x)) is None:
        if base_class(base) is not nn.Linear:
            raise Refused("no FP8 kernel takes its quantised weight")
        return parameter(base, "weight"), False
    if isinstance(weight, Tensor) and weight.requires_grad:
        raise Refused("a weight that runs in FP8 is trained too")
    return Weight.of("weight", with_copies(base, weight, x), dtype), False


def _dtypes(x: Tensor, base: Any, weight: Any, bias: Any, autocast: torch.dtype | None) -> tuple[Any, Any]:
    """Those in which the layer multiplies, and returns its result. Raises `Refused`."""
    plain, dtype = type(base) is nn.Linear or base_class(base) is nn.Linear, x.dtype
    if type(weight) is Weight:
        return autocast or dtype, autocast or dtype
    if not (type(weight) in PLAIN if plain else versions.is_packed(weight)) or type(bias) not in _PLAIN_OR_NONE:
        raise Refused("a weight is a tensor subclass")
    if not plain:
        own = versions.compute_dtype(base, x)
        if dtype not in (autocast or dtype, torch.float32) or own not in KERNEL_DTYPES:
            raise Refused(f"its input is {dtype}, and it computes in {autocast or own}")
        return autocast or own, dtype
    given = {dtype, weight.dtype, dtype if bias is None else bias.dtype}
    if not (given <= _CASTABLE if autocast else len(given) == 1 and dtype.is_floating_point):
        raise Refused("its input and its weight differ in dtype")
    if len(shape := weight.shape) != 2 or not shape[0] or shape[1] != x.shape[-1]:
        raise Refused("its weight is empty, or does not fit its input")
    return autocast or dtype, autocast or dtype


def _checked_adapter(parts: Parts, device: torch.device, dtype: torch.dtype, autocast: torch.dtype | None) -> Adapter:
    a, b, _, _ = adapter = _adapter(parts)
    if type(a) not in PLAIN or type(b) not in PLAIN:
        raise Refused("an adapter's weight is a tensor subclass")
    if (own := a.dtype) is not b.dtype or (own is not dtype and own not in _CASTABLE) or a.device != device:
        raise Refused("an adapter's weights differ in dtype or device")
    if not autocast and would_underflow(dtype, own):
        raise Refused("without autocast, its adapters would underflow in float16")
    return adapter


def _projected(x: Tensor, layers: Sequence[Any], heads: Any, like: Tensor, narrow: bool) -> Sequence[Tensor] | None:
    """Nothing is computed or drawn before the last `Refused`."""
    device, autocast, found, dtypes = x.device, dtype_for(x), [], set()
    for layer in layers:
        if versions.is_adapted(layer):
            if not (active := versions.active_adapters(layer)):
                versions.settle(layer)
            base = versions.base_layer(layer)
        else:
            base, active = layer, []
        (weight, four_bit), bias = _weight(base, x, autocast or x.dtype), parameter(base, "bias")
        if four_bit and x.numel() <= versions.FEW_ROWS * x.shape[-1]:
            return None
        if "forward" in base.__dict__ and parameter(base, "weight").device != device:
            raise Refused("its input is on another device, from which a hook moves it")
        dtypes.add(pair := _dtypes(like, base, weight, bias, autocast))
        adapters = [_checked_adapter(parts, device, pair[0], autocast) for parts in active]
        found.append((layer, base if four_bit else None, weight, bias, active, adapters))
    if len(dtypes) > 1:
        raise Refused("its layers differ in dtype")
    (dtype, result_dtype), projections = dtypes.pop(), []
    for layer, packed, weight, bias, active, adapters in found:
        if packed is not None:
            weight = versions.quantised_weight(packed, dtype)
        elif type(weight) is not Weight and weight.dtype is not dtype:
            weight = weight.to(dtype)
        for index, parts in enumerate(active):
            adapters[index] = _dropped(layer, parts.dropout, adapters[index], x, like)
        projections.append(Projection(weight, None if bias is None else bias.to(dtype), adapters))
    results = project(x if x.dtype is dtype else x.to(dtype), projections, heads)
    return results if narrow or result_dtype is dtype else [result.to(result_dtype) for result in results]


def projected(
    owner: Any, x: Any, layers: Sequence[Any], heads: Any, like: Tensor | None = None, narrow: bool = False
) -> Sequence[Tensor] | None:
    """As `linears`, for layers that have no `obstacle`. None if the layers must run themselves.

    4-bit layers treat x as if it had the dtype of `like`. `narrow` results keep the dtype that they were computed in.
    """
    if not is_eager() or type(x) is not Tensor or x.layout is not torch.strided:
        return None
    if x.is_nested or x.is_meta or not x.ndim or not x.numel():
        return None
    try:
        results = _projected(x, layers, heads, x if like is None else like, narrow)
    except Refused as refusal:
        note(owner, OP, str(refusal))
        return None
    note(owner, OP, None)
    return results
