"""Seeded draws of shapes that no kernel was tuned on: real models' sizes, with odd batches and lengths."""

import itertools
import math
import random
from collections.abc import Callable
from typing import Any

from justgoal_kernels.gate.samples import Sample
from justgoal_kernels.runtime.specs.cases import Case

# Heads, KV heads and head dimension.
_HEADS = {
    "GPT-2": (12, 12, 64),
    "GPT-2 XL": (25, 25, 64),
    "BERT large": (16, 16, 64),
    "SmolLM2 135M": (9, 3, 64),
    "SmolLM2 360M": (15, 5, 64),
    "Qwen2.5 0.5B": (14, 2, 64),
    "TinyLlama": (32, 4, 64),
    "Llama 3.2 1B": (32, 8, 64),
    "gpt-oss": (64, 8, 64),
    "SigLIP": (16, 16, 72),
    "Qwen2.5-VL's tower": (16, 16, 80),
    "Phi-2": (32, 32, 80),
    "Phi-3 mini": (32, 32, 96),
    "Qwen2.5 1.5B": (12, 2, 128),
    "Qwen2.5 3B": (16, 2, 128),
    "Qwen2.5 7B": (28, 4, 128),
    "Qwen3 0.6B": (16, 8, 128),
    "Qwen3 14B": (40, 8, 128),
    "Qwen3 30B-A3B": (32, 4, 128),
    "Llama 3.2 3B": (24, 8, 128),
    "Llama 2 7B": (32, 32, 128),
    "Yi 34B": (56, 8, 128),
    "Gemma 3 4B": (8, 4, 256),
}
# Hidden size, intermediate size and vocabulary.
_DENSE = {
    "SmolLM2 135M": (576, 1536, 49152),
    "SmolLM2 360M": (960, 2560, 49152),
    "Qwen2.5 0.5B": (896, 4864, 151936),
    "Gemma 3 1B": (1152, 6912, 262144),
    "Qwen2.5 1.5B": (1536, 8960, 151936),
    "TinyLlama": (2048, 5632, 32000),
    "Granite 3 2B": (2048, 8192, 49155),
    "Gemma 2 2B": (2304, 9216, 256000),
    "Qwen3 4B": (2560, 9728, 151936),
    "Phi-3 mini": (3072, 8192, 32064),
    "Qwen2.5 7B": (3584, 18944, 152064),
    "Llama 2 7B": (4096, 11008, 32000),
    "Phi-4": (5120, 17920, 100352),
    "Yi 34B": (7168, 20480, 64000),
}
# Hidden size, intermediate size, experts, and experts for each token.
_EXPERTS = {
    "Granite 3 1B-A400M": (1024, 512, 32, 8),
    "Granite 3 3B-A800M": (1536, 512, 40, 8),
    "OLMoE": (2048, 1024, 64, 8),
    "Qwen1.5 MoE": (2048, 1408, 60, 4),
    "DeepSeek-V2 Lite": (2048, 1408, 64, 6),
    "LFM2 8B-A1B": (2048, 1792, 32, 4),
    "Qwen3 30B-A3B": (2048, 768, 128, 8),
    "ERNIE 4.5 21B-A3B": (2560, 1536, 64, 6),
}
_NORMS = ("rms_norm", "add_rms_norm", "layer_norm")


def _between(draw: random.Random, least: int, most: int) -> int:
    """Log-uniform."""
    return round(math.exp(draw.uniform(math.log(least), math.log(most))))


def _sample(op: str, name: str, params: dict[str, Any], **fields: Any) -> Sample:
    return Sample(op, "forward", Case(name, "timed", params, **fields), 0)


def _attention(draw: random.Random, heads: int, key_heads: int, dim: int) -> Sample:
    length, causal = _between(draw, 300, 12000), draw.random() < 0.75
    batch = max(draw.randint(4000, 16000) // length, 1)
    sizes = {"batch": batch, "length": length, "heads": heads, "key_heads": key_heads, "dim": dim}
    name = f"b{batch} s{length} h{heads}/{key_heads} d{dim} {'causal' if causal else 'full'}"
    return _sample("attention", name, sizes | {"right": 0 if causal else -1}, layout="swapped", graded=(0,))


def _norm(draw: random.Random, hidden: int, *_: int) -> Sample:
    rows = _between(draw, 2000, 32000)
    return _sample(draw.choice(_NORMS), f"{rows}x{hidden}", {"rows": rows, "width": hidden})


def _mlp(draw: random.Random, hidden: int, inner: int, _: int) -> Sample:
    tokens = _between(draw, 1000, 12000)
    return _sample("gated_mlp", f"t{tokens} h{hidden} i{inner}", {"tokens": tokens, "hidden": hidden, "inner": inner})


def _loss(draw: random.Random, hidden: int, _: int, classes: int) -> Sample:
    sizes = {"tokens": (tokens := _between(draw, 1000, 8000)), "hidden": hidden, "classes": classes}
    return _sample("linear_cross_entropy", f"t{tokens} h{hidden} v{classes}", sizes)


def _experts(draw: random.Random, hidden: int, inner: int, experts: int, top: int) -> Sample:
    tokens = _between(draw, 1000, 16000)
    sizes = {"tokens": tokens, "hidden": hidden, "inner": inner, "experts": experts, "top": top}
    return _sample("moe", f"t{tokens} h{hidden} i{inner} e{experts} k{top}", sizes)


KINDS: dict[str, tuple[Callable[..., Sample], dict[str, Any]]] = {
    "attention": (_attention, _HEADS),
    "norms": (_norm, _DENSE),
    "mlp": (_mlp, _DENSE),
    "loss": (_loss, _DENSE),
    "experts": (_experts, _EXPERTS),
}


def drawn(kind: str, seed: int, count: int) -> list[Sample]:
    """The models take turns, so each is drawn once before any is drawn twice."""
    make, models = KINDS[kind]
    draw = random.Random(f"{kind}/{seed}")
    sizes = itertools.cycle(draw.sample(list(models.values()), len(models)))
    return [make(draw, *next(sizes)) for _ in range(count)]
