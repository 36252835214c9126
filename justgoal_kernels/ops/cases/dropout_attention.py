"""The cases of `dropout_attention`."""

import dataclasses
from typing import Any

import torch

from ...runtime.specs.cases import Case

_SIZE, _FEW, _MANY = range(130, 700), range(3, 120), range(300, 900)


def _timed(batch: int, length: int, heads: int, key_heads: int, dim: int, note: str, **options: Any) -> Case:
    sizes = {"batch": batch, "length": length, "heads": heads, "key_heads": key_heads, "dim": dim}
    return Case(f"b{batch} s{length} h{heads}/{key_heads} d{dim} {note}", "timed", sizes | options, "swapped")


def _case(name: str, layout: str = "dense", frozen: tuple[str, ...] = (), **params: Any) -> Case:
    return Case(name, "parity", {"length": _SIZE, "heads": 8, "dropout_p": 0.3} | params, layout, frozen)


def _unmasked(dim: int, odd_dim: int) -> list[Case]:
    f16, f32 = torch.float16, torch.float32
    found = [
        _case("causal", length=range(1025, 1200), dropout_p=0.1),
        _case("full", "swapped", right=-1, key_length=_SIZE, key_heads=8, dropout_p=0.5),
        _case("more keys, window", "sliced", bottom_right=True, length=_FEW, key_length=_MANY, left=range(100, 300)),
        _case("more queries", bottom_right=True, length=_MANY, key_length=_FEW, sinks=f32, return_lse=True),
        _case("one query", length=1, key_length=_MANY, right=-1),
        _case("float16, odd sizes", "ragged", dtype=f16, dim=odd_dim, heads=9, key_heads=3, dropout_p=0.9),
        _case("softcap", softcap=5.0),
        _case("NaN in padding", documents=torch.int64, batch=5, spoiled_padding=True, length=range(1100, 1500)),
        _case("frozen query", frozen=("query",)),
        _case("frozen keys", frozen=("key", "value")),
    ]
    return [dataclasses.replace(each, name=f"d{dim} {each.name}", params={"dim": dim, **each.params}) for each in found]


def _masked() -> list[Case]:
    bf16, even, odd = torch.bfloat16, range(304, 900, 8), range(301, 900, 2)
    additive: dict[str, Any] = {"mask_dtype": bf16, "right": -1, "dim": 64}
    return [
        _case("mask blocks", "swapped", mask="blocks", right=-1, key_length=odd),
        _case("mask of keys", mask="padding", mask_axes="b11k", right=-1, batch=3, dim=64, key_heads=8),
        _case("mask additive", mask="blocks", mask_axes="hqk", key_length=even, **additive),
        _case("mask lowest values", mask="causal padding", lowest=True, length=odd, return_lse=True, **additive),
        _case("mask documents", mask="blocks", documents=torch.int32, spoiled_padding=True, dtype=torch.float16),
    ]


def cases() -> list[Case]:
    padding: dict[str, Any] = {"right": -1, "mask": "padding", "mask_axes": "b11k"}
    timed = [
        _timed(16, 1024, 12, 12, 64, "causal"),
        _timed(4, 1024, 25, 25, 64, "causal"),
        _timed(32, 512, 16, 16, 64, "full", right=-1),
        _timed(64, 128, 12, 12, 64, "full", right=-1),
        _timed(8, 1024, 16, 16, 128, "causal"),
        _timed(16, 512, 16, 16, 128, "full", right=-1),
        _timed(2, 2048, 8, 4, 256, "causal"),
        _timed(32, 512, 12, 12, 64, "padding", **padding),
        _timed(64, 128, 16, 16, 64, "padding", **padding),
        _timed(16, 512, 16, 16, 128, "padding", **padding),
    ]
    wide = [_case("d256 causal", dim=256), _case("d320/264 full", dim=320, value_dim=264, right=-1, key_length=_SIZE)]
    special = [
        _case("d96/32", dim=96, value_dim=32, left=70),
        _case("batch 11,000", batch=11000, heads=6, key_heads=6, length=8, dim=64),
    ]
    common = [
        Case(f"d64 {name}", "common", {"dim": 64, "heads": 12, "key_heads": 12} | options)
        for name, options in dict[str, dict[str, Any]](dense={}, documents={"documents": torch.int64}).items()
    ]
    every = timed + _unmasked(64, 31) + _unmasked(128, 80) + wide + special + _masked() + common
    underflowing = ("d64 causal", "d128 causal", "d256 causal", "mask additive")
    every += [case.with_underflow("value") for case in every if case.name in underflowing]
    return [case if case.params.get("return_lse") else dataclasses.replace(case, graded=(0,)) for case in every]
