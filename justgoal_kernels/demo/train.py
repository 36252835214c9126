"""Runs the demo and prints its report."""

import math
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..console import progress_bar, table
from ..runtime.dispatch.explain import explain_inputs
from ..runtime.dispatch.modes import observed
from ..runtime.plans.target import current_target
from ..runtime.stored.files import write_record
from . import data
from .model import JG, TORCH, Model, Ops, Size

WARM_UP = 3  # steps that are left out of the speed, since kernels compile or load in them


def _step(model: Model, optimizer: torch.optim.Optimizer, batch: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    with torch.autocast(batch[0].device.type, dtype, enabled=batch[0].is_cuda):
        loss = model(*batch, dtype)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def _train(name: str, ops: Ops, size: Size, batches: list[Tensor], dtype: torch.dtype) -> dict[str, Any]:
    device, steps = batches[0].device, len(batches[0])
    on_gpu = device.type == "cuda"
    torch.manual_seed(0)
    with device:
        model = Model(size, ops)
    optimizer = ops.optimizer(list(model.parameters()), lr=5e-4 if on_gpu else 5e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.2 * steps), 1.0) * (0.55 + 0.45 * math.cos(math.pi * step / steps))
    )
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    losses: list[float] = []
    ends = [time.perf_counter()]
    with progress_bar(name, steps, "step") as bar:
        for batch in zip(*batches, strict=True):
            loss = _step(model, optimizer, batch, dtype)
            schedule.step()
            losses.append(loss.item())
            ends.append(time.perf_counter())
            bar.set_postfix(loss=losses[-1], refresh=False)
            bar.update()
    skipped = min(WARM_UP, steps - 1)
    return {
        "losses": [round(loss, 4) for loss in losses],
        "final_loss": statistics.fmean(losses[-max(steps // 10, 1) :]),
        "tokens_per_second": (steps - skipped) * batches[0][0].numel() / (ends[-1] - ends[skipped]),
        "first_step_seconds": ends[1] - ends[0],
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None,
    }


def _kernels(size: Size, batches: list[Tensor], dtype: torch.dtype) -> list[str]:
    """What each op of one layer's training step runs."""
    found: dict[str, str] = {}
    with batches[0].device:
        model = Model(size._replace(layers=1), JG)
    with observed(lambda op, args: found.update({op.name: str(explain_inputs(op, args))})):
        _step(model, JG.optimizer(model.parameters()), [batch[0] for batch in batches], dtype)
    return list(found.values())


def _report(result: dict[str, Any]) -> str:
    theirs, ours = result["torch"], result["jg"]
    steps = len(ours["losses"])
    rows = []
    for step in sorted({1, steps, *range(max(steps // 10, 1), steps, max(steps // 10, 1))}):
        loss = ours["losses"][step - 1]
        bar = "#" * round(6 * min(loss, 8))
        rows.append([f"loss at step {step}", f"{theirs['losses'][step - 1]:.4f}", f"{loss:.4f}", bar])
    gap = abs(ours["final_loss"] / theirs["final_loss"] - 1)
    speed = ours["tokens_per_second"] / theirs["tokens_per_second"]
    measures = [
        ("final loss", "final_loss", ".4f", f"{gap:.2%} apart, over the last tenth of the steps"),
        ("tokens per second", "tokens_per_second", ",.0f", f"{speed:.2f}x"),
        ("first step, s", "first_step_seconds", ".1f", "includes compiling, if the cache is cold"),
        ("peak memory, GiB", "peak_gib", ".2f", ""),
    ]
    on_gpu = result["device"] != "cpu"
    for title, key, form, remark in measures if on_gpu else measures[:1]:
        rows.append([title, format(theirs[key], form), format(ours[key], form), remark])
    ending = result["kernels"] if on_gpu else ["No kernel ran, so there is no speed to compare."]
    return "\n".join(["", table(["", "torch", "jg", ""], rows), "", *ending])


def demo(steps: int | None = None, json_path: str | None = None) -> None:
    if card := current_target():
        roomy = torch.cuda.get_device_properties().total_memory > 20 * 2**30
        size, shape = Size(8, 1024, 8, 2, 2816), (steps or 100, 4 if roomy else 1, 4096)
    else:
        print("No supported GPU here: training a tiny model on the CPU.")
        size, shape = Size(2, 64, 4, 2, 176), (steps or 40, 4, 256)
    device, dtype = ("cuda", torch.bfloat16) if card else ("cpu", torch.float32)
    print(
        f"{size.layers} layers of width {size.width} on {card.name if card else 'the CPU'}: {shape[0]} steps of "
        f"{shape[1]} x {shape[2]} bytes, packed from Python's manual and standard library",
        flush=True,
    )
    batches = [tensor.to(device) for tensor in data.batches(*shape)]
    result: dict[str, Any] = {"format": 1, "device": card.name if card else "cpu"}
    result |= {name: _train(name, ops, size, batches, dtype) for name, ops in (("torch", TORCH), ("jg", JG))}
    result["kernels"] = _kernels(size, batches, dtype)
    print(_report(result))
    if json_path:
        write_record(Path(json_path), result)
