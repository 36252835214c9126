"""The FP8 kernels on the gate's cases: in the emulator on small forms of them, and on Hopper through dispatch."""

import dataclasses

import emulator
import pytest
import torch
from support import DEVICE, patch_kernel_file
from test_emulated import EmulatedCard
from test_fp8 import ON_HOPPER, errors

import justgoal_kernels as jg
from justgoal_kernels import launch
from justgoal_kernels.gate.baselines import gradients
from justgoal_kernels.gate.compiling import traced
from justgoal_kernels.gate.parity import Oracle
from justgoal_kernels.gate.samples import Sample
from justgoal_kernels.runtime.compilers.cuda_backend import CudaProgram
from justgoal_kernels.runtime.dispatch.dispatcher import DISPATCHERS
from justgoal_kernels.runtime.plans.interpreter import interpret
from justgoal_kernels.runtime.plans.target import INTERPRETER, INTERPRETING, TARGETS
from justgoal_kernels.runtime.specs.definition import OPS
from justgoal_kernels.runtime.stored.tree import installed

FP8_OPS = [op for op in OPS.values() if "fp8" in op.name and op.functions]  # test_fp8_refresh.py has the other
CASES = [
    pytest.param(op, case, id=f"{op.name} {case.name}") for op in FP8_OPS for case in op.cases if case.kind == "parity"
]
SMALL = {"tokens": 260, "rows": 420, "groups": 3, "experts": 3, "top": 2, "others": 48, "depth": 80}
SMALL |= {"hidden": 144, "inner": 144, "height": 144, "outputs": 272, "width": 272}
on_hopper = ON_HOPPER[1]
interpreted = pytest.mark.skipif(not INTERPRETING, reason="needs TRITON_INTERPRET=1")


def small(case):
    """In float16, for the Triton steps."""
    params = {name: SMALL[name] if isinstance(value, range) else value for name, value in case.params.items()}
    params |= {name: torch.float16 for name, value in params.items() if value is torch.bfloat16}
    params |= {"top": min(params["top"], params["experts"])} if "top" in params else {}
    if isinstance(inner := case.params.get("inner"), range) and inner.step == 128:
        params["inner"] = 128
    return dataclasses.replace(case, params={"dtype": torch.float16} | params)


def in_the_emulator(sample, args, monkeypatch, sm_count=2):
    """The outputs, and each CUDA launch."""
    launched, card = [], EmulatedCard(*INTERPRETER._replace(sm_count=sm_count))
    monkeypatch.setattr(launch, "CudaProgram", lambda *args: launched.append(args) or emulator.emulated(*args))
    monkeypatch.setattr(launch, "target", lambda: card)
    kernel = next(each for each in installed(sample.op, "sm90") if each.evidence["spec"] == sample.spec)
    return interpret(traced(kernel.module, sample, card), sample.definition[1].split(args)[0]), launched


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize(("op", "case"), [each for each in CASES if not each.values[1].underflowing])
def test_a_case_in_the_emulator(op, case, monkeypatch, request):
    """Without `--examples`, only each op's first."""
    if not request.config.option.examples and case is not next(each for each in op.cases if each.kind == "parity"):
        pytest.skip("needs --examples")
    assert len(installed(op.name, "sm90")) == len(op.specs)
    for name, spec in op.specs.items():
        args = (sample := Sample(op.name, name, small(case), 0)).inputs("cpu")
        assert Oracle(spec, args).judge(in_the_emulator(sample, args, monkeypatch)[0])


