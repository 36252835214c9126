"""Finds out whether a backbone computes the same on one row of documents as on a padded batch.

The probe's rows are short, and some code acts only on long ones, as dynamic rotary embeddings and sparse attention do.
Such code counts, ranks or reads the positions. So the model's own code may run only the ops that are listed here.
"""

import functools
import inspect
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import _compat
from ..patch import probe
from ..patch.assumptions import Assumptions
from ..patch.probe import Refused, noise
from . import known_modules, versions
from .causal_mask import CausalMask
from .packing import Packing, kept_positions
from .rows import OnHost
from .skeleton import EMBEDDED, skeleton
from .verdicts import Verdicts

# Beside views and pointwise ops. One of these that mixes tokens does so in a short row too.
_KNOWN_OPS = {
    *("_to_copy", "_unsafe_view", "clone", "copy_", "cat", "stack", "repeat", "constant_pad_nd", "flip"),
    *("empty", "empty_like", "zeros", "zeros_like", "ones", "ones_like", "full", "full_like", "scalar_tensor"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "fill_", "zero_", "masked_fill", "masked_fill_"),
    *("embedding", "index", "gather", "scatter", "scatter_", "topk", "mm", "addmm", "bmm"),
    *("sum", "mean", "var", "linalg_vector_norm", "_softmax", "_safe_softmax", "native_layer_norm", "softplus"),
    "polar",
}
# Scored padding before a row, holes that are scored and that are not, padding after a row, and a row with none.
_MASK = [[0, 0, 1, 1, 1, 1, 0], [1, 0, 0, 1, 1, 0, 0], [1, 1, 1, 1, 1, 1, 1]]
_SCORED = [[0, 1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 0, 0, 0], [1, 1, 1, 1, 1, 1, 0]]
_TOLERANCE = 1e-4  # models compute norms and rotations in float32


class Form(NamedTuple):
    """All that the probe takes from a call."""

    width: int | None  # of `inputs_embeds`, or None for `input_ids`
    position_axes: tuple[int, ...] | None  # those of `position_ids` before the batch's, if it is given
    options: tuple[tuple[str, Any], ...]


class Verdict(NamedTuple):
    code: Assumptions
    refusal: str | None
    longest_without_holes: float = 0


_verdicts = Verdicts[Verdict]()


def form_of(given: dict[str, Any], shape: torch.Size, device: torch.device) -> Form:
    """Raises `Refused` for tensors that do not fit a batch of this shape. The model then has its own say on them."""
    inputs: list[Any] = [given.get(name) for name in (*versions.TOKEN_INPUTS, "position_ids")]
    (ids, embeds, positions), tensors = inputs, [each for each in inputs if each is not None]
    fits = (ids is None) != (embeds is None) and all(type(t) is Tensor and t.device == device for t in tensors)
    fits = fits and (embeds.shape[:-1] if ids is None else ids.shape) == shape
    if not fits or (positions is not None and positions.shape[-2:] not in (shape, (1, shape[1]))):
        raise Refused("its tokens, positions and attention_mask differ in shape or device")
    flags = {name: given[name] for name in versions.OUTPUT_OPTIONS if name in given} | {"use_cache": False}
    options = tuple((name, tuple(value) if isinstance(value, list) else value) for name, value in flags.items())
    return Form(embeds.shape[-1] if ids is None else None, None if positions is None else positions.shape[:-2], options)


class _WatchedPacking(Packing):
    def __init__(self, host: OnHost, keep_holes: bool) -> None:
        self.kept = kept_positions(host, keep_holes)
        super().__init__(host, self.kept, torch.device("cpu"))
        self.masks: list[CausalMask] = []
        self.window = math.inf

    def causal_mask(self, anchor: Tensor, window: int, real: Tensor, size: int | None) -> CausalMask:
        self.masks.append(super().causal_mask(anchor, window, real, size))
        self.window = min(self.window, size or math.inf)
        return self.masks[-1]


