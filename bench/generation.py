"""Attention during generation, by the wall clock, so that the host's cost counts.

Each token calls attention once per layer, on a contiguous cache that is one key longer than the last. No length is
met twice, so whatever a contender does for a new shape is part of its time.
"""

import argparse
import contextlib
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import justgoal_kernels as jg
from justgoal_kernels.cli import positive, run_command
from justgoal_kernels.console import table
from justgoal_kernels.gate.stages import require_gpu

HEADS, KEY_HEADS, DIM = 32, 8, 128
CACHES = 4  # that the layers take in turn, so that long ones do not stay in L2
WARM_UP = 2  # tokens
Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


class Workload(NamedTuple):
    batch: int
    prompt: int
    padded: bool = False


WORKLOADS = [Workload(1, 300), Workload(1, 32800), Workload(16, 4100), Workload(4, 300, True), Workload(16, 4100, True)]


def _jg(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Any:
    return jg.attention(query, key, value, mask, enable_gqa=True)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """As transformers calls it: no fused kernel of torch's own takes both groups and a mask."""
    if mask is not None:
        key, value = (t.repeat_interleave(HEADS // KEY_HEADS, 1) for t in (key, value))
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=mask is None)


CONTENDERS: dict[str, tuple[Attend, Callable[[], Any]]] = {
    "jg": (_jg, contextlib.nullcontext),
    "sdpa": (_sdpa, contextlib.nullcontext),
    "sdpa without cuDNN": (_sdpa, lambda: sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])),
}


@torch.no_grad()
def _measure(work: Workload, layers: int, tokens: int, seconds: float) -> list[float]:
    """Each contender's mean microseconds per call. A slow one stops after `seconds`."""
    query = torch.randn(work.batch, HEADS, 1, DIM, device="cuda", dtype=torch.bfloat16)
    size = work.batch * KEY_HEADS * DIM
    pools = torch.randn(CACHES, 2, size * (work.prompt + WARM_UP + tokens), device="cuda", dtype=query.dtype)
    padding = torch.arange(work.batch, device="cuda")[:, None, None, None] * work.prompt // (2 * work.batch)

    def token(attend: Attend, length: int) -> tuple[float, Tensor]:
        caches = [[pool[: size * length].view(work.batch, KEY_HEADS, length, DIM) for pool in pair] for pair in pools]
        mask = torch.arange(length, device="cuda") >= padding if work.padded else None
        torch.cuda.synchronize()
        began = time.perf_counter()
        for layer in range(layers):
            key, value = caches[layer % CACHES]
            output = attend(query, key, value, mask)
        torch.cuda.synchronize()
        return time.perf_counter() - began, output

    means, outputs = [], []
    for attend, context in CONTENDERS.values():
        with context():
            outputs.append([token(attend, work.prompt + step)[1] for step in range(WARM_UP)][-1])
            times: list[float] = []
            while len(times) < tokens and sum(times) < seconds:
                times.append(token(attend, work.prompt + WARM_UP + len(times))[0])
        torch.testing.assert_close(outputs[-1], outputs[0], atol=0.01, rtol=0.05)
        means.append(sum(times) / len(times) / layers * 1e6)
    return means


def _main(options: argparse.Namespace) -> None:
    print(
        f"{require_gpu().name}, torch {torch.__version__}; {HEADS}/{KEY_HEADS} heads of {DIM}, {options.layers} layers"
    )
    rows = []
    for work in WORKLOADS:
        name = f"batch {work.batch}, from {work.prompt:,} keys" + (", padded" if work.padded else "")
        rows.append([name, *(f"{us:,.1f}" for us in _measure(work, options.layers, options.tokens, 0.3))])
    print(table(["microseconds per call", *CONTENDERS], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.generation", description=__doc__)
    parser.add_argument("--layers", type=positive, default=32, help="calls for each length")
    parser.add_argument("--tokens", type=positive, default=64, help="lengths to time")
    parser.set_defaults(run=_main)
    sys.exit(run_command(parser, None))
