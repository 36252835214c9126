"""Times the FP8 ops beside our bfloat16 ones and torchao's recipes, and frozen experts beside the card's limits."""

import argparse
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import justgoal_kernels as jg
from justgoal_kernels.cli import run_command
from justgoal_kernels.console import log, table
from justgoal_kernels.gate.timing import Contender, interleave, round_to

from . import rows, stored

ROUNDS = 25
SERVING_TOKENS = (1, 901, 14107)
Step = Callable[[], Sequence[Tensor]]  # gives the output, and then any gradients
Row = dict[str, Any]


def _normal(*shape: int, std: float = 1.0) -> Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(0, std).requires_grad_()


def _weight(*shape: int) -> Tensor:
    return _normal(*shape, std=shape[-1] ** -0.5)


def _step(function: Callable[..., Tensor], leaves: Sequence[Tensor], grad: Tensor) -> Step:
    def step() -> Sequence[Tensor]:
        output = function(*leaves)
        return [output.detach(), *torch.autograd.grad(output, leaves, grad)]

    return step


def _torchao(recipe: str, leaves: Sequence[Tensor], grad: Tensor) -> Step:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    layers = nn.ModuleList(nn.Linear(weight.shape[1], len(weight), bias=False, device="meta") for weight in leaves[1:])
    for layer, weight in zip(layers, leaves[1:], strict=True):
        layer.weight = nn.Parameter(weight.detach())
    gate, up, down = convert_to_float8_training(layers, config=Float8LinearConfig.from_recipe_name(recipe))
    compiled = torch.compile(lambda x: down(F.silu(gate(x)) * up(x)), dynamic=False)
    return _step(lambda x, *_: compiled(x), [leaves[0], gate.weight, up.weight, down.weight], grad)


