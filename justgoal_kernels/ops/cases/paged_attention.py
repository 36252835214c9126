"""The cases of `paged_attention`."""

from typing import Any

import torch

from ...runtime.specs.cases import Case
from ._paged import EDGES, family, far_cases, ragged, sequence_cases, timed_decode


def _timed() -> list[Case]:
    llama: dict[str, Any] = {"heads": 32, "key_heads": 8}
    rows = [(*row, page) for row in ((1, 173), (16, 2841), (64, 58134)) for page in (1, 64)] + [(128, 262144, 64)]
    drafts = {"lengths": ragged(16, 32001), "queries": (4,) * 16, "capacity": 4096}
    prompts = {"lengths": ragged(4, 4001), "queries": ragged(4, 4001), "capacity": 2048}
    long_prompts = {"lengths": ragged(4, 16001), "queries": ragged(4, 16001), "capacity": 8192}
    return [
        *(timed_decode(*row, "h32/8 d128", **llama) for row in rows),
        Case("b16 4 queries each, 32001 keys ragged h32/8 d128 page16", "timed", llama | drafts),
        Case("b4 prefill of 4001 ragged h32/8 d128 page16", "timed", llama | prompts),
        Case("b4 prefill of 16001 ragged h32/8 d128 page16", "timed", llama | long_prompts),
    ]


def cases() -> list[Case]:
    f16, bf16, f32 = torch.float16, torch.bfloat16, torch.float32
    decode, general = family("decode"), family("general", queries=5)
    some: dict[str, Any] = {"batch": 7, "length": range(300, 900)}
    edges: dict[str, Any] = {"lengths": EDGES}
    prompts: dict[str, Any] = {"lengths": (300, 5, 0, 3, 700, 64, 9), "queries": (300, 1, 0, 7, 130, 64, 0), "tail": 3}
    many: dict[str, Any] = {"lengths": (*EDGES * 3, 1500), "queries": (*EDGES[:-1], 7) * 3 + (300,), "capacity": 4096}
    return [
        *_timed(),
        *sequence_cases(decode, "value_cache", heads=1, key_heads=1, dim=64),
        decode("groups of 1", heads=5, key_heads=5, **some),
        decode("groups of 7", heads=28, key_heads=4, page_size=1, **some),
        decode("groups of 16, d64", heads=48, key_heads=3, dim=64, dtype=f16, **some),
        decode("groups of 71", heads=71, key_heads=1, dim=64, **some),
        decode("window and sinks", heads=64, key_heads=8, dim=64, left=127, sinks=bf16, **edges),
        decode("long window", left=1000, lengths=(5000, 1001, 1002, 30), page_size=64, sinks=f32),
        decode("window of 0", left=0, page_size=1, **edges),
        decode("softcap", softcap=5.0, left=99, page_size=7, **some),
        *far_cases(decode, lengths=(500, 300, 200, 400)),
        *sequence_cases(general, "value_cache", heads=1, key_heads=1, dim=64, queries=2),
        general("prefill", heads=9, key_heads=3, **prompts),
        general("prefill with all options", dim=64, left=40, softcap=5.0, sinks=f32, max_q=512, **prompts),
        general("long prefill", heads=64, key_heads=8, left=700, sinks=bf16, tail=3, **many),
        general("prefill d256", heads=2, key_heads=2, dim=256, dtype=f16, page_size=1, **prompts),
        general("d80", dim=80, heads=40, key_heads=1, queries=None, **some),
        general("d31", dim=31, left=70, **some),
        general("d512", dim=512, queries=None, sinks=bf16, **edges),
        *far_cases(general, dim=96, queries=None, lengths=(500, 300, 200, 400)),
    ]
