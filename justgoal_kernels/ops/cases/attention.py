"""The cases of `attention`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from ...runtime.specs.cases import Case

DOCUMENTS = (137, 2900, 611, 4096, 58, 1500, 1023, 333, 3100, 777, 1849)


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
    padded = functools.partial(case, documents=torch.int64, batch=5, spoiled_padding=True)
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
        # Only float16 shows a sum that is rounded to bfloat16, and a softcap takes another path.
        case("float16 documents", documents=torch.int32, length=range(700, 1400), dtype=f16),
        case("sequences", sequences=7, tail=range(1, 200)),
        case("sequences, full", "sliced", sequences=5, right=-1),
        case("empty sequences", sequences=(0, 1, 0, 1, 200, 3, 150), key_sequences=(0, 3, 0, 5, 70, 0, 400), left=90),
        padded("NaN in padding", "swapped", length=range(1100, 1500)),
        padded("NaN in padding, window and sinks", left=range(100, 300), sinks=f32),
        padded("NaN in padding, frozen keys", frozen=("key", "value"), softcap=5.0),
        case("frozen query", frozen=("query",)),
        case("frozen keys", frozen=("key", "value"), left=range(50, 300)),
    ]


def _widest() -> list[Case]:
    kept = ["causal", "full", "more queries", "float16", "window", "sinks and lse", "sequences"]
    kept += ["NaN in padding", "frozen keys"]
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
    padded = functools.partial(additive, documents=torch.int64, key_length=None, spoiled_padding=True)
    return [
        case("blocks", "swapped"),
        case("per head, causal", mask_axes="bhqk", right=0, key_length=even),
        case("transposed", "transposed", mask_axes="qk", dim=64),
        case("of keys", mask="padding", mask_axes="b11k", batch=3),
        case("of queries", mask_axes="hq1", dim=64),
        case("of one value", mask="padding", mask_axes="1", length=range(20, 60), dim=64),
        case("over many tiles", length=range(20, 60), key_length=range(17001, 18000, 2), batch=1, dim=64),
        case("d512", dim=512),
        case("float16", dtype=f16),
        additive("additive", mask_axes="hqk", key_length=even),
        additive("additive, of keys", mask_axes="b11k", dim=64),
        additive("lowest values", mask="causal padding", lowest=True, length=520, key_length=None, return_lse=True),
        additive("additive, frozen query", frozen=("query",), lowest=True, dim=64, softcap=9.0),
        additive("float32", mask_dtype=f32, dtype=f16, dim=256, key_length=even, softcap=5.0),
        case("window, sinks and lse", left=range(50, 300), right=0, bottom_right=True, sinks=f32, return_lse=True),
        case("documents", documents=torch.int64, key_length=None, length=range(700, 1400), dim=64),
        padded("NaN in padding", batch=5, dim=64, lowest=True, return_lse=True),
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
    underflowing = [f"d{dim} {name}" for dim in (64, 128, 256, 512) for name in ("causal", "window")]
    underflowing += ["mask additive", "mask documents", "decode long cache", "decode padding"]
    every += [case.with_underflow("value") for case in every if case.name in underflowing]
    return [case if case.params.get("return_lse") else dataclasses.replace(case, graded=(0,)) for case in every]
