"""Times `generate` on transformers models by the wall clock: unpatched, patched with `graphs=False`, and patched."""

import argparse
import copy
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch

import justgoal_kernels as jg
from justgoal_kernels.cli import positive, run_command
from justgoal_kernels.console import log, table
from justgoal_kernels.gate.timing import in_balanced_order

from . import stored, training_steps
from .models import MODELS, Row, model_of, tiny

SHORTEST, LONGEST = 20, 200  # of the prompts
CONTENDERS = ("eager", "jg, graphs=False", "jg")
FIRST = "jg, first call"
ROWS = {name: row for name, row in MODELS.items() if row.batch > 1} | {
    "gemma2": Row("Gemma 2 2B", "gemma2", (26, 2304, 9216, 8, 4, 256, 256000), window=4096, period=2),
    "gpt2": Row("GPT-2", "gpt2", (12, 768, 3072, 12, 12, 64, 50257), length=1024),
}
METHOD = (
    "Milliseconds per new token, by the wall clock around one greedy `generate` on random weights, with prompts of "
    f"{SHORTEST} to {LONGEST} tokens, padded on the left. The first two contenders have met every length in an untimed "
    "call, which also compiles our kernels. jg has made no call before its first, which rehearses the step. Each of "
    "its calls captures anew."
)


def prompts_of(row: Row, count: int, device: str) -> dict[str, torch.Tensor]:
    lengths = torch.linspace(LONGEST, SHORTEST, count, device=device).long()
    mask = (torch.arange(LONGEST, device=device) >= LONGEST - lengths[:, None]).long()
    return {"input_ids": torch.randint(3, row.sizes[-1], mask.shape, device=device) * mask, "attention_mask": mask}


def seconds_of(model: Any, prompts: dict[str, torch.Tensor], tokens: int) -> float:
    began = time.perf_counter()
    options = {"do_sample": False, "use_cache": True, "eos_token_id": None, "pad_token_id": 0}
    model.generate(**prompts, max_new_tokens=tokens, **options).cpu()
    return time.perf_counter() - began


def timed_calls(models: dict[str, Any], prompts: dict[str, Any], tokens: int, rounds: int) -> dict[str, float]:
    """Milliseconds per token: of jg's first call, and of each contender's fastest round."""
    first, times = seconds_of(models["jg"], prompts, tokens), {name: list[float]() for name in models}
    for turn in range(rounds):
        for name in in_balanced_order(list(models), turn):
            times[name].append(seconds_of(models[name], prompts, tokens))
    seconds = {name: min(each) for name, each in times.items()} | {FIRST: first}
    return {name: 1e3 * each / tokens for name, each in seconds.items()}


def measure(row: Row, device: str, count: int, tokens: int, rounds: int) -> dict[str, Any]:
    model = model_of(row._replace(length=LONGEST + tokens), "jg", device).eval()
    models = dict(zip(CONTENDERS, (model, copy.deepcopy(model), copy.deepcopy(model)), strict=True))
    jg.patch(models["jg, graphs=False"], graphs=False)
    report, prompts = jg.patch(models["jg"]), prompts_of(row, count, device)
    for name in CONTENDERS[:2]:
        seconds_of(models[name], prompts, tokens)
    times = timed_calls(models, prompts, tokens, rounds)
    sizes = {"title": row.title, "prompts": count, "tokens": tokens}
    return sizes | {"replayed": "decoding" in report.swapped, "milliseconds_per_token": times}


def _cells(row: dict[str, Any]) -> list[str]:
    times = row["milliseconds_per_token"]
    return [
        row["title"] + ("" if row["replayed"] else ", not replayed"),
        f"{row['prompts']} x {row['tokens']}",
        *(f"{times[name]:.2f}" for name in (*CONTENDERS, FIRST)),
        *(f"{times['eager'] / times[name]:.1f}x" for name in ("jg", FIRST)),
    ]


def page(machine: dict[str, Any], rows: list[dict[str, Any]]) -> str:
    setting = f"{machine['gpu'] or 'CPU'}, torch {machine['torch']}, transformers {machine['transformers']}."
    headings = ["Model", "Prompts x new tokens", *CONTENDERS, FIRST, "jg against eager", "at its first call"]
    return f"# Generation\n\n{setting} {METHOD}\n\n{table(headings, [_cells(row) for row in rows])}\n"


def _run(options: argparse.Namespace) -> None:
    machine, rows = stored.machine_for_models(options.tiny), []
    for name in options.rows:
        row, device = tiny(ROWS[name]) if options.tiny else ROWS[name], "cuda" if machine["gpu"] else "cpu"
        rows.append(measure(row, device, options.prompts, options.tokens, options.rounds))
        training_steps.release()
        log.info(f"measured {row.title}")
        stored.save(options.out, {"machine": machine, "rows": rows})
    stored.publish(options.out, page(machine, rows))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.decoding", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="default: all")
    parser.add_argument("--prompts", type=positive, default=16, help="in the batch; default: 16")
    parser.add_argument("--tokens", type=positive, default=256, help="new tokens in each call; default: 256")
    parser.add_argument("--rounds", type=positive, default=1, help="timed calls of each contender; default: 1")
    stored.add_out(parser, "decoding")
    parser.add_argument("--tiny", action="store_true", help="tiny models, to try the benchmark; needs no GPU")
    parser.set_defaults(run=_run)
    return run_command(parser, argv)


if __name__ == "__main__":
    sys.exit(main())