def _called_by_us(frame: Any) -> bool:
    """Whether our code is nearer to the frame than the model's is."""
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in ("justgoal_kernels", "transformers"):
            return package == "justgoal_kernels"
        frame = frame.f_back
    return False


@functools.cache
def _known_ops_only() -> Any:
    class KnownOpsOnly(_compat.TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name, frame = func.overloadpacket.__name__, inspect.currentframe()
            known = name in _KNOWN_OPS or func.is_view or torch.Tag.pointwise in func.tags
            if not (known or _called_by_us(frame and frame.f_back)):
                if torch.Tag.nondeterministic_seeded in func.tags:
                    raise Refused(known_modules.DRAWS)
                raise Refused(f"it runs {name}, which may depend on the length of a row")
            return func(*args, **kwargs or {})

    return KnownOpsOnly


def _inputs(form: Form, mask: Tensor) -> dict[str, Any]:
    inputs = dict(form.options) | {"attention_mask": mask}
    if form.width is None:
        inputs["input_ids"] = torch.randint(EMBEDDED, mask.shape)
    else:
        inputs["inputs_embeds"] = noise(*mask.shape, form.width)
    if form.position_axes is not None:
        inputs["position_ids"] = torch.randint(EMBEDDED // 2, (*form.position_axes, *mask.shape))
    return inputs


def _kept_rows(output: Any, kept: Tensor) -> list[Tensor]:
    values = [each for value in output.values() for each in (value if isinstance(value, (tuple, list)) else [value])]
    return [each.reshape(kept.numel(), -1)[kept.flatten()] for each in values if each is not None]


def _agrees(forward: Any, copy: nn.Module, inputs: dict[str, Any], packing: _WatchedPacking, expected: Any) -> bool:
    before = [_compat.version_of(each) for each in copy.buffers()]
    packed = packing.inputs(inputs)
    with _known_ops_only()():
        output = forward(copy, **packed)
    if any(mask.built is not None for mask in packing.masks):
        raise Refused("other code than our attention reads its mask")
    if before != [_compat.version_of(each) for each in copy.buffers()]:
        raise Refused("it changes a buffer")
    found, truth = _kept_rows(packing.outputs(output), packing.kept), _kept_rows(expected, packing.kept)
    return len(found) == len(truth) and all(probe.agree(a, b, _TOLERANCE, 0) for a, b in zip(found, truth, strict=True))


def _longest_without_holes(backbone: nn.Module, forward: Any, form: Form) -> float:
    """Up to which length its rows may lose their holes too. Raises `Refused` if it needs all its padding."""
    with probe.probing(), probe.refusing(), torch.no_grad():
        copy, host = skeleton(backbone), OnHost(torch.tensor(_MASK), torch.tensor(_SCORED).bool())
        inputs = _inputs(form, host.mask)
        with_holes, without = _WatchedPacking(host, keep_holes=True), _WatchedPacking(host, keep_holes=False)
        expected = forward(copy, **inputs)
        if not _agrees(forward, copy, inputs, with_holes, expected):
            raise Refused("a probe found other results without the padding")
        return without.window if _agrees(forward, copy, inputs, without, expected) else 0


def makeup_of(backbone: Any) -> Hashable:
    """Its modules and its config. Raises `Refused`."""
    return known_modules.outline(backbone), repr(vars(backbone.config))


def verdict_of(backbone: Any, forward: Any, form: Form, makeup: Hashable = None) -> Verdict:
    """A backbone is probed at its first padded step, and again when its modules, code or config have changed."""

    def judge(code: Assumptions) -> Verdict:
        try:
            return Verdict(code, None, _longest_without_holes(backbone, forward, form))
        except Refused as refusal:
            return Verdict(code, str(refusal))

    return _verdicts.get(backbone, (forward, form, makeup or makeup_of(backbone)), judge)
