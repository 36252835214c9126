"""The meaning of the gated delta rule, in plain torch, a chunk of tokens at a time.

For each token and value head, on a state S [K, V]:  S = exp(g) * S;  e = v - k S;  S += beta * k^T e;  output = q S.

Within a chunk, with G the running sum of g, let P and L hold the products of each q and each k with the earlier
beta * k, decayed by exp(G_i - G_j). The errors e then solve (I + L) E = V - (exp(G) * K) S.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.specs.definition import Tensors
from ..common import compute_dtype

CHUNK = 64
NORM_EPS = 1e-6
LEAST_G = -40.0  # exp(-40) is below float64's resolution, and sums of g stay finite


class Forward(NamedTuple):
    """q and k are [B, S, H, K] and v is [B, S, HV, V], of one dtype. Each of the H heads serves HV / H adjacent ones.

    In each of the three a token is contiguous, and the B * S tokens have one stride, below 2**24. beta is [B, S, HV],
    and g is [B, S, HV] or [B, S, HV, K]; these are contiguous, in any dtype. g may be -inf. The N sequences are the
    rows, or with cu_seqlens ([N + 1] offsets; B is 1) the documents, which may be empty. Tokens outside every document
    may hold NaN, and their output is zero. initial_state is [N, HV, K, V], or None for zeros.

    Fills output [B, S, HV, V], and unless it is None final_state [N, HV, K, V] in float32. Both are contiguous.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    scale: float
    qk_l2norm: bool
    output_final_state: bool


class Backward(NamedTuple):
    """grad_output is laid out as v is, with a stride of its own. One of the two gradients may be None.

    Fills the gradient of each input, contiguous and in that input's dtype. Any of them may be None.
    """

    grad_output: Tensor | None
    grad_final_state: Tensor | None
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    scale: float
    qk_l2norm: bool
    need_q: bool
    need_k: bool
    need_v: bool
    need_g: bool
    need_beta: bool
    need_initial_state: bool


class Slots:
    """Lays the tokens of each row out in M chunks of C, so that every sequence starts a chunk of its own."""

    def __init__(self, tokens: Tensor, cu_seqlens: Tensor | None) -> None:
        length, self.packed = tokens.shape[1], cu_seqlens is not None
        self.size = size = 1 if length == 1 else CHUNK
        bounds = torch.arange(2, device=tokens.device) * length if cu_seqlens is None else cu_seqlens.long()
        sequences = bounds.shape[0] - 1
        count = length // size + sequences if self.packed else max((length + size - 1) // size, 1)
        slot, token, place = (torch.arange(n, device=tokens.device) for n in (count, length, size))
        first = bounds // size + torch.arange(sequences + 1, device=tokens.device)
        self.ends = (first[:-1], first[1:] - 1)  # each sequence's first and last slot
        self.sequence = (torch.searchsorted(first, slot, right=True) - 1).clamp(0, sequences - 1)
        source = (bounds[self.sequence] + (slot - first[self.sequence]) * size)[:, None] + place
        held = (source >= bounds[0]) & (source < bounds[self.sequence + 1, None])
        self._source = source.where(held, length)
        owner = (torch.searchsorted(bounds.contiguous(), token, right=True) - 1).clamp(0, sequences - 1)
        inside = (bounds[0] <= token) & (token < bounds[-1])
        self._target = (first[owner] * size + token - bounds[owner]).where(inside, count * size)

    def split(self, tensor: Tensor) -> Tensor:
        """[B, S, H, D] as [M, B, H, C, D], padded with zeros."""
        return F.pad(tensor, (0, 0, 0, 0, 0, 1))[:, self._source].permute(1, 0, 3, 2, 4).contiguous()

    def join(self, chunks: Tensor) -> Tensor:
        count, batch, heads, size, dim = chunks.shape
        tokens = chunks.permute(1, 0, 3, 2, 4).reshape(batch, count * size, heads, dim)
        return F.pad(tokens, (0, 0, 0, 0, 0, 1))[:, self._target]

    def scan(
        self, step: Callable[..., tuple[Tensor, ...]], start: Tensor, operands: Sequence[Tensor], reverse: bool = False
    ) -> list[Tensor]:
        """Carries each sequence's state from `start` through its chunks: step(state, *operands) -> (state, *others).

        Returns each sequence's last state, and the others for every chunk.
        """
        chunks, state, found = list(zip(*(each.unbind() for each in operands), strict=True)), start, []
        if self.packed:
            begins = self.ends[reverse][self.sequence] == torch.arange(len(chunks), device=start.device)
            state, restarts = start[:1], start[self.sequence, None].unbind()
        for slot in range(len(chunks))[:: -1 if reverse else 1]:
            state = restarts[slot].where(begins[slot], state) if self.packed else state
            state, *others = step(state, *chunks[slot])
            found.append([state, *others] if self.packed else others)
        stacked = [torch.stack(each[::-1] if reverse else each) for each in zip(*found, strict=True)]
        return [stacked[0][self.ends[not reverse], 0], *stacked[1:]] if self.packed else [state, *stacked]