def plain_backward(op, **params):
    case = small(next(case for case in OPS[op].cases if case.kind == "parity"))
    return Sample(op, "backward", dataclasses.replace(case, params=case.params | params), 0)


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize(
    ("sample", "followers"),
    [(plain_backward("fp8_gated_mlp"), 2), (plain_backward("fp8_grouped_mm", rows=5, groups=12, width=48), 0)],
    ids=["overlapping GEMMs", "more empty groups in a row than the queue has slots"],
)
def test_one_cluster_can_take_every_tile_from_the_queue(sample, followers, monkeypatch):
    patch_kernel_file(monkeypatch, "_shared/gemm/tile_queue.py", LEAST_WORK=0)
    patch_kernel_file(monkeypatch, "_shared/fp8/gemm.py", MANY_TOKENS=0)
    monkeypatch.setattr(emulator, "RESIDENT", 1)
    if "offs" in (args := sample.inputs("cpu"))._fields:
        args.offs[:-1], args.offs[-1] = 5, 5
    outputs, launched = in_the_emulator(sample, args, monkeypatch, sm_count=4)
    assert Oracle(sample.definition[1], args).judge(outputs)
    counters, follow = zip(*(values[-2:] for _, name, _, values, *_ in launched if "gemm" in name), strict=True)
    assert None not in counters and len(set(counters)) == len(counters) and sum(follow) == followers


@pytest.mark.slow
@interpreted
def test_the_gating_gemm_on_ragged_groups_beside_a_weight(monkeypatch):
    """With an odd number of tiles across, short ones, and rows of no expert."""
    patch_kernel_file(monkeypatch, "_shared/gemm/tile_queue.py", LEAST_WORK=0)
    monkeypatch.setattr(emulator, "RESIDENT", 1)
    sample = plain_backward("fp8_moe", hidden=528, inner=384, routing="foreign")._replace(spec="forward")
    outputs, launched = in_the_emulator(sample, args := sample.inputs("cpu"), monkeypatch, sm_count=8)
    assert Oracle(sample.definition[1], args).judge(outputs)
    names, grids = zip(*(each[1:3] for each in launched[-4:-1]), strict=True)
    assert names[:2] == ("fp8_gated_gemm", "fp8_weights") and grids[0] < grids[2]


@pytest.mark.parametrize("op", [op for op in FP8_OPS if op.backward], ids=lambda op: op.name)
def test_a_new_number_of_tokens_compiles_nothing(op):
    def binaries(count):
        params = {**op.cases[0].params, "rows" if "rows" in op.cases[0].params else "tokens": count}
        case, kernels = dataclasses.replace(op.cases[0], params=params), installed(op.name, "sm90")
        traces = [traced(k.module, Sample(op.name, k.evidence["spec"], case, 0), TARGETS["sm90"]) for k in kernels]
        return {each.key for trace in traces for each in trace.programs if isinstance(each, CudaProgram)}

    first = binaries(4096)
    assert first and all(binaries(count) <= first for count in (1, 100, 1025, 20000))


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(("op", "case"), [each for each in CASES if each.values[0].backward])
def test_every_case_from_forward_to_backward(op, case):
    sample = Sample(op.name, "forward", case, 0)
    args, grads = sample.draw(DEVICE)
    trainable, leaves = sample.trainable(args)
    with jg.strict():
        ours = DISPATCHERS[op.name](*op.forward.split(trainable))
    values, truths = (
        [each for each in (*results, *gradients(results, leaves, grads)) if each is not None and each.any()]
        for results in (ours, op.fallback(trainable))
    )
    assert errors(values, [each.double() for each in truths]).max() < (0.025 if op.forward.unquantised else 0.004)


@pytest.mark.gpu
@pytest.mark.large
@on_hopper
def test_offsets_past_2_to_the_31():
    """In the gate and up values and all their copies. A token's results are the same among few tokens."""
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of free GPU memory")
    x = torch.randn(2**18 + 256, 64, device=DEVICE, dtype=torch.bfloat16)
    weights = [
        torch.randn(shape, device=DEVICE).bfloat16().requires_grad_() for shape in [(8192, 64)] * 2 + [(64, 8192)]
    ]
    found = []
    for rows in (x, x[-256:]):
        grad, leaf = torch.zeros_like(rows), rows.detach().requires_grad_()
        grad[-256:] = x[:256]
        with jg.strict():
            output = jg.gated_mlp(leaf, *weights, precision="fp8")
        for_input, *others = torch.autograd.grad(output, [leaf, *weights], grad)
        found.append([output[-256:].detach(), for_input[-256:], *others])
    assert all(map(torch.equal, *found))
