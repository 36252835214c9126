"""The meaning of the short causal convolution, in plain torch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.specs.definition import Tensors
from ..common import compute_dtype
from .sequences import bounds_of


class Forward(NamedTuple):
    """input is [B, S, C] with adjacent channels, and its B * S tokens have one stride. weight is [C, W] and bias [C].

    The N sequences are the rows, or with cu_seqlens ([N + 1] offsets; B is 1) the documents, which may be empty. Each
    is preceded by the W - 1 tokens of initial_state [N, C, W - 1], or by zeros. Tokens outside every document may hold
    NaN, and their output is zero. document_ids [B, S] comes with no cu_seqlens and no state: each run of equal ids is
    then preceded by zeros.

    Fills output [B, S, C], and final_state [N, C, W - 1] unless it is None: each sequence's last W - 1 tokens,
    counting those that precede it. Both are contiguous.
    """

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    document_ids: Tensor | None
    silu: bool
    return_state: bool


class Backward(NamedTuple):
    """grad_output is laid out as input is, with a stride of its own. One of the two gradients may be None.

    Fills grad_input, grad_weight, grad_bias and grad_initial_state, all contiguous. Any of them may be None.
    """

    grad_output: Tensor | None
    grad_final_state: Tensor | None
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    document_ids: Tensor | None
    silu: bool
    need_input: bool
    need_weight: bool
    need_bias: bool
    need_initial_state: bool


class Windows(NamedTuple):
    table: Tensor  # [B * S + N * (W - 1), C]: the tokens, then those that precede each sequence
    taps: list[Tensor]  # for each of the W weights, the row of the table that it meets at each token
    last: Tensor  # [N, W - 1]: the rows of the final state
    inside: Tensor  # [B * S, 1]: whether a token is in a sequence


def _windows(a: Forward | Backward) -> Windows:
    tokens, bounds, before = a.input.flatten(0, 1), bounds_of(a.input, a.cu_seqlens), a.weight.shape[1] - 1
    total, count, dtype = tokens.shape[0], bounds.shape[0] - 1, compute_dtype(a.input)
    token = torch.arange(total, device=tokens.device)
    inside = ((bounds[0] <= token) & (token < bounds[-1]))[:, None]
    sequence = (torch.searchsorted(bounds, token, right=True) - 1).clamp(0, max(count - 1, 0))
    start = bounds[sequence].minimum(token)
    if a.document_ids is not None:
        ids = a.document_ids.flatten()
        start = start.maximum((token * (ids != ids.roll(1))).cummax(0).values)

    def row(place: Tensor, start: Tensor, sequence: Tensor) -> Tensor:
        return torch.where(place >= start, place, total + (sequence + 1) * before + place - start)

    state = tokens.new_zeros(count, before, tokens.shape[1]) if a.initial_state is None else a.initial_state.mT
    table = torch.cat([tokens.where(inside, 0).to(dtype), state.flatten(0, 1).to(dtype)])
    ends = bounds[1:, None] + torch.arange(-before, 0, device=tokens.device)
    last = row(ends, bounds[:-1, None], torch.arange(count, device=tokens.device)[:, None])
    return Windows(table, [row(token - before + tap, start, sequence) for tap in range(before + 1)], last, inside)


def _convolve(a: Forward | Backward, windows: Windows) -> Tensor:
    table, weight = windows.table, a.weight.to(windows.table.dtype)
    total = table.new_zeros(()) if a.bias is None else a.bias.to(table.dtype)
    for tap, rows in enumerate(windows.taps):
        total = total + table[rows] * weight[:, tap]
    return total


def forward(a: Forward) -> tuple[Tensor, Tensor | None]:
    windows = _windows(a)
    total = _convolve(a, windows)
    output = (F.silu(total) if a.silu else total).where(windows.inside, 0).to(a.input.dtype).view(a.input.shape)
    return output, windows.table[windows.last].mT.to(a.input.dtype).contiguous() if a.return_state else None


def backward(a: Backward) -> Tensors:
    windows = _windows(a)
    table, total = windows.table, windows.inside.shape[0]
    grad = torch.zeros_like(a.input) if a.grad_output is None else a.grad_output
    grad = grad.reshape(total, -1).where(windows.inside, 0).to(table.dtype)
    if a.silu:
        z = _convolve(a, windows)
        grad = grad * z.sigmoid() * (1 + z * (-z).sigmoid())
    grad_table = torch.zeros_like(table)
    for tap, rows in enumerate(windows.taps):
        grad_table = grad_table.index_add(0, rows, grad * a.weight[:, tap].to(table.dtype))
    if a.grad_final_state is not None:
        incoming = a.grad_final_state.mT.reshape(-1, table.shape[1]).to(table.dtype)
        grad_table = grad_table.index_add(0, windows.last.flatten(), incoming)
    found = (
        grad_table[:total].view(a.input.shape),
        torch.stack([(grad * table[rows]).sum(0) for rows in windows.taps], 1),
        grad.sum(0),
        grad_table[total:].view(*windows.last.shape, table.shape[1]).mT,
    )
    inputs = (a.input, a.weight, a.bias, a.initial_state)
    needs = (a.need_input, a.need_weight, a.need_bias, a.need_initial_state)
    each = zip(found, inputs, needs, strict=True)
    return [value.to(input.dtype) if need and input is not None else None for value, input, need in each]