def _inverse_norm(x: Tensor) -> Tensor:
    return torch.rsqrt(x.square().sum(-1, keepdim=True) + NORM_EPS)


class Chunks:
    """All that is known of each chunk before its state is. The operands of matrix products are rounded to `dtype`."""

    def __init__(self, a: Forward | Backward, dtype: torch.dtype) -> None:
        self.slots = slots = Slots(a.q, a.cu_seqlens)
        self._dtype, wide, group = dtype, compute_dtype(a.q), a.v.shape[2] // a.q.shape[2]
        g = a.g if a.g.ndim == 4 else a.g[..., None]
        q, k, self.v, g, self.beta = (slots.split(t).to(wide) for t in (a.q, a.k, a.v, g, a.beta[..., None]))
        q, k = (x * _inverse_norm(x) for x in (q, k)) if a.qk_l2norm else (q, k)
        self.q, self.k = (self.round(x).repeat_interleave(group, 2) for x in (q * a.scale, k))
        self.total = total = g.clamp(min=LEAST_G).cumsum(-2)
        self.written, self.decay = self.beta * self.k, total[..., -1:, :].exp().mT
        self.since, self.until = total.exp(), (total[..., -1:, :] - total).exp()
        self.q_read, self.k_read = self.round(self.q * self.since), self.round(self.k * self.since)
        self.k_write = self.round(self.written * self.until)
        identity = torch.eye(slots.size, dtype=wide, device=q.device)
        scores = identity * (self.q * self.written).sum(-1, keepdim=True)
        overlaps = torch.zeros_like(scores)
        for weight, _, x, y, z in self.pairs():
            scores, overlaps = scores + weight * (x @ z.mT), overlaps + weight * (y @ z.mT)
        self.scores = self.round(scores)
        self.inverse = self.round(torch.linalg.solve_triangular(identity + self.round(overlaps), identity, upper=False))
        self.zeros = q.new_zeros(
            a.q.shape[0] if a.cu_seqlens is None else a.cu_seqlens.shape[0] - 1, a.v.shape[2], q.shape[-1], a.v.shape[3]
        )
        self.initial = self.zeros if a.initial_state is None else a.initial_state.to(wide)

    def round(self, x: Tensor) -> Tensor:
        return x.to(self._dtype).to(x.dtype)

    def pairs(self) -> Iterator[tuple[Tensor, Tensor | float, Tensor, Tensor, Tensor]]:
        """exp(G_i - G_j) for j < i as a sum of weight[i, j] * f[i] * f[j]: (weight, f, f * q, f * k, f * beta * k).

        With decay per channel, each term has the pairs that lie on the two sides of the middle of some block of 2, 4,
        ... C tokens, and f is the decay to or from that middle. So no factor exceeds one.
        """
        total, place = self.total, torch.arange(self.slots.size, device=self.total.device)
        later = place[:, None] > place
        if total.shape[-1] == 1:
            yield (total - total.mT).where(later, -torch.inf).exp(), 1.0, self.q, self.k, self.round(self.written)
            return
        for level in range(self.slots.size.bit_length() - 1):
            half = place // 2**level
            distance = total - total[..., (half | 1) * 2**level - 1, :]
            f = distance.where(half[:, None] % 2 == 1, -distance).exp()
            weight = (later & (half[:, None] ^ half == 1)).to(total.dtype)
            yield weight, f, self.round(f * self.q), self.round(f * self.k), self.round(f * self.written)

    def states(self) -> list[Tensor]:
        """The final states, and each chunk's first state and errors."""

        def step(
            state: Tensor, v: Tensor, read: Tensor, write: Tensor, inverse: Tensor, decay: Tensor
        ) -> tuple[Tensor, ...]:
            seen = self.round(state)
            errors = self.round(inverse @ self.round(v - read @ seen))
            return decay * state + write.mT @ errors, seen, errors

        return self.slots.scan(step, self.initial, (self.v, self.k_read, self.k_write, self.inverse, self.decay))


