"""The short depthwise convolution that precedes linear attention."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._compat import any_autocast
from ...runtime.dispatch.dispatcher import register
from ...runtime.specs.cases import Draw
from ...runtime.specs.definition import Op, Spec, Tensors
from ...runtime.specs.offsets import Offsets, assert_offsets
from ..cases import cases_in
from ..common import compute_dtype, empty, require_floating, require_integers, total_bytes, unsupported_dtype
from . import conv_reference as reference
from .conv_reference import Backward, Forward
from .sequences import check_offsets, declared_offsets, packed, sequence_count, token_rows


def causal_conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    document_ids: Tensor | None = None,
) -> Any:
    """Convolves each channel of input [B, S, C] with its row of weight [C, W], whose last entry meets the token itself.

    `activation` is None or "silu". No token sees past the start of its document, which `cu_seqlens` or the runs of
    `document_ids` [B, S] mark. A state [N, C, W - 1] holds the tokens before each sequence. Returns the output, and
    with `return_state` also the state for the next call.
    """
    if activation not in (None, "silu", "swish"):
        raise ValueError(f'activation must be None or "silu", not {activation!r}')
    tensors = (input, weight, bias, initial_state, cu_seqlens, document_ids)
    results = _run(tensors, (activation is not None, bool(return_state)))
    return (results[0], results[1]) if return_state else results[0]


def _state_shape(a: Forward) -> tuple[int, ...]:
    return sequence_count(a.input, a.cu_seqlens), a.weight.shape[0], a.weight.shape[1] - 1


def _check(a: Forward) -> None:
    require_floating(a, "input", "weight", "bias", "initial_state")
    if a.input.ndim != 3:
        raise ValueError(f"input must be [B, S, C], but its shape is {list(a.input.shape)}")
    channels = a.input.shape[2]
    if a.weight.ndim != 2 or a.weight.shape[0] != channels or a.weight.shape[1] == 0:
        raise ValueError(f"weight must be [C, W] with input's {channels} channels, not {list(a.weight.shape)}")
    if a.bias is not None and a.bias.shape != (channels,):
        raise ValueError(f"bias has shape {list(a.bias.shape)}, but input has {channels} channels")
    check_offsets("input", a.input, a.cu_seqlens)
    if a.initial_state is not None and a.initial_state.shape != (shape := _state_shape(a)):
        raise ValueError(f"initial_state must be [N, C, W - 1] = {list(shape)}, not {list(a.initial_state.shape)}")
    if a.document_ids is not None:
        require_integers("document_ids", a.document_ids)
        if a.document_ids.shape != a.input.shape[:2]:
            raise ValueError(f"document_ids must be {list(a.input.shape[:2])}, not {list(a.document_ids.shape)}")
        if a.cu_seqlens is not None or a.initial_state is not None or a.return_state:
            raise ValueError("document_ids goes with no cu_seqlens and no state; give cu_seqlens alone for states")


def _is_plain(a: Forward) -> bool:
    return a.cu_seqlens is None and a.document_ids is None and a.initial_state is None and not a.return_state


def _offsets(a: Forward) -> list[Offsets]:
    return declared_offsets(a.input, a.cu_seqlens)


def _by_reference(a: Forward) -> Sequence[Tensor]:
    assert_offsets(a, _offsets(a))
    return [result for result in reference.forward(a) if result is not None]


def _fallback(a: Forward) -> Sequence[Tensor]:
    alike = all(tensor is None or tensor.dtype == a.input.dtype for tensor in (a.weight, a.bias))
    if not (_is_plain(a) and alike and a.input.numel()) or any_autocast():
        return _by_reference(a)
    channels, width = a.weight.shape
    total = F.conv1d(F.pad(a.input.mT, (width - 1, 0)), a.weight[:, None], a.bias, groups=channels).mT
    return ((F.silu(total) if a.silu else total).contiguous(),)


def _expression(a: Forward) -> Sequence[Tensor]:
    """Shifted slices, which the compiler fuses into one pass."""
    if not _is_plain(a):
        return _by_reference(a)
    length, width = a.input.shape[1], a.weight.shape[1]
    padded = F.pad(a.input, (0, 0, width - 1, 0)).to(compute_dtype(a.input))
    total: Any = sum(padded[:, tap : tap + length] * a.weight[:, tap] for tap in range(width))
    total = total if a.bias is None else total + a.bias
    return ((F.silu(total) if a.silu else total).to(a.input.dtype),)


def _classify(a: Forward | Backward) -> str:
    if not 2 <= a.weight.shape[1] <= 4:
        return f"kernels take widths of 2 to 4, not {a.weight.shape[1]}"
    return unsupported_dtype(a.input, a.weight, a.bias, a.initial_state) or "short"


def _allocate_backward(a: Backward) -> Tensors:
    wanted = (a.need_input, a.need_weight, a.need_bias, a.need_initial_state)
    return list(map(empty, (a.input, a.weight, a.bias, a.initial_state), wanted))


def _example(
    draw: Draw,
    channels: int,
    batch: int = 1,
    length: int = 0,
    width: int = 4,
    dtype: torch.dtype = torch.bfloat16,
    weight: torch.dtype | None = None,
    bias: bool = False,
    silu: bool = True,
    sequences: Sequence[int] | None = None,
    unused: int = 0,
    runs: int = 0,
    states: bool = False,
) -> Forward:
    """`unused` tokens follow the `sequences`. `runs` is the longest run of document ids."""
    offsets, ids = packed(draw, sequences), None
    input = draw.data((batch, length if sequences is None else sum(sequences) + unused, channels), dtype)
    if unused:
        input[:, -unused:] = torch.nan
    if runs:
        values = [run % 3 for run in range(batch * length) for _ in range(draw.random.randint(1, runs))]
        ids = draw.integers(values[: batch * length], torch.int64).view(batch, length)
    state = draw.data((sequence_count(input, offsets), channels, width - 1), dtype) if states else None
    taps, shift = draw.normal((channels, width), weight or dtype, 0.1, 0.5), draw.normal((channels,), weight or dtype)
    return Forward(input, taps, shift if bias else None, state, offsets, ids, silu, states)


_run = register(
    Op(
        name="causal_conv1d",
        functions={"causal_conv1d": causal_conv1d},
        forward=Spec(
            "forward",
            Forward,
            ("output", "final_state"),
            lambda a: (empty(a.input), a.input.new_empty(_state_shape(a)) if a.return_state else None),
            reference.forward,
            work=lambda a: (0, 2 * total_bytes(a.input)),
            offsets=_offsets,
        ),
        backward=Spec(
            "backward",
            Backward,
            ("grad_input", "grad_weight", "grad_bias", "grad_initial_state"),
            _allocate_backward,
            reference.backward,
            work=lambda a: (0, 3 * total_bytes(a.input)),
        ),
        results=2,
        check=_check,
        fallback=_fallback,
        expression=_expression,
        classes={"short": "widths of 2 to 4"},
        classify=_classify,
        example=_example,
        load_cases=cases_in("causal_conv1d"),
        layouts=dict.fromkeys(("input", "output", "grad_input", "grad_output"), token_rows),
    )
)
