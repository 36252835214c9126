"""The JustGoal paper's ten operators, with its shapes."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from justgoal_kernels.gate.samples import Sample
from justgoal_kernels.ops.cases._paged import ragged, timed_decode
from justgoal_kernels.runtime.specs.cases import Case
from justgoal_kernels.runtime.specs.definition import OPS

from . import delta_rule, fp8_ops
from .peers import CONTESTS
from .peers.attention import cudnn_on_documents
from .peers.contest import Peer


def _libraries(sample: Sample) -> Mapping[str, Peer]:
    """The op's contenders, but for its own fallback."""
    return {name: peer for name, peer in CONTESTS[sample.op].peers.items() if name != "torch"}


class Operator(NamedTuple):
    title: str
    paper: float  # its speed over the fastest open library, on a B200
    rows: Sequence[Sample] = ()  # a sample's `spec` is the direction that is timed
    extra_rows: Sequence[Sample] = ()  # not the paper's shapes, so they count toward no mean
    peers: Callable[[Sample], Mapping[str, Peer]] = _libraries  # "jg" first
    own_rows: Callable[[float], Iterable[dict[str, Any]]] = lambda seconds: ()  # no samples: they time themselves


def _sample(op: str, name: str, params: Mapping[str, Any], spec: str = "forward", layout: str = "dense") -> Sample:
    return Sample(op, spec, Case(name, "timed", params, layout, graded=(0,) if spec == "backward" else ()), 0)


def _attention(spec: str, batch: int, length: int, heads: int, key_heads: int, causal: bool) -> Sample:
    params = {"batch": batch, "length": length, "heads": heads, "key_heads": key_heads, "right": 0 if causal else -1}
    name = f"b{batch} s{length} h{heads}/{key_heads} {'causal' if causal else 'full'}"
    return _sample("attention", name, params, spec, "swapped")


def _decode(op: str, sizes: Sequence[tuple[int, int]], heads_name: str, **heads: int) -> list[Sample]:
    cases = [timed_decode(*size, page_size, heads_name, **heads) for size in sizes for page_size in (1, 64)]
    return [Sample(op, "forward", case, 0) for case in cases]


def _timed(op: str, *names: str) -> list[Sample]:
    """The op's timed cases that have one of these in their names."""
    cases = [case for case in OPS[op].cases if case.kind == "timed" and any(name in case.name for name in names)]
    return [Sample(op, "forward", case, 0) for case in cases]


def _delta(title: str, paper: float, kind: str) -> Operator:
    def peers(sample: Sample) -> Mapping[str, Peer]:
        return {name: peer for name, peer in delta_rule.peers_of(sample).items() if name != delta_rule.GIVEN}

    rows = [sample for sample in delta_rule.ROWS[kind] if kind != "decode" or "h4/8" in sample.case.name]
    return Operator(title, paper, rows, peers=peers)


def _fp8_experts(seconds: float) -> Iterator[dict[str, Any]]:
    """The limit counts only the experts of this rank that get a token, which the op's own measure of work cannot."""
    for tokens in fp8_ops.SERVING_TOKENS:
        row = fp8_ops.serving_row(tokens, seconds)
        yield {"case": f"t{tokens}, 32 of 256 experts", "limit": row["limit_us"], "us": {"jg": row["us"]}, "failed": {}}


_ATTENTION = itertools.product([(8, 4096), (1, 32768)], [(16, 16), (32, 4), (32, 8)], [True, False])
_DOCUMENTS = {"sequences": ragged(13, 32768), "heads": 16, "key_heads": 16}
_LLAMA, _LATENT_SIZES, _LARGE = {"heads": 32, "key_heads": 8}, [(1, 408), (16, 9657), (64, 75145)], [(128, 2**20)]
OPERATORS = {
    "attention": Operator(
        "Attention forward", 0.77, [_attention("forward", *size, *heads, causal) for size, heads, causal in _ATTENTION]
    ),
    "attention-backward": Operator(
        "Attention backward",
        1.14,
        [
            *(_attention("backward", 8, 4096, 16, key_heads, True) for key_heads in (16, 2)),
            _sample("attention", "32768 tokens in 13, h16/16 causal", _DOCUMENTS, "backward"),
        ],
        peers=lambda sample: {**_libraries(sample), "cudnn varlen": cudnn_on_documents},
    ),
    "gqa-decode": Operator(
        "GQA decode",
        1.41,
        _decode("paged_attention", [(1, 173), (16, 2841), (64, 58134)], "h32/8 d128", **_LLAMA),
        _decode("paged_attention", _LARGE, "h32/8 d128", **_LLAMA),
    ),
    "mla-decode": Operator(
        "MLA decode",
        1.90,
        _decode("mla_attention", _LATENT_SIZES, "h16"),
        _decode("mla_attention", _LARGE, "h16") + _decode("mla_attention", _LATENT_SIZES + _LARGE, "h128", heads=128),
    ),
    "mla-prefill": Operator("MLA prefill", 2.05, _timed("mla_attention", "queries")),
    "sparse-decode": Operator(
        "Sparse MLA decode", 1.66, _timed("sparse_mla_attention", "t2 ", "t8 "), _timed("sparse_mla_attention", "t64 ")
    ),
    "delta": _delta("Delta rule forward", 2.34, "forward"),
    "delta-decode": _delta("Delta rule decode", 1.25, "decode"),
    "delta-channels": _delta("Per-channel delta rule forward", 0.99, "per-channel"),
    "fp8-experts": Operator("FP8 experts forward", 1.79, own_rows=_fp8_experts),
}