def forward(a: Forward, operands: torch.dtype | None = None) -> tuple[Tensor, Tensor | None]:
    """Matrix products take their operands in q's dtype, as tensor cores do, unless another is given."""
    c = Chunks(a, operands or a.q.dtype)
    final, states, errors = c.states()
    output = c.slots.join((c.q_read @ states + c.scores @ errors).to(a.q.dtype))
    return output, final if a.output_final_state else None


def _key_head_gradient(c: Chunks, grad: Tensor, input: Tensor, normalised: bool) -> Tensor:
    """Through the sharing of heads and the norm."""
    grad = c.round(grad).reshape(*grad.shape[:2], input.shape[2], -1, *grad.shape[3:]).sum(3)
    if not normalised:
        return grad
    x = c.slots.split(input).to(grad.dtype)
    r = _inverse_norm(x)
    return r * (grad - x * r.square() * (x * grad).sum(-1, keepdim=True))


def backward(a: Backward) -> Tensors:
    c = Chunks(a, a.q.dtype)
    _, states, errors = c.states()
    incoming = torch.zeros_like(c.v) if a.grad_output is None else c.slots.split(a.grad_output).to(c.v.dtype)

    def step(grad: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
        to_errors, to_state, read, write, inverse, decay = operands
        seen = c.round(grad)
        grad_v = c.round(inverse.mT @ c.round(to_errors + write @ seen))
        return decay * grad + to_state - read.mT @ grad_v, seen, grad_v

    last = c.zeros if a.grad_final_state is None else a.grad_final_state.to(c.v.dtype)
    operands = (c.scores.mT @ incoming, c.q_read.mT @ incoming, c.k_read, c.k_write, c.inverse, c.decay)
    grad_initial, grad_states, grad_v = c.slots.scan(step, last, operands, reverse=True)

    # A key has two gradients: where it reads, and where beta * k is written.
    grad_q, grad_read = c.since * (incoming @ states.mT), -c.since * (grad_v @ states.mT)
    grad_written = c.until * (errors @ grad_states.mT)
    grad_total, carried = c.q * grad_q + c.k * grad_read, c.written * grad_written
    grad_scores, grad_overlaps = incoming @ errors.mT, -grad_v @ errors.mT
    for weight, f, x, y, z in c.pairs():
        p, o = c.round(weight * grad_scores), c.round(weight * grad_overlaps)
        to_x, to_y, to_z = p @ z, o @ z, p.mT @ x + o.mT @ y
        grad_q, grad_read, grad_written = grad_q + f * to_x, grad_read + f * to_y, grad_written + f * to_z
        grad_total = grad_total + x * to_x + y * to_y - z * to_z
    own = (incoming * errors).sum(-1, keepdim=True)
    grad_q, grad_written = grad_q + own * c.written, grad_written + own * c.q
    grad_g = grad_total.flip(-2).cumsum(-2).flip(-2) + F.pad(carried[..., :-1, :], (0, 0, 1, 0)).cumsum(-2)
    grad_g = grad_g + (c.decay * states * grad_states).sum(-1)[..., None, :]
    grad_g = c.slots.join(grad_g) if a.g.ndim == 4 else c.slots.join(grad_g.sum(-1, keepdim=True))[..., 0]
    found = (
        c.slots.join(_key_head_gradient(c, grad_q * a.scale, a.q, a.qk_l2norm)),
        c.slots.join(_key_head_gradient(c, grad_read + c.beta * grad_written, a.k, a.qk_l2norm)),
        c.slots.join(grad_v),
        grad_g.where(a.g >= LEAST_G, 0),
        c.slots.join((c.k * grad_written).sum(-1, keepdim=True))[..., 0],
        grad_initial,
    )
    inputs = (a.q, a.k, a.v, a.g, a.beta, a.initial_state)
    needs = (a.need_q, a.need_k, a.need_v, a.need_g, a.need_beta, a.need_initial_state)
    each = zip(found, inputs, needs, strict=True)
    return [value.to(input.dtype) if need and input is not None else None for value, input, need in each]
