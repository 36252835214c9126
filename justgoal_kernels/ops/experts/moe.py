"""A mixture of gated MLPs, for tokens whose experts a router has chosen."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime.dispatch.dispatcher import register
from ...runtime.specs.cases import Draw
from ...runtime.specs.definition import Op, Spec, Tensors
from ...runtime.stored.records import POSITIVE, among
from ..cases import cases_in
from ..common import (
    empty,
    empty_matrices,
    matrices,
    not_half,
    one_of,
    packed_rows,
    positive,
    require_floating,
    require_integers,
    require_shape,
    rows,
    run_products,
    total_bytes,
    unsupported_dtype,
)
from ..mlp import glu
from . import moe_reference as reference
from .grouped_fallback import product, spread
from .moe_reference import GPT_OSS, Backward, Forward

ACTIVATIONS = glu.ACTIVATIONS | {"gpt_oss": GPT_OSS}
MOST_EXPERTS = 1024
MOST_CHOICES = 32


def moe(
    input: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    alpha: float = 1.702,
    limit: float = 7.0,
) -> Tensor:
    """The weighted sum of each token's experts. An index outside [0, E), such as another rank's, adds nothing.

    `gate_up_proj` is [E, 2I, H], with the gate first or `interleaved`, and `down_proj` is [E, H, I]. Either may be a
    transposed view. `activation` is "silu", "gelu", "gelu_tanh", or "gpt_oss", which alone uses `alpha` and `limit`.
    """
    tensors = (input, gate_up_proj, down_proj, top_k_index, top_k_weights, gate_up_bias, down_bias)
    options = (one_of("activation", activation, ACTIVATIONS), bool(interleaved))
    return run_products(_run, tensors, (*options, positive("alpha", alpha), positive("limit", limit)), 3)[0]


def _fallback(a: Forward) -> Sequence[Tensor]:
    experts, hidden, choices = a.gate_up_proj.shape[0], a.input.shape[-1], a.top_k_index.shape[-1]
    tokens, local = math.prod(a.input.shape[:-1]), (a.top_k_index >= 0) & (a.top_k_index < experts)
    index, pairs = torch.where(local, a.top_k_index, experts).flatten().sort(stable=True)
    ends = torch.searchsorted(index, torch.arange(experts, dtype=index.dtype, device=index.device), right=True)

    def linear(x: Tensor, weights: Tensor, biases: Tensor | None) -> Tensor:
        result = product(x, weights.mT, ends)
        return result if biases is None else (result + spread(biases, ends, x.shape[0])).to(x.dtype)

    # Each pair reads a row of its own, so that the gradients are added up in float32.
    x = a.input.reshape(tokens, 1, hidden).expand(-1, choices, -1)[pairs // choices, pairs % choices]
    results = linear(reference.gated(linear(x, a.gate_up_proj, a.gate_up_bias), a), a.down_proj, a.down_bias)
    results = results[pairs.argsort()].view(*local.shape, hidden)
    return ((results * torch.where(local, a.top_k_weights, 0)[..., None]).sum(-2).to(a.input.dtype),)


def _check(a: Forward) -> None:
    require_floating(a, "input", "gate_up_proj", "down_proj", "top_k_weights", "gate_up_bias", "down_bias")
    require_integers("top_k_index", a.top_k_index)
    if a.input.ndim == 0 or a.top_k_index.ndim == 0 or a.top_k_index.shape[:-1] != a.input.shape[:-1]:
        shapes = f"{list(a.input.shape)} and {list(a.top_k_index.shape)}"
        raise ValueError(f"input and top_k_index must be [T, H] and [T, K], but they are {shapes}")
    require_shape("top_k_weights", a.top_k_weights, a.top_k_index.shape, "[T, K]")
    hidden, shape = a.input.shape[-1], a.gate_up_proj.shape
    if len(shape) != 3 or shape[1] % 2 or shape[2] != hidden:
        raise ValueError(f"gate_up_proj must be [E, 2I, H] with H = {hidden}, but it is {list(shape)}")
    require_shape("down_proj", a.down_proj, (shape[0], hidden, shape[1] // 2), "[E, H, I]")
    require_shape("gate_up_bias", a.gate_up_bias, shape[:2], "[E, 2I]")
    require_shape("down_bias", a.down_bias, (shape[0], hidden), "[E, H]")


_CLASSES = {
    "fine": "experts of at most 2,048 inner channels, with H and I multiples of 8",
    "coarse": "wider experts, with H and I multiples of 8",
    "odd": "any other H and I",
}


def _classify(a: Forward | Backward) -> str:
    if a.gate_up_proj.shape[0] > MOST_EXPERTS or a.top_k_index.shape[-1] > MOST_CHOICES:
        return f"kernels take at most {MOST_EXPERTS} experts, and {MOST_CHOICES} for each token"
    reason = not_half(a.input) or unsupported_dtype(a.top_k_weights, a.gate_up_bias, a.down_bias)
    hidden, inner = a.down_proj.shape[1:]
    return reason or ("odd" if hidden % 8 or inner % 8 else "fine" if inner <= 2048 else "coarse")


def _allocate_forward(a: Forward) -> Tensors:
    return empty(a.input), a.input.new_empty((*a.top_k_index.shape, a.gate_up_proj.shape[1]))


def _allocate_backward(a: Backward) -> Tensors:
    weights = empty_matrices(a.gate_up_proj, a.need_gate_up_proj), empty_matrices(a.down_proj, a.need_down_proj)
    biases = empty(a.gate_up_bias, a.need_gate_up_bias), empty(a.down_bias, a.need_down_bias)
    return empty(a.input, a.need_input), *weights, empty(a.top_k_weights, a.need_top_k_weights), *biases


def _work(a: Forward | Backward) -> tuple[int, int]:
    """In units of one product with `down_proj`."""
    units = 3 if isinstance(a, Forward) else 1 + a.need_down_proj + 2 * (a.need_input + a.need_gate_up_proj)
    return units * 2 * a.top_k_index.numel() * a.down_proj.shape[1:].numel(), 2 * total_bytes(a.input)


def _choices(draw: Draw, shape: tuple[int, ...], experts: int, routing: str) -> Tensor:
    """A router's top k, unless `routing` says otherwise."""
    if routing == "foreign":  # also twice the same expert for a token
        return draw.labels(shape, experts + 3, 0.1, -1)
    if routing == "one":
        return draw.labels(shape, 1, 1.0, experts - 1)
    scores = draw.normal((*shape[:-1], experts), torch.float32)
    if routing != "even":  # "skewed" gives the busiest experts several times the mean, and "sparse" some none at all
        scores = scores + draw.normal((experts,), torch.float32, std=0.5 if routing == "skewed" else 5.0)
    return scores.topk(shape[-1]).indices


