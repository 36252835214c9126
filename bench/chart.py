"""Draws the README's chart of whole training steps, from the JSON of bench.sft and bench.training_fp8."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from justgoal_kernels.cli import run_command
from justgoal_kernels.runtime.errors import UsageError

from .step_table import read
from .stored import json_path

UNPATCHED = {"eager": "unpatched", "liger": "Liger"}
TRL_BARS = UNPATCHED | {"compile-free": "torch.compile, padding_free", "jg": "jg.patch"}
FULL_BARS = UNPATCHED | {"compile": "torch.compile", "jg": "jg.patch"}
FP8_BARS = {"compile-torchao": "torch.compile, torchao FP8", "jg-fp8": "jg.patch, FP8"}


def _times(path: Path, row: str, bars: dict[str, str]) -> dict[str, float]:
    """Milliseconds by label, for those of the contenders that were timed."""
    results = read(path)["rows"].get(row, {}).get("results", {})
    if not (times := {label: results[name]["ms"] for name, label in bars.items() if name in results}):
        raise UsageError(f"{path} has no time for the row {row}")
    return times


def _draw(options: argparse.Namespace) -> None:
    from matplotlib.figure import Figure

    panels = {
        "LoRA under TRL's SFTTrainer": _times(options.sft, "llama-8b-lora", TRL_BARS),
        "Full training, 2 x 4096 tokens": _times(options.fp8, "llama-8b", FULL_BARS | FP8_BARS),
    }
    gpus = {read(path)["machine"]["gpu"] for path in (options.sft, options.fp8)}
    if len(gpus) > 1:
        raise UsageError(f"{options.sft} and {options.fp8} were measured on different GPUs")
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    axes = figure.subplots(len(panels), sharex=True, height_ratios=[len(times) for times in panels.values()])
    for panel, (title, times) in zip(axes, panels.items(), strict=True):
        colors = ["tab:blue" if label.startswith("jg") else "silver" for label in times]
        panel.bar_label(panel.barh(list(times), list(times.values()), color=colors), fmt="%.0f", padding=3)
        panel.set_title(title, loc="left")
        panel.invert_yaxis()
        panel.margins(x=0.08)
        panel.spines[["top", "right"]].set_visible(False)
    axes[-1].set_xlabel(f"ms per step of Llama 3 8B, 8 layers; shorter is faster ({gpus.pop()})")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.out, dpi=100)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    parser.add_argument("sft", type=json_path, help="the JSON of bench.sft")
    parser.add_argument("fp8", type=json_path, help="the JSON of bench.training_fp8")
    parser.add_argument("--out", type=Path, default=Path("build/steps.png"))
    parser.set_defaults(run=_draw)
    return run_command(parser, argv)


if __name__ == "__main__":
    sys.exit(main())
