"""The cases of attention."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.cases import Case, Draw
from .reference import Forward

DOCUMENTS = (137, 2900, 611, 4096, 58, 1500, 1023, 333, 3100, 777, 1849)


def _document_ids(draw: Draw, batch: int, length: int, dtype: torch.dtype) -> Tensor:
    """Runs of every size, with ids that recur, and padding on the left, inside and on the right."""
    samples: list[list[int]] = []
    for _ in range(batch):
        ids: list[int] = []
        for run in itertools.cycle(draw.random.sample([0, 1, -1, 0, 2, -1, 1], 7)):
            if len(ids) >= length:
                break
            ids += [run] * draw.random.choice([1, 5, 64, draw.random.randint(1, 200), draw.random.randint(1, length)])
        samples.append([3, 3, *ids][:length] if len(samples) == 0 else ids[:length])
    return draw.integers(samples, dtype)


def example(
    draw: Draw,
    batch: int = 2,
    length: int = 1024,
    key_length: int | None = None,
    heads: int = 4,
    key_heads: int = 2,
    dim: int = 128,
    value_dim: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    left: int = -1,
    right: int = 0,
    bottom_right: bool = False,
    scale: float | None = None,
    softcap: float = 0.0,
    sinks: torch.dtype | None = None,
    documents: torch.dtype | None = None,
    sequences: Sequence[int] | int | None = None,
    key_sequences: Sequence[int] | None = None,
    tail: int = 0,
    score_shift: float = 0.0,
    return_lse: bool = False,
) -> Forward:
    """`sequences` packs sequences of these lengths, or so many of random lengths, followed by `tail` rows of NaN."""
    offsets: list[Tensor | None] = [None, None]
    longest = [0, 0]
    shapes = [(batch, heads, length), (batch, key_heads, length if key_length is None else key_length)]
    if sequences is not None:
        lengths = (
            [draw.random.randint(1, length) for _ in range(sequences)] if isinstance(sequences, int) else sequences
        )
        both = (lengths, key_sequences or lengths)
        offsets = [draw.integers([0, *itertools.accumulate(each)], torch.int32) for each in both]
        longest = [max(each) for each in both]
        shapes = [(sum(each) + tail, count) for each, count in zip(both, (heads, key_heads), strict=True)]  # type: ignore[misc]
    query, key = draw.data((*shapes[0], dim), dtype), draw.data((*shapes[1], dim), dtype)
    value = draw.data((*shapes[1], value_dim or dim), dtype)
    scale = dim**-0.5 if scale is None else scale
    if score_shift:
        query[..., 0], key[..., 0] = 16.0, score_shift / scale / 16
    if tail:
        query[-tail:] = key[-tail:] = value[-tail:] = torch.nan
    return Forward(
        query=query,
        key=key,
        value=value,
        attn_mask=None,
        sinks=None if sinks is None else draw.normal((heads,), sinks, 1.0, 2.0),
        document_ids=None if documents is None else _document_ids(draw, batch, length, documents),
        cu_seq_q=offsets[0],
        cu_seq_k=offsets[1],
        max_q=longest[0],
        max_k=longest[1],
        scale=scale,
        left=left,
        right=right,
        bottom_right=bottom_right or sequences is not None,
        softcap=softcap,
        dropout_p=0.0,
        return_lse=return_lse,
    )


def _timed(batch: int, length: int, heads: int, key_heads: int, dim: int, note: str, **options: Any) -> Case:
    sizes = {"batch": batch, "length": length, "heads": heads, "key_heads": key_heads, "dim": dim}
    dims = f"d{dim}/{options['value_dim']}" if "value_dim" in options else f"d{dim}"
    # Models hand attention [B, S, H, D] tensors, transposed; packed tensors are [T, H, D] as they are.
    layout = "dense" if "sequences" in options else "swapped"
    return Case(f"b{batch} s{length} h{heads}/{key_heads} {dims} {note}", "timed", sizes | options, layout)


def _parity(dim: int, odd_dim: int) -> list[Case]:
    f16, bf16, f32 = torch.float16, torch.bfloat16, torch.float32
    size = range(130, 700)
    few, many = range(3, 120), range(300, 900)

    def case(name: str, layout: str = "dense", frozen: tuple[str, ...] = (), **params: Any) -> Case:
        params = {"dim": dim, "length": size, "heads": 8, **params}
        return Case(f"d{dim} {name}", "parity", params, layout, frozen)

    return [
        case("causal", length=range(1025, 1200)),
        case("full", "swapped", right=-1, key_length=size, scale=0.05),
        case("more keys", "sliced", length=few, key_length=many),
        case("more queries", "misaligned", length=many, key_length=few),
        case("float16", "transposed", dtype=f16, heads=9, key_heads=3),
        case("shared batch", "expanded", batch=3),
        case("very negative scores", length=192, right=-1, score_shift=-120.0),
        case("odd head dimension", dim=odd_dim, heads=10),
        case("bottom right, more keys", bottom_right=True, length=few, key_length=many),
        case("bottom right, more queries", bottom_right=True, length=many, key_length=few),
        case("window", left=range(1, 400), length=range(700, 1400)),
        case("window on both sides", left=range(0, 90), right=range(1, 300), length=many, key_length=size),
        case("window, very negative scores", length=192, left=100, score_shift=-120.0),
        case("one token", length=1, sinks=f32, return_lse=True),
        case("sinks and lse", sinks=f32, return_lse=True, bottom_right=True, length=many, key_length=size),
        case("softcap", "ragged", softcap=5.0, sinks=bf16, left=range(100, 300), dtype=f16),
        case("documents", "swapped", documents=torch.int64, batch=3, length=range(2100, 4500)),
        case("documents, window", documents=torch.int32, left=range(20, 200), right=-1),
        case("sequences", sequences=7, tail=range(1, 200)),
        case("sequences, full", "sliced", sequences=5, right=-1),
        case("empty sequences", sequences=(0, 1, 0, 1, 200, 3, 150), key_sequences=(0, 3, 0, 5, 70, 0, 400), left=90),
        case("frozen query", frozen=("query",)),
        case("frozen keys", frozen=("key", "value"), left=range(50, 300)),
    ]


def cases() -> list[Case]:
    f32 = torch.float32
    timed = [
        _timed(4, 4096, 32, 8, 128, "causal"),
        _timed(1, 16384, 32, 8, 128, "causal"),
        _timed(16, 1024, 32, 8, 128, "causal"),
        _timed(4, 4096, 16, 16, 128, "full", right=-1),
        _timed(4, 4096, 32, 8, 64, "causal"),
        _timed(4, 4096, 16, 2, 256, "causal"),
        _timed(2, 4096, 32, 32, 192, "causal", value_dim=128),
        _timed(2, 8192, 32, 8, 128, "window1024", left=1023),
        _timed(1, 16384, 32, 8, 128, "packed", sequences=DOCUMENTS),
        _timed(2, 4096, 64, 8, 64, "window128 sinks", left=127, sinks=f32),
        _timed(2, 4096, 4, 1, 256, "window512", left=511),
    ]
    huge = {"batch": 4097, "length": 128, "heads": 32, "key_heads": 8}
    special = [
        Case("d192/128", "parity", {"dim": 192, "value_dim": 128, "length": range(130, 700), "key_heads": 4}),
        Case("d96/32", "parity", {"dim": 96, "value_dim": 32, "length": range(130, 700), "left": 70}),
        Case("d8", "parity", {"dim": 8, "length": range(130, 700)}),
        Case("batch 11,000", "parity", {"batch": 11000, "heads": 6, "key_heads": 6, "length": 8, "dim": 64}),
        Case("80,000 sequences", "parity", {"sequences": (16,) * 80000, "heads": 2, "key_heads": 2, "dim": 64}),
        Case("past 2^31", "parity", huge, pieces=32),
    ]
    common = [
        Case(f"d{dim} group {group} {name}", "common", {"dim": dim, "heads": 8 * group, "key_heads": 8} | options)
        for dim in (64, 128)
        for group in (1, 2, 4, 8)
        for name, options in dict[str, dict[str, Any]](dense={}, documents={"documents": torch.int64}).items()
    ]
    every = timed + _parity(64, 31) + _parity(128, 80) + _parity(256, 136) + special + common
    return [case if case.params.get("return_lse") else dataclasses.replace(case, graded=(0,)) for case in every]