def _example(
    draw: Draw,
    tokens: int,
    hidden: int,
    inner: int,
    experts: int,
    top: int,
    routing: str = "even",
    dtype: torch.dtype = torch.bfloat16,
    activation: int = glu.SILU,
    interleaved: bool = False,
    transposed: bool = False,
    biases: torch.dtype | None = None,
    weights: torch.dtype | None = None,
    index: torch.dtype = torch.int64,
    batch: int | None = None,
    alpha: float = 1.702,
    limit: float = 7.0,
) -> Forward:
    def projection(outputs: int, inputs: int) -> Tensor:
        if transposed:
            return draw.normal((experts, inputs, outputs), dtype, std=inputs**-0.5).mT
        return draw.normal((experts, outputs, inputs), dtype, std=inputs**-0.5)

    leading = (tokens,) if batch is None else (batch, tokens)
    x, projections = draw.data((*leading, hidden), dtype), (projection(2 * inner, hidden), projection(hidden, inner))
    chosen = _choices(draw, (*leading, top), experts, routing).to(index)
    shares = draw.normal(chosen.shape, weights or dtype, 1 / top, 0.5 / top)
    first, second = (None if biases is None else draw.normal((experts, n), biases, 0.2) for n in (2 * inner, hidden))
    return Forward(x, *projections, chosen, shares, first, second, activation, interleaved, alpha, limit)


_GRADIENTS = ("input", "gate_up_proj", "down_proj", "top_k_weights", "gate_up_bias", "down_bias")
_LAYOUTS = {"input": rows, "output": rows} | dict.fromkeys(("projected", "top_k_index", "top_k_weights"), packed_rows)
_LAYOUTS |= dict.fromkeys(("gate_up_proj", "down_proj"), matrices)
_run = register(
    Op(
        name="moe",
        functions={"moe": moe},
        forward=Spec("forward", Forward, ("output", "projected"), _allocate_forward, reference.forward, _work),
        backward=Spec(
            "backward", Backward, tuple(f"grad_{n}" for n in _GRADIENTS), _allocate_backward, reference.backward, _work
        ),
        results=1,
        check=_check,
        domains={"activation": among(ACTIVATIONS.values()), "alpha": POSITIVE, "limit": POSITIVE},
        fallback=_fallback,
        classes=_CLASSES,
        classify=_classify,
        example=_example,
        load_cases=cases_in("moe"),
        layouts={prefix + name: layout for name, layout in _LAYOUTS.items() for prefix in ("", "grad_")},
        torch_first=frozenset(_CLASSES),
    )
)
