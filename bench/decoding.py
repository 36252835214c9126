"""Times `generate` on transformers models, patched and not, by the wall clock."""

import argparse
import copy
import sys
import time
from collections.abc import Sequence

import torch

import justgoal_kernels as jg
from justgoal_kernels.cli import positive, run_command
from justgoal_kernels.console import log, table
from justgoal_kernels.gate.timing import rotated

from . import training_steps
from .models import MODELS, Row, model_of, tiny
from .step_table import machine_of

BATCH, PROMPT = 2, 80
ROWS = {name: row for name, row in MODELS.items() if row.batch > 1} | {
    "gemma2": Row("Gemma 2 2B", "gemma2", (26, 2304, 9216, 8, 4, 256, 256000), window=4096, period=2),
    "gpt2": Row("GPT-2", "gpt2", (12, 768, 3072, 12, 12, 64, 50257), length=1024),
}


def _measure(row: Row, device: str, tokens: int, rounds: int) -> tuple[float, float]:
    """Milliseconds per token, unpatched and patched, in each one's fastest round."""
    model = model_of(row._replace(length=PROMPT + tokens), "jg", device).eval()
    jg.patch(patched := copy.deepcopy(model))
    models, prompt = {"eager": model, "jg": patched}, torch.randint(3, row.sizes[-1], (BATCH, PROMPT), device=device)
    options = {"max_new_tokens": tokens, "do_sample": False, "use_cache": True, "eos_token_id": None, "pad_token_id": 0}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for turn in range(1 + rounds):  # the first compiles our kernels, and has cuDNN plan each length
        for name in rotated(list(models), turn):
            began = time.perf_counter()
            output = models[name].generate(prompt, attention_mask=torch.ones_like(prompt), **options).cpu()
            seconds[name].append((time.perf_counter() - began) / (output.shape[1] - PROMPT))
    return 1e3 * min(seconds["eager"][1:]), 1e3 * min(seconds["jg"][1:])


def _run(options: argparse.Namespace) -> None:
    machine, body = machine_of(options.tiny), []
    print(f"{machine['gpu'] or 'CPU'}, torch {machine['torch']}, transformers {machine['transformers']}", flush=True)
    for name in options.rows:
        row = tiny(ROWS[name]) if options.tiny else ROWS[name]
        eager, ours = _measure(row, "cuda" if machine["gpu"] else "cpu", options.tokens, options.rounds)
        training_steps.release()
        body.append([row.title, f"{eager:.1f}", f"{ours:.1f}", f"{eager / ours:.2f}x"])
        log.info(", ".join(body[-1]))
    print(table(["ms per token", "eager", "jg", "jg against eager"], body))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.decoding", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="default: all")
    parser.add_argument("--tokens", type=positive, default=12, help="new tokens in each round; default: 12")
    parser.add_argument("--rounds", type=positive, default=4, help="timed rounds; default: 4")
    parser.add_argument("--tiny", action="store_true", help="tiny models, to try the benchmark; needs no GPU")
    parser.set_defaults(run=_run)
    return run_command(parser, argv)


if __name__ == "__main__":
    sys.exit(main())
