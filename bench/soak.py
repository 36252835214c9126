"""Trains a model on real text with changing lengths, patched and not, and checks that nothing drifts."""

import argparse
import contextlib
import ctypes
import gc
import itertools
import math
import os
import random
import statistics
import sys
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import justgoal_kernels as jg
from justgoal_kernels.cli import positive, run_command
from justgoal_kernels.console import progress_bar, table
from justgoal_kernels.demo import data
from justgoal_kernels.integrations.graphs.capture import pooled_bytes
from justgoal_kernels.integrations.graphs.stacks import State
from justgoal_kernels.runtime.compilers import cache
from justgoal_kernels.runtime.errors import UsageError

from . import stored
from .models import MODELS, Row, model_of, tiny

WINDOWS = 20  # the first is the warm-up
LOSS_GAPS = {None: 0.02, "fp8": 0.01}  # by precision
GROWTH_MIB = {"host_mib": 32, "device_mib": 1}  # over the second half, by which the table of plans is full
COLUMNS = ("binaries", "sizes", "captures", *GROWTH_MIB, "reserved_mib")
MIB = 2**20


def batches(row: Row, steps: int, device: str) -> Iterator[dict[str, Tensor]]:
    """Whole rows, padded ones and packed ones in turn, each of a random length."""
    lengths = random.Random(0)
    for step, (tokens, _, ids) in enumerate(zip(*data.batches(steps, row.batch, row.length), strict=True)):
        length = lengths.randint(max(row.length // 64, 4), row.length)
        tokens, ids, places = tokens[:, :length], ids[:, :length], torch.arange(length)
        inputs = {"input_ids": tokens, "labels": tokens}
        if step % 3 == 1:
            mask = places < torch.tensor([[lengths.randint(2, length - 1)] for _ in tokens])
            inputs |= {"attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}
        elif step % 3 == 2 and not row.recurrent:  # unpatched, those layers would not keep documents apart
            positions = places - (places * (ids != ids.roll(1, 1))).cummax(1).values
            inputs |= {"position_ids": positions, "labels": tokens.masked_fill(positions == 0, -100)}
        yield {name: tensor.to(device) for name, tensor in inputs.items()}


def _memory(device: str) -> dict[str, float]:
    """What is held between two steps, without what the allocators would give back."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    allocated, reserved = (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) if device == "cuda" else (0, 0)
    pooled = pooled_bytes()
    return {"host_mib": resident / MIB, "device_mib": (allocated + pooled) / MIB, "reserved_mib": reserved / MIB}


@contextlib.contextmanager
def _captures() -> Iterator[list[Hashable]]:
    """Gives a list, which gets the size and the kind of batch of each stack of graphs that is captured."""
    sizes, keep = list[Hashable](), State.keep

    def counted(state: State, key: Hashable, stack: Any) -> None:
        sizes.append(key)
        keep(state, key, stack)

    with mock.patch.object(State, "keep", counted):
        yield sizes


def train(row: Row, contender: str, device: str, steps: int, precision: str | None = None) -> list[dict[str, Any]]:
    """For each window: its mean loss, the binaries that have run and the graphs so far, and the memory at its end."""
    model, binaries, fetch = model_of(row, contender, device), set(), cache.fetch
    if contender == "jg":
        report = jg.patch(model, precision=precision, fp8_min_size=0 if precision else None)
        if precision and "fp8_linear" not in report.swapped:
            raise UsageError(f"no layer would run in FP8.\n{report}")
    optimizer = (jg.optim if contender == "jg" else torch.optim).AdamW(model.parameters(), 3e-4, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(WINDOWS * (step + 1) / steps, 1.0))

    def counted(key: str, build: Any) -> cache.Binary:
        binaries.add(key)
        return fetch(key, build)

    windows, losses = [], []
    with (
        mock.patch.object(cache, "fetch", counted),
        _captures() as sizes,
        progress_bar(contender, steps, "step") as bar,
    ):
        for inputs in batches(row, steps, device):
            loss = model(**inputs).loss
            loss.backward()
            for act in (optimizer.step, schedule.step, optimizer.zero_grad):
                act()
            losses.append(loss.detach())
            bar.update()
            if len(losses) == steps // WINDOWS:
                counts = {"binaries": len(binaries), "captures": len(sizes), "sizes": len(set(sizes))}
                mean, losses = statistics.fmean(torch.stack(losses).tolist()), []
                windows.append({"loss": mean, **counts, **_memory(device)})
    return windows


def _baseline(run: Mapping[str, Any]) -> tuple[str, Any]:
    """A run in FP8 is held against a patched one in bfloat16, so that nothing else differs."""
    return ("in bfloat16", run["jg-bfloat16"]) if run.get("precision") else ("unpatched", run["eager"])


def faults(run: Mapping[str, Any]) -> list[str]:
    ours, (title, baseline), found = run["jg"], _baseline(run), []
    for index, (own, theirs) in enumerate(zip(ours, baseline, strict=True), 1):
        if not math.isclose(own["loss"], theirs["loss"], rel_tol=LOSS_GAPS[run.get("precision")]):
            found.append(f"the loss of window {index} is {own['loss']:.4f}, and {title} {theirs['loss']:.4f}")
    if late := ours[-1]["binaries"] - ours[0]["binaries"]:
        found.append(f"{late} more binaries ran after the warm-up")
    # A size that is new brings its graphs, and their memory.
    later = [(a, b) for a, b in itertools.pairwise(ours[len(ours) // 2 - 1 :]) if a["sizes"] == b["sizes"]]
    if 2 * len(later) < len(ours) - len(ours) // 2:
        found.append("new sizes came in most windows of the second half")
    if again := sum(b["captures"] - a["captures"] for a, b in later):
        found.append(f"graphs were captured {again} more times for sizes that had been seen")
    for name, most in GROWTH_MIB.items():
        if (growth := sum(b[name] - a[name] for a, b in later)) > most:
            found.append(f"the {name.removesuffix('_mib')}'s memory grew by {growth:.0f} MiB in the second half")
    return found


def _main(options: argparse.Namespace) -> int:
    if options.steps % WINDOWS:
        raise UsageError(f"--steps must be a multiple of {WINDOWS}, not {options.steps}")
    machine, row = stored.machine_for_models(options.tiny), MODELS[options.row]
    row = row._replace(sizes=(options.layers, *row.sizes[1:]), length=row.length // 2)
    row, device = tiny(row) if options.tiny else row, "cuda" if machine["gpu"] else "cpu"
    run: dict[str, Any] = {"machine": machine, "row": row._asdict(), "steps": options.steps}
    run["precision"], run["jg"] = options.precision, train(row, "jg", device, options.steps, options.precision)
    if options.precision:
        run["jg-bfloat16"] = train(row, "jg", device, options.steps)
    else:  # cuDNN would plan each new length
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            run["eager"] = train(row, "eager", device, options.steps)
    stored.save(options.out, run)
    title, baseline = _baseline(run)
    rows = [
        [f"{theirs['loss']:.4f}", f"{own['loss']:.4f}", *(f"{own[name]:.0f}" for name in COLUMNS)]
        for own, theirs in zip(run["jg"], baseline, strict=True)
    ]
    print(table([f"loss {title}", "loss", *(name.replace("_mib", " MiB") for name in COLUMNS)], rows))
    print("\n".join(found := faults(run)) or "Nothing drifted.")
    return int(bool(found))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.soak", description=__doc__)
    parser.add_argument("--row", choices=MODELS, default="qwen3", help="a model of bench.training, at half its length")
    parser.add_argument("--layers", type=positive, default=4)
    parser.add_argument("--steps", type=positive, default=2000)
    parser.add_argument(
        "--precision", choices=["fp8"], help="in layers of every size, against a patched run without it"
    )
    parser.add_argument("--out", type=Path, default=Path("build/soak.json"))
    parser.add_argument("--tiny", action="store_true", help="a tiny model, to try the benchmark; needs no GPU")
    parser.set_defaults(run=_main)
    sys.exit(run_command(parser, None))
