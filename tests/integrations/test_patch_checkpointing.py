"""Non-reentrant checkpointing recomputes only what the backward reads, also where a fused op ends the layer."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from counting import Launches
from families import assert_as_close, assert_same_step, batches, build, steps
from support import DEVICE, HALF, leaf
from torch import nn
from torch.utils.checkpoint import GraphExecGroup, checkpoint, create_selective_checkpoint_contexts

import justgoal_kernels as jg
from justgoal_kernels.integrations.patch.fastpaths.experts import moe
from justgoal_kernels.runtime.dispatch.modes import observed

pytestmark = pytest.mark.kernels
checkpointed = functools.partial(checkpoint, use_reentrant=False)
TOLERANCE = 4 * torch.finfo(HALF).eps


class MLP(nn.Module):
    def __init__(self, bias=False):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(16, 32, bias), nn.Linear(16, 32, bias), nn.Linear(32, 16, bias)

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


def mlps(bias=False):
    """Patched, and unpatched in float32."""
    torch.manual_seed(0)
    exact = copy.deepcopy(patched := MLP(bias).to(DEVICE, HALF)).float()
    jg.patch(patched)
    return patched, exact, leaf(5, 16)


def gradients(output, leaves):
    return dict(enumerate(torch.autograd.grad(output.float().norm(), leaves)))


def recomputed(node):
    """The names of the GEMMs and of our ops that run when the node asks for what it saved."""
    with GraphExecGroup(), Launches() as launches:
        assert node.saved_tensors
    names = [each.name.removesuffix("_forward") for each in launches.seen]
    return [name for name in names if name.endswith("mm") or name in ("gated_mlp", "glu", "moe")]


def test_an_mlp_that_ends_a_layer_recomputes_its_gate_and_up_values_alone():
    (patched, exact, x), ran = mlps(), []
    with jg.strict(), observed(lambda op, _: ran.append(op.name)):
        output = checkpointed(patched, x)
    assert ran == ["gated_mlp"]
    assert recomputed(output.grad_fn.next_functions[1][0]) == ["mm", "mm"]
    truth = gradients(exact(x.float()), [x, *exact.parameters()])
    assert_same_step(gradients(output, [x, *patched.parameters()]), truth, TOLERANCE)


def _selective():
    return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: checkpointed(lambda x: model(x).sin(), x),
        lambda model, x: checkpointed(lambda x: model(model(x)), x),
        lambda model, x: checkpointed(lambda x: model(checkpointed(model, x)), x),
        lambda model, x: checkpointed(model, x, early_stop=False),
        lambda model, x: checkpointed(model, x, context_fn=_selective),
        lambda model, x: checkpointed(lambda x: torch.autograd.grad(model(x).sum(), x, create_graph=True)[0], x),
    ],
    ids=["read after", "twice", "nested", "no early stop", "selective", "gradient inside"],
)
def test_other_checkpoints_give_the_same_gradients(call):
    patched, exact, x = mlps()
    truth = gradients(call(exact, x.float()), [x, *exact.parameters()])
    assert_same_step(gradients(call(patched, x), [x, *patched.parameters()]), truth, TOLERANCE)


@pytest.mark.parametrize("kind", ["biased", "frozen", "lora"])
def test_an_mlp_of_several_nodes_does_not_recompute_its_last_gemm(kind):
    patched, _, x = mlps(bias=kind == "biased")
    patched.requires_grad_(kind == "biased")
    if kind == "lora":
        peft = pytest.importorskip("peft")
        peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules=["gate", "up", "down"]), patched)
    output = checkpointed(patched, x)
    with Launches() as launches:
        output.sum().backward()
    first_of_backward = [each.name for each in launches.seen].index("glu_backward")
    wide = [each for each in launches.seen[:first_of_backward] if each.is_gemm and 16 * 32 in each.sizes]
    assert len(wide) == 2 + (2 if kind == "biased" else 1)  # gate and up, and then the gradients of down


@pytest.mark.parametrize("biased", [False, True])
def test_experts_that_end_a_layer_recompute_their_first_gemm_alone(biased):
    chosen = torch.tensor([[0, 2], [2, 1], [3, 0], [-1, 2], [1, 1]], device=DEVICE)  # two are another rank's
    leaves = [leaf(5, 16), leaf(3, 16, 16), leaf(3, 16, 8), leaf(5, 2), *[leaf(3, 16) for _ in range(2 * biased)]]
    options = dict(zip(("gate_up_bias", "down_bias"), leaves[4:] or (None, None), strict=True))
    options |= {"activation": "silu", "interleaved": biased, "alpha": 1.702, "limit": 7.0}
    layer = functools.partial(moe, *leaves[:3], chosen, leaves[3], **options)
    output = checkpointed(layer)
    assert recomputed(output.grad_fn) == ["grouped_mm"]
    assert_same_step(gradients(output, leaves), gradients(layer(), leaves), TOLERANCE)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "settings", "op"),
    [
        ("llama", {}, "gated_mlp"),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}, "moe"),
    ],
)
def test_bfloat16_is_as_close_to_float32_as_unpatched(family, settings, op):
    model, inputs, ran = (
        build(family, "sdpa", width=256, **settings).to("cuda", HALF),
        batches(24, "left", 96, "cuda"),
        [],
    )
    model.gradient_checkpointing_enable({"use_reentrant": False})
    jg.patch(patched := copy.deepcopy(model))
    with torch.autograd.set_multithreading_enabled(False), observed(lambda op, _: ran.append(op.name)):
        found = steps(patched, inputs)
    assert ran.count("attention") == 2 * ran.count(op) == 4 * len(inputs)
    assert_as_close(found, steps(model, inputs), steps(model.float(), inputs), family)
