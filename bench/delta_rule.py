"""Times the delta rule's decoding and forward on the JustGoal paper's shapes, beside FLA and FlashInfer."""

import argparse
import functools
import importlib
import itertools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import justgoal_kernels as jg
from justgoal_kernels.cli import run_command
from justgoal_kernels.console import log, table
from justgoal_kernels.gate.samples import Sample
from justgoal_kernels.gate.stages import require_gpu
from justgoal_kernels.ops.recurrent.delta_gates import delta_gates, log_decay_of
from justgoal_kernels.runtime.specs.cases import Case
from justgoal_kernels.runtime.specs.definition import OPS

from .peers.contest import Function, Peer
from .peers.recurrent import STEP_PEERS, fla_options, forget_tunings
from .rows import Row

GIVEN = "jg, gates given"


def _forward(name: str, tokens: int, documents: int, **params: Any) -> Sample:
    """The paper gives only the totals, so here each document is longer than the one before."""
    ends = [tokens * index**2 // documents**2 for index in range(documents + 1)]
    params |= {"sequences": [end - start for start, end in itertools.pairwise(ends)], "states": True}
    case = Case(f"{name}, {tokens:,} tokens in {documents}", "timed", params, graded=())
    return Sample("gated_delta_rule", "forward", case, 0)


ROWS = {
    "decode": [Sample("delta_step", "forward", case, 0) for case in OPS["delta_step"].cases if case.kind == "timed"],
    "forward": [_forward("h4/8", *size, heads=8, key_heads=4) for size in ((30, 1), (5709, 2), (8192, 20))],
    "per-channel": [
        _forward(f"h{heads}", 8192, documents, heads=heads, key_heads=heads, channels=True)
        for heads, documents in ((64, 1), (96, 6))
    ],
}


def _logits(a: Any) -> Any:
    """The inputs of `delta_gates` that go with those of the rule."""
    params = {"length": a.g.shape[1], "heads": a.g.shape[2], "dim": a.g.shape[3] if a.g.ndim == 4 else None}
    case = Case("logits", "timed", params | {"parameters": torch.float32})
    return Sample("delta_gates", "forward", case, 0).inputs(a.g.device.type)


def _our_options(a: Any) -> dict[str, Any]:
    return {"initial_state": a.initial_state, "cu_seqlens": a.cu_seqlens, "output_final_state": True, "qk_l2norm": True}


def _ours(a: Any) -> Function:
    g, beta, A_log, dt_bias, _ = _logits(a)
    options: dict[str, Any] = _our_options(a) | {"A_log": A_log, "dt_bias": dt_bias, "sigmoid_beta": True}
    return lambda _: jg.gated_delta_rule(a.q, a.k, a.v, g, beta, **options)


def _ours_with_gates_given(a: Any) -> Function:
    operands: Any = (*a[:3], *delta_gates(*_logits(a)))
    return lambda _: jg.gated_delta_rule(*operands, **_our_options(a))


def _fla(a: Any) -> Function:
    """It gets the same tensor of offsets in every call, so that it plans its chunks only once."""
    library, (g, beta, A_log, dt_bias, _) = importlib.import_module("fla.ops"), _logits(a)
    rule = library.chunk_kda if g.ndim == 4 else library.chunk_gated_delta_rule
    options = fla_options(A_log, dt_bias) | {"initial_state": a.initial_state, "cu_seqlens": a.cu_seqlens.long()}
    forget_tunings()
    return lambda _: rule(*a[:3], g, beta, **options)


def _decay_and_rate(g: Tensor, beta: Tensor, A_log: Tensor, dt_bias: Tensor) -> Tensor:
    """Joined along the batch of one, since two results would compile to two kernels."""
    return torch.cat([log_decay_of(g, A_log, dt_bias).exp(), beta.float().sigmoid()])


def _flashinfer(a: Any, context_parallel: bool) -> Function | None:
    """Its own gates are eager torch ops on Hopper, so it gets them from one compiled kernel, which is timed too."""
    if a.g.ndim == 4:  # its chunked kernels for a decay per channel need Blackwell
        return None
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    (g, beta, A_log, dt_bias, _), gates = _logits(a), torch.compile(_decay_and_rate, dynamic=False)
    options = {
        "initial_state": a.initial_state.mT.contiguous(),
        "output_final_state": True,
        "cu_seqlens": a.cu_seqlens,
        "max_seqlen": int(a.cu_seqlens.diff().max()),
        "use_qk_l2norm_in_kernel": True,
        "use_cp": context_parallel,
    }

    def run(_: Any) -> tuple[Tensor, Tensor]:
        output, state = chunk_gated_delta_rule(a.q[0], a.k[0], a.v[0], *gates(g, beta, A_log, dt_bias), **options)
        return output[None], state.mT

    return run


def peers_of(sample: Sample) -> dict[str, Peer]:
    if sample.op == "delta_step":
        return STEP_PEERS
    return {
        "jg": _ours,
        GIVEN: _ours_with_gates_given,
        "fla": _fla,
        "flashinfer": functools.partial(_flashinfer, context_parallel=False),
        "flashinfer cp": functools.partial(_flashinfer, context_parallel=True),
    }


def _cells(sample: Sample) -> list[str]:
    row = Row(sample, peers_of(sample))
    with jg.strict():
        times = {name: result["us"] for name, result in row.times(0.1).items()}
    for name, why in row.failed.items():
        log.warning("%s failed on %s: %s", name, sample.case.name, why)
    shown = dict.fromkeys(row.failed, "failed") | {name: f"{us:,.1f}" for name, us in times.items()}
    fastest = min((us for name, us in times.items() if name not in ("jg", GIVEN)), default=None)
    return [*(shown.get(name, "") for name in peers_of(sample)), f"{fastest / times['jg']:.2f}x" if fastest else ""]


def _run(options: argparse.Namespace) -> None:
    print(f"{require_gpu().name}, torch {torch.__version__}", flush=True)
    for kind in options.rows:
        with torch.no_grad():
            body = [[sample.case.name, *_cells(sample)] for sample in ROWS[kind]]
        header = [f"{kind}, us", *peers_of(ROWS[kind][0]), "jg against the fastest peer"]
        print(f"\n{table(header, body)}", flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.delta_rule", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="default: all")
    parser.set_defaults(run=_run)
    return run_command(parser, argv)


if __name__ == "__main__":
    sys.exit(main())
