"""A pretrained model's perplexity on Python's manual, unpatched and with every projection in FP8 or its emulation."""

import argparse
import math
import statistics
import sys
from collections.abc import Sequence
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

import justgoal_kernels as jg
from justgoal_kernels.cli import positive, run_command
from justgoal_kernels.runtime.errors import UsageError

from .stored import machine_for_models

MOST_RISE = 0.03


def _rows(tokenizer: Any, count: int, length: int) -> Tensor:
    """The start of each of the first topics that are long enough."""
    texts = dict.fromkeys(" ".join(text.split()[: 4 * length]) for text in topics.values())
    found = [row[:length] for row in tokenizer(list(texts), verbose=False).input_ids if len(row) >= length][:count]
    if len(found) < count:
        raise UsageError(f"the manual has only {len(found)} topics of {length} tokens, not {count}")
    return torch.tensor(found)


@torch.no_grad()
def _perplexity(model: Any, rows: Tensor) -> float:
    losses = [model(input_ids=each, labels=each, use_cache=False).loss.item() for each in rows[:, None]]
    return math.exp(statistics.fmean(losses))


def _run(options: argparse.Namespace) -> int:
    device, dtype = ("cuda", torch.bfloat16) if machine_for_models(cpu_will_do=True)["gpu"] else ("cpu", torch.float32)
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
    rows = _rows(AutoTokenizer.from_pretrained(options.model), options.rows, options.length).to(device)
    wide = _perplexity(model, rows)
    report = jg.patch(model, precision="fp8", fp8_min_size=0)
    narrow = _perplexity(model, rows)
    if not (layers := report.swapped.get("fp8_linear")):
        raise UsageError(f"no layer ran in FP8.\n{report}")
    print(f"{options.model} on {rows.numel():,} tokens, in {dtype} on the {device}")
    print(
        f"Perplexity {wide:.3f} unpatched, and {narrow:.3f} with {len(layers)} layers in FP8: {narrow / wide - 1:+.1%}"
    )
    return int(not narrow <= wide * (1 + MOST_RISE))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.perplexity", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--rows", type=positive, default=16, help="default: 16")
    parser.add_argument("--length", type=positive, default=512, help="tokens in each row; default: 512")
    parser.set_defaults(run=_run)
    return run_command(parser, argv)


if __name__ == "__main__":
    sys.exit(main())