def _excerpts(step: Step) -> tuple[list[Tensor], int]:
    """Of its results, with its peak memory in MiB."""
    torch.cuda.reset_peak_memory_stats()
    before, results = torch.cuda.memory_allocated(), step()
    peak = round((torch.cuda.max_memory_allocated() - before) / 2**20)
    return [each.flatten()[:: 1 + each.numel() // 2**22 * 2].float() for each in results], peak


def _training(steps: Mapping[str, Callable[[], Step]], seconds: float) -> Row:
    """Errors are against the results in bfloat16, which come first."""
    results: dict[str, Any] = {}
    contenders, failed, truths = {}, {}, list[Tensor]()
    for name, make in steps.items():
        try:
            (step := make())()
        except Exception as error:
            if name.startswith("jg"):
                raise
            failed[name] = rows.failure(error)
            continue
        values, peak = _excerpts(step)
        truths = truths or values
        errors = [round_to(float((a - b).norm() / b.norm()), 3) for a, b in zip(values, truths, strict=True)]
        results[name], contenders[name] = {"errors": errors, "mib": peak}, Contender(lambda _, step=step: step())  # type: ignore[misc]
    for name, timing in interleave(contenders, ROUNDS, seconds).items():
        results[name] |= timing._asdict()
    return {"results": results, "failed": failed}


def _ours(function: Callable[..., Tensor], leaves: Sequence[Tensor], grad: Tensor) -> dict[str, Callable[[], Step]]:
    forms: dict[str, Any] = {"jg bf16": function, "jg fp8": functools.partial(function, precision="fp8")}
    return {name: functools.partial(_step, each, leaves, grad) for name, each in forms.items()}


def _mlp(tokens: int, hidden: int, inner: int, options: argparse.Namespace) -> Row:
    leaves = [_normal(tokens, hidden), _weight(inner, hidden), _weight(inner, hidden), _weight(hidden, inner)]
    grad = _normal(tokens, hidden).detach()
    recipes = [recipe for recipe in ("tensorwise", "rowwise") if recipe not in options.skip]
    peers = {f"torchao {recipe}": functools.partial(_torchao, recipe, leaves, grad) for recipe in recipes}
    return _training(_ours(jg.gated_mlp, leaves, grad) | peers, options.seconds)


def _experts(tokens: int, hidden: int, inner: int, experts: int, top: int, options: argparse.Namespace) -> Row:
    index = torch.randn(tokens, experts, device="cuda").topk(top).indices
    weights = _weight(experts, 2 * inner, hidden), _weight(experts, hidden, inner)
    leaves = [_normal(tokens, hidden), *weights, _normal(tokens, top, std=1 / top)]

    def moe(x: Tensor, gate_up: Tensor, down: Tensor, shares: Tensor, **keywords: Any) -> Tensor:
        return jg.moe(x, gate_up, down, index, shares, **keywords)

    return _training(_ours(moe, leaves, _normal(tokens, hidden).detach()), options.seconds)


@functools.cache
def _ceilings() -> dict[str, float]:
    """A plain copy, and cuBLAS's FP8 product with one scale for each operand."""
    matrix, one = _normal(8192, 8192).detach().to(torch.float8_e4m3fn), torch.ones((), device="cuda")
    whole = F.ScalingType.TensorWise
    product = Contender(lambda _: F.scaled_mm(matrix, matrix.T, one, whole, one, whole, output_dtype=torch.bfloat16))
    return rows.ceilings() | {"flops_per_second": round_to(2e6 * 8192**3 / interleave({"": product}, 15)[""].us, 4)}


def serving_row(tokens: int, seconds: float) -> Row:
    """DeepSeek-V3's experts on one of eight ranks: the top 8 of 256, of which 32 are here."""
    hidden, inner, local = 7168, 2048, 32
    weights = [jg.quantize_fp8(_weight(local, *shape)) for shape in ((2 * inner, hidden), (hidden, inner))]
    while (chosen := (index := torch.randn(tokens, 256, device="cuda").topk(8).indices) < local).sum() != tokens:
        pass  # until this rank has its mean share of the pairs
    x, shares = _normal(tokens, hidden).detach(), _normal(tokens, 8).detach()
    contender = Contender(lambda _: jg.moe(x, weights[0], weights[1], index, shares))
    contender.run(None)
    size, ceilings = 3 * hidden * inner, _ceilings()
    moved, flops = len(index[chosen].unique()) * size + 2 * x.nbytes, 2 * tokens * size
    limit = 1e6 * max(moved / ceilings["bytes_per_second"], flops / ceilings["flops_per_second"])
    return interleave({"": contender}, ROUNDS, seconds)[""]._asdict() | {"limit_us": round_to(limit, 4)}


def _serving(tokens: int, options: argparse.Namespace) -> Row:
    return serving_row(tokens, options.seconds)


ROWS: dict[str, Callable[[argparse.Namespace], Row]] = {
    "mlp t16384 h4096 i14336": functools.partial(_mlp, 16384, 4096, 14336),
    "mlp t16384 h1024 i3072": functools.partial(_mlp, 16384, 1024, 3072),
    "moe t16384 h2048 i768 e128 k8": functools.partial(_experts, 16384, 2048, 768, 128, 8),
    **{f"serving t{tokens}": functools.partial(_serving, tokens) for tokens in SERVING_TOKENS},
}


def markdown(run: Mapping[str, Any]) -> str:
    machine, training, serving = run["machine"], [], []
    for case, row in run["rows"].items():
        if "limit_us" in row:
            serving.append([case, f"{row['us']:,.0f}", f"{row['limit_us']:,.0f}", f"{row['limit_us'] / row['us']:.0%}"])
            continue
        for name, each in row["results"].items():
            ratio, errors = each["us"] / row["results"]["jg fp8"]["us"], " ".join(f"{e:.3f}" for e in each["errors"])
            training.append([case, name, f"{each['us']:,.0f}", f"{ratio:.2f}x", f"{each['mib']:,}", errors])
        training += [[case, name, "failed", "", "", why] for name, why in row["failed"].items()]
    parts = [f"{machine['gpu']}, torch {machine['torch']}, Triton {machine['triton']}."]
    if training:
        header = ["case", "contender", "forward + backward, us", "jg fp8 against it", "peak MiB"]
        parts.append(table([*header, "errors of the output and each gradient, against bf16"], training))
    if serving:
        rates = run["ceilings"]["bytes_per_second"] / 1e12, run["ceilings"]["flops_per_second"] / 1e12
        parts.append(f"Measured ceilings: {rates[0]:.2f} TB/s, and {rates[1]:,.0f} TFLOP/s in FP8.")
        parts.append(table(["case", "forward, us", "limit by bytes or FLOPs, us", "share"], serving))
    return "\n\n".join(parts) + "\n"


def _run(options: argparse.Namespace) -> None:
    run: dict[str, Any] = stored.new_run() | {"ceilings": _ceilings(), "rows": {}}
    for case in (case for case in ROWS if case.split()[0] in options.rows):
        torch.manual_seed(0)
        with jg.strict():
            run["rows"][case] = ROWS[case](options)
        torch.cuda.empty_cache()
        log.info("%s: %s", case, run["rows"][case])
        stored.save(options.out, run)
    stored.publish(options.out, markdown(run))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.fp8_ops", description=__doc__)
    kinds = ["mlp", "moe", "serving"]
    parser.add_argument("--rows", nargs="+", choices=kinds, default=kinds, help="default: all")
    parser.add_argument(
        "--skip", action="append", default=[], choices=["tensorwise", "rowwise"], help="a recipe of torchao's"
    )
    parser.add_argument("--seconds", type=float, default=0.5, help="of timing for each contender; default: 0.5")
    stored.add_out(parser, "fp8-ops")
    parser.set_defaults(run=_run)
    return run_command(parser, argv)


if __name__ == "__main__":
    sys.exit(main())
