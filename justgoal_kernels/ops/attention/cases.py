"""The cases of attention."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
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


def _mask(draw: Draw, pattern: str, sizes: Sequence[int], dtype: torch.dtype, hidden: float) -> Tensor:
    """A mask of these four sizes. An additive one holds `hidden` where a boolean one is False.

    "padding" hides up to half of the keys on the left, and "causal padding" the future too. "blocks" has empty, full
    and speckled blocks that fit no tile, and a first row that sees nothing. "bias" hides nothing.
    """
    batch, heads, length, key_length = sizes
    if draw.device == "meta":
        return torch.empty(sizes, dtype=dtype, device="meta")
    if pattern == "bias":
        return draw.normal(sizes, dtype)
    rows, keys = torch.arange(length, device=draw.device)[:, None], torch.arange(key_length, device=draw.device)
    if pattern == "blocks":
        edge = min(150, max(length, key_length) // 4 + 1)
        blocks = draw.normal((batch, heads, length // edge + 1, key_length // edge + 1), torch.float32, 0.0, 10.0)
        seen = blocks[:, :, rows // edge, keys // edge] + draw.normal(sizes, torch.float32) > 0
        seen[..., -1] |= key_length > 1
        seen[..., 0, :] &= length == 1
        values = draw.normal(sizes, torch.float32)
    else:
        padding = draw.integers([key_length * (index + 1) // (2 * batch) for index in range(batch)], torch.int64)
        seen = (keys >= padding[:, None, None, None]).expand(sizes)
        seen = seen & (keys <= rows + key_length - length) if pattern == "causal padding" else seen.contiguous()
        values = torch.zeros((), device=draw.device)
    return seen if dtype == torch.bool else values.to(dtype).masked_fill(~seen, hidden)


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
    mask: str | None = None,
    mask_axes: str = "b1qk",
    mask_dtype: torch.dtype = torch.bool,
    lowest: bool = False,
) -> Forward:
    """`sequences` packs sequences of these lengths, or so many of random lengths, followed by `tail` rows of NaN.

    `mask` names a pattern of `_mask`. `mask_axes` ends "bhqk", with 1 for each axis that is broadcast. With `lowest`
    an additive mask hides keys by its lowest finite value, as transformers does, rather than by -inf.
    """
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
    attn_mask = None
    if mask:
        full = zip((*query.shape[:3], key.shape[2]), mask_axes.rjust(4, "1"), strict=True)
        sizes = [1 if axis == "1" else size for size, axis in full]
        attn_mask = _mask(draw, mask, sizes, mask_dtype, torch.finfo(mask_dtype).min if lowest else -torch.inf)
        attn_mask = attn_mask.view(sizes[4 - len(mask_axes) :])
        attn_mask = attn_mask.mT.contiguous().mT if draw.layout == "transposed" else attn_mask
    return Forward(
        query=query,
        key=key,
        value=value,
        attn_mask=attn_mask,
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


def _cached(
    batch: int, length: int, keys: int, heads: int, key_heads: int, dim: int, note: str, **options: Any
) -> Case:
    """A step of generation. Caches are [B, H, S, D] in memory."""
    case = _timed(batch, length, heads, key_heads, dim, f"cache{keys} {note}".strip(), key_length=keys, right=-1)
    return dataclasses.replace(case, params={**case.params, **options}, layout="dense")


def _family(prefix: str, **shared: Any) -> Callable[..., Case]:
    def case(name: str, layout: str = "dense", frozen: tuple[str, ...] = (), **params: Any) -> Case:
        return Case(
            f"{prefix} {name}", "parity", {"length": range(130, 700), "heads": 8} | shared | params, layout, frozen
        )

    return case


def _parity(dim: int, odd_dim: int) -> list[Case]:
    f16, bf16, f32 = torch.float16, torch.bfloat16, torch.float32
    size = range(130, 700)
    few, many = range(3, 120), range(300, 900)
    case = _family(f"d{dim}", dim=dim)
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


def _widest() -> list[Case]:
    kept = ("causal", "full", "more queries", "window", "sinks and lse", "sequences", "frozen keys")
    case = _family("d512", dim=512)
    return [each for each in _parity(512, 512) if each.name.removeprefix("d512 ") in kept] + [
        case("narrower, float16", "ragged", dim=320, value_dim=264, dtype=torch.float16, softcap=5.0)
    ]


def _masks() -> list[Case]:
    """Masks whose rows start on 16 bytes are read in another way, so some lengths are even eighths and some odd."""
    f16, bf16, f32 = torch.float16, torch.bfloat16, torch.float32
    even, odd = range(304, 900, 8), range(301, 900, 2)
    case = _family("mask", mask="blocks", right=-1, key_length=odd)
    additive = functools.partial(case, mask_dtype=bf16)
    return [
        case("blocks", "swapped"),
        case("per head, causal", mask_axes="bhqk", right=0, key_length=even),
        case("transposed", "transposed", mask_axes="qk", dim=64),
        case("of keys", mask="padding", mask_axes="b11k", batch=3),
        case("of queries", mask_axes="hq1", dim=64),
        case("of one value", mask="padding", mask_axes="1", length=range(20, 60), dim=64),
        case("over many tiles", length=range(20, 60), key_length=range(17001, 18000, 2), batch=1, dim=64),
        case("d512", dim=512),
        additive("additive", mask_axes="hqk", key_length=even),
        additive("additive, of keys", mask_axes="b11k", dim=64),
        additive("lowest values", mask="causal padding", lowest=True, length=520, key_length=None, return_lse=True),
        additive("additive, frozen query", frozen=("query",), lowest=True, dim=64, softcap=9.0),
        additive("float32", mask_dtype=f32, dtype=f16, dim=256, key_length=even, softcap=5.0),
        case("window, sinks and lse", left=range(50, 300), right=0, bottom_right=True, sinks=f32, return_lse=True),
        case("documents", documents=torch.int64, key_length=None, length=range(700, 1400), dim=64),
    ]


def _decoding() -> list[Case]:
    f16, bf16, f32 = torch.float16, torch.bfloat16, torch.float32
    case = _family("decode", length=1, key_length=range(1024, 5000), right=-1)
    causal = functools.partial(case, length=range(2, 5), right=0, bottom_right=True)
    return [
        case("one query"),
        case("short cache", "swapped", key_length=range(2, 200)),
        case("long cache", key_length=range(33000, 40000), batch=1, heads=4, key_heads=1),
        case("large batch", key_length=range(20, 100), batch=300),
        case("top left", "misaligned", length=range(2, 5), right=0),
        case("odd sizes", "ragged", dim=80, value_dim=31, heads=9, key_heads=3, dtype=f16),
        case("d512", dim=512),
        case("very negative scores", score_shift=-120.0),
        causal("causal", "sliced"),
        causal("many rows", length=range(9, 17), heads=16, dim=64),
        causal("window, sinks and lse", left=range(1, 900), sinks=f32, return_lse=True),
        case("padding", mask="padding", mask_axes="b11k", batch=5),
        causal("mask per head", mask="blocks", mask_axes="bhqk"),
        causal("additive mask, softcap", mask="blocks", mask_dtype=f32, dtype=f16, softcap=5.0, dim=256),
        causal("lowest values", mask="blocks", mask_dtype=bf16, lowest=True, return_lse=True),
    ]


def cases() -> list[Case]:
    f32 = torch.float32
    padding: dict[str, Any] = {"mask": "padding", "mask_axes": "b11k"}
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
        _timed(2, 4096, 8, 2, 512, "causal"),
        _timed(2, 4096, 8, 2, 512, "window1024", left=1023),
        _timed(4, 2048, 32, 8, 128, "causal padding as a mask", right=-1, mask="causal padding"),
        _timed(4, 2048, 16, 16, 64, "bias", right=-1, mask="bias", mask_axes="hqk", mask_dtype=torch.bfloat16),
        _timed(4, 2048, 8, 4, 256, "causal softcap padding", softcap=50.0, **padding),
        _cached(1, 1, 32768, 32, 8, 128, ""),
        _cached(16, 1, 4096, 32, 8, 128, ""),
        _cached(16, 1, 4096, 32, 8, 128, "padding", **padding),
        _cached(8, 4, 8192, 64, 8, 64, "causal sinks", right=0, bottom_right=True, sinks=f32),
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
    every = timed + _parity(64, 31) + _parity(128, 80) + _parity(256, 136) + special
    every += _widest() + _masks() + _decoding() + common
    faint = [f"d{dim} {name}" for dim in (64, 128, 256, 512) for name in ("causal", "window")]
    faint += ["mask additive", "mask documents", "decode long cache", "decode padding"]
    every += [case.fainter("value") for case in every if case.name in faint]
    return [case if case.params.get("return_lse") else dataclasses.replace(case, graded=(0,)) for case in every]
