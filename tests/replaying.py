"""Pairs of patched models, with graphs and without, and counts of what is replayed."""

import contextlib
import copy
from types import SimpleNamespace

import recorded_graphs
import torch
from families import assert_same_step, batch, build, step
from support import DEVICE

import justgoal_kernels as jg
from justgoal_kernels.integrations.graphs import layer, sizes, stacks

ON_GPU = DEVICE == "cuda"
ON, DTYPE, WIDTH, TOLERANCE = ("cuda", torch.bfloat16, 256, 2e-2) if ON_GPU else ("cpu", torch.float32, 32, 1e-4)
LAYERS = 2


def counting(monkeypatch, settings):
    """Of captured layers, and of their replays in each direction."""
    if not ON_GPU:
        settings(JG_DISABLE=1)
        recorded_graphs.install(monkeypatch)
    monkeypatch.setattr(sizes, "_LEAST_STEP", 16)
    monkeypatch.setattr(stacks, "_HEAVY", 1)  # or what earlier tests have reserved would decide whether a pool is kept
    found = SimpleNamespace(__init__=0, forward=0, backward=0)

    def counted(name, function):
        def wrapper(*args):
            vars(found)[name] += 1
            return function(*args)

        return wrapper

    for name in vars(found):
        monkeypatch.setattr(layer.LayerGraphs, name, counted(name, getattr(layer.LayerGraphs, name)))
    return found


@contextlib.contextmanager
def replays(counts, forward=1, backward=1, captures=None):
    """So many times, all layers."""
    before = dict(vars(counts))
    yield
    found = {name: (count - before[name]) / LAYERS for name, count in vars(counts).items()}
    assert (found["forward"], found["backward"]) == (forward, backward)
    assert captures in (None, found["__init__"])


def inputs(layout="plain", length=24, seed=1):
    return batch(layout, length, ON, seed)


def pair(family="llama", change=lambda model: model, dtype=DTYPE, **changes):
    """With graphs, without, and the first one's report. Each has taken a step."""
    models = [build(family, "sdpa", width=WIDTH, **changes).to(ON, dtype) for _ in range(2)]
    report, _ = (jg.patch(model, graphs=forced) for model, forced in zip(models, (True, False), strict=True))
    models = [change(model) for model in models]
    for model in models:
        step(model, inputs())
    return *models, report


def assert_same(found, truth):
    found, truth = ({name: each for name, each in one.items() if each is not None} for one in (found, truth))
    assert_same_step(found, truth, TOLERANCE)


def assert_same_steps(graphed, plain, *batches, run=step):
    for each in batches or [inputs()]:
        assert_same(run(graphed, each), run(plain, each))


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters()}


def reason(report):
    (found,) = [entry.reason for entry in report.left if entry.what == "graphs"]
    return found


def _scaled_state(model):
    return {name: 0.9 * each for name, each in model.state_dict().items()}


CHANGES = {
    "frozen": lambda model: model.model.layers[0].requires_grad_(False),
    "loaded": lambda model: model.load_state_dict(_scaled_state(model)),
    "assigned": lambda model: model.load_state_dict(_scaled_state(model), assign=True),
    "moved": lambda model: model.to("cpu", torch.float64).to(ON, DTYPE),
    "new data": lambda model: setattr(weight := model.model.layers[1].mlp.up_proj.weight, "data", 2 * weight.data),
    "transposed": lambda model: setattr(weight := model.model.layers[1].self_attn.o_proj.weight, "data", weight.data.T),
    "setting": lambda model: setattr(model.model.layers[1].self_attn, "scaling", 0.01),
    "module": lambda model: setattr(model.model.layers[1], "mlp", model.model.layers[0].mlp),
    "new list": lambda model: setattr(model.model, "layers", copy.deepcopy(model.model.layers)),
    "fewer layers": lambda model: setattr(model.config, "num_hidden_layers", 1),
}
