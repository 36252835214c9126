"""The models and contenders of the training-step table, and the measurement of one of its cells."""

import gc
import importlib
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import justgoal_kernels as jg

from .peers.recurrent import allow_fla_backward, keep_rule_uncompiled

CONTENDERS = ("eager", "liger", "compile", "jg", "jg-compiled")
GIB = 2**30
ROUNDS = 3


class Row(NamedTuple):
    title: str
    family: str
    sizes: tuple[int, int, int, int, int, int, int]  # as in _SIZES
    tied: bool = True
    batch: int = 2
    length: int = 4096
    window: int | None = None
    recurrent: tuple[int, int] | None = None  # the heads of its linear attention, and their dimension
    experts: tuple[int, int] | None = None  # how many there are, and how many a token takes
    period: int = 6  # with a window: every so many layers, one is global


_SIZES = (
    *("num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
)
_QWEN = (28, 1024, 3072, 16, 8, 128, 151936)
ROWS = {
    "qwen3": Row("Qwen3 0.6B", "qwen3", _QWEN),
    "llama-1b": Row("Llama 3.2 1B", "llama", (16, 2048, 8192, 32, 8, 64, 128256)),
    "gemma3": Row("Gemma 3 1B", "gemma3_text", (26, 1152, 6912, 4, 1, 256, 262144), window=512),
    "llama-8b": Row("Llama 3 8B, 8 layers", "llama", (8, 4096, 14336, 32, 8, 128, 128256), tied=False),
    "qwen3.5": Row("Qwen3.5 0.8B", "qwen3_5_text", (24, 1024, 3584, 8, 2, 256, 248320), recurrent=(16, 128)),
    "qwen3-moe": Row(
        "Qwen3 30B-A3B, 4 layers", "qwen3_moe", (4, 2048, 768, 32, 4, 128, 151936), tied=False, experts=(128, 8)
    ),
    "gpt-oss": Row(
        "gpt-oss 20B, 2 layers",
        "gpt_oss",
        (2, 2880, 2880, 64, 8, 64, 201088),
        False,
        window=128,
        experts=(32, 4),
        period=2,
    ),
    "qwen3-long": Row("Qwen3 0.6B, 1 x 32,768 tokens", "qwen3", _QWEN, batch=1, length=32768),
    "qwen3-short": Row("Qwen3 0.6B, 1 x 1024 tokens", "qwen3", _QWEN, batch=1, length=1024),
}


def tiny(row: Row) -> Row:
    return row._replace(
        title=f"{row.title} (tiny)",
        sizes=(2, 64, 128, 4, 2, 16, 256),
        length=32,
        window=row.window and 8,
        recurrent=row.recurrent and (2, 16),
        experts=row.experts and (4, 2),
    )


def model_of(row: Row, contender: str, device: str) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    settings: dict[str, Any] = dict(zip(_SIZES, row.sizes, strict=True))
    if row.experts:  # the families name these in different ways
        names = ("num_experts", "num_local_experts")[row.family == "gpt_oss"], "num_experts_per_tok"
        settings |= dict(zip(names, row.experts, strict=True)) | {"moe_intermediate_size": row.sizes[2]}
    if row.window:  # a shortened model keeps one layer of each kind
        period = min(row.period, row.sizes[0])
        kinds = ["sliding_attention" if (index + 1) % period else "full_attention" for index in range(row.sizes[0])]
        settings |= {"sliding_window": row.window, "layer_types": kinds}
    if row.recurrent:  # every fourth layer has softmax attention
        settings["full_attention_interval"] = min(4, row.sizes[0])
        for kind in ("key", "value"):
            settings[f"linear_num_{kind}_heads"], settings[f"linear_{kind}_head_dim"] = row.recurrent
        if device == "cuda" and not contender.startswith("jg"):  # transformers uses it where it is installed
            allow_fla_backward()
        if contender == "compile":
            keep_rule_uncompiled()
    config = AutoConfig.for_model(
        row.family, tie_word_embeddings=row.tied, max_position_embeddings=row.length, use_cache=False, **settings
    )
    # FlexAttention is torch.compile's best for windows. It has no backward on a CPU.
    attention = "flex_attention" if row.window and contender == "compile" and device == "cuda" else None
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation=attention).train()


def _loss_function(model: Any, contender: str) -> Callable[[Tensor], Tensor]:
    if contender == "liger":
        importlib.import_module("liger_kernel.transformers")._apply_liger_kernel_to_instance(model)
    if contender.startswith("jg") and (report := jg.patch(model)).left:
        raise RuntimeError(f"the patch is incomplete.\n{report}")
    for layer in model.model.layers if "compile" in contender else ():
        layer.compile(dynamic=False)
    if contender != "compile":
        return lambda tokens: model(input_ids=tokens, labels=tokens).loss

    @torch.compile(dynamic=False)
    def head(hidden: Tensor, labels: Tensor) -> Tensor:
        return model.loss_function(model.lm_head(hidden), labels, model.config.vocab_size)

    return lambda tokens: head(model.model(input_ids=tokens).last_hidden_state, tokens)


def _optimizer(model: Any, contender: str) -> Any:
    return (jg.optim if contender.startswith("jg") else torch.optim).AdamW(model.parameters(), 1e-5, fused=True)


def _training(model: Any, row: Row, contender: str, device: str) -> tuple[Callable[[], Tensor], Any]:
    """One step, and the optimizer."""
    loss_of, tokens = (
        _loss_function(model, contender),
        torch.randint(row.sizes[-1], (row.batch, row.length), device=device),
    )
    optimizer = _optimizer(model, contender)

    def step() -> Tensor:
        loss = loss_of(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, optimizer


def release() -> None:
    if torch.cuda.memory_allocated() > GIB / 12:  # more than the workspaces of cuBLAS: a model in a reference cycle
        gc.collect()
    torch.cuda.empty_cache()


def prepare(row: Row, contender: str, device: str) -> None:
    """Fills the compilers' caches from a model of two layers, which leaves room on the GPU for other rows."""
    # These two have no head of their own to compile.
    vocabulary = 256 if contender in ("eager", "jg-compiled") else row.sizes[-1]
    model = model_of(row._replace(sizes=(2, *row.sizes[1:-1], vocabulary)), contender, device)
    _loss_function(model, contender)(torch.randint(vocabulary, (row.batch, row.length), device=device)).backward()
    _optimizer(model.model.norm, contender).step()


def first_step(row: Row, contender: str, device: str) -> float:
    """Seconds, with the compilers' caches empty. The process must have compiled nothing yet."""
    with tempfile.TemporaryDirectory(prefix="jg-cold-") as folder:
        os.environ.update({f"{name}_CACHE_DIR": f"{folder}/{name}" for name in ("JG", "TRITON", "TORCHINDUCTOR")})
        os.environ.pop("TORCHINDUCTOR_COMPILE_THREADS", None)  # it has the machine to itself
        model = model_of(row, contender, device)
        start = time.perf_counter()
        _training(model, row, contender, device)[0]().item()
        return time.perf_counter() - start


def _kernels(step: Callable[[], Tensor]) -> dict[str, tuple[int, float]]:
    """Launches and milliseconds in one step, by the start of the kernel's name."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step().item()
    times: dict[str, list[int]] = {}
    for event in profile.profiler.kineto_results.events():  # `key_averages` takes longer than the timed steps
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            times.setdefault(re.sub(r"void |\w+::|\(anonymous namespace\)::", "", event.name())[:80], []).append(
                event.duration_ns()
            )
    ordered = sorted(times.items(), key=lambda item: -sum(item[1]))
    return {name: (len(each), round(sum(each) / 1e6, 3)) for name, each in ordered}


def measure(row: Row, contender: str, device: str, steps: int, profile: bool = False) -> dict[str, Any]:
    step, optimizer = _training(model_of(row, contender, device), row, contender, device)
    first = step().item()
    step().item()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    rounds, queued = [], []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        loss = step()
        queued.append((time.perf_counter() - start) * 1e3)
        for _ in range(steps - 1):
            loss = step()
        last = loss.item()  # waits for the optimizer too, which is on the same stream
        rounds.append((time.perf_counter() - start) * 1e3 / steps)
    result: dict[str, Any] = {"ms": statistics.median(rounds), "rounds_ms": rounds, "host_ms": min(queued)}
    if device == "cuda":
        state = sum(2 * p.nbytes + sum(t.nbytes for t in each.values()) for p, each in optimizer.state.items())
        peak = torch.cuda.max_memory_allocated()
        result |= {"peak_gib": peak / GIB, "working_gib": (peak - state) / GIB}
        result |= {"kernels": _kernels(step)} if profile else {}
    return result | {"first_loss": first, "last_loss": last}
