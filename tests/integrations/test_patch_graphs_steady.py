"""After steady steps the modules are compared only once the graphs are launched, and a change is still seen in time."""

from unittest import mock

import pytest
from families import step
from replaying import (
    CHANGES,
    LAYERS,
    WIDTH,
    assert_same,
    assert_same_steps,
    counting,
    gradients,
    inputs,
    pair,
    reason,
    replays,
)

import justgoal_kernels as jg
from justgoal_kernels.integrations.graphs import stacks, watch
from justgoal_kernels.integrations.transformers import known_modules


@pytest.fixture(autouse=True)
def counts(monkeypatch, settings):
    return counting(monkeypatch, settings)


def steady_pair(layout):
    """After enough steps for their state to be presumed."""
    graphed, plain, report = pair()
    for _ in range(stacks._STEADY + 1):
        step(graphed, inputs(layout))
    return graphed, plain, report


@pytest.mark.parametrize("layout", ["plain", "right"])
def test_a_steady_models_layers_are_compared_once_and_after_their_launch(counts, monkeypatch, layout):
    (graphed, plain, _), launched = steady_pair(layout), []
    before, holds = counts.forward, watch.Watch.holds
    monkeypatch.setattr(watch.Watch, "holds", lambda self: launched.append(counts.forward - before) or holds(self))
    with replays(counts), mock.patch.object(known_modules, "outline", wraps=known_modules.outline) as outline:
        found = step(graphed, inputs(layout, seed=1))
    assert launched == [LAYERS]
    outline.assert_called_once_with(graphed.model, leaving_out=graphed.model.layers)
    assert_same(found, step(plain, inputs(layout, seed=1)))


@pytest.mark.parametrize("layout", ["plain", "right"])
@pytest.mark.parametrize("name", [*CHANGES, "unpatched"])
def test_a_change_to_a_steady_model_is_seen_in_the_same_step(layout, name):
    graphed, plain, _ = steady_pair(layout)
    for model in (graphed, plain):
        CHANGES.get(name, lambda model: jg.unpatch(model.model.layers[1]))(model)
    assert_same_steps(graphed, plain, inputs(layout), inputs(layout))


@pytest.mark.parametrize("length", [24, 40], ids=["replayed", "not captured yet"])
@pytest.mark.parametrize("name", ["embed_tokens", "layers.1.mlp", "norm"])
def test_a_hook_on_a_steady_model_runs_once_and_on_the_padded_batch(counts, name, length):
    (graphed, plain, report), each, shapes = steady_pair("right"), inputs("right", length), []
    for model in (graphed, plain):
        model.model.get_submodule(name).register_forward_hook(lambda m, a, out: shapes.append(out.shape) or 2 * out)
    captures = counts.__init__
    assert_same_steps(graphed, plain, each)
    assert shapes == [(*each["input_ids"].shape, WIDTH)] * 2 and counts.__init__ == captures
    with replays(counts, 0, 0):
        assert_same_steps(graphed, plain, each)
    assert "hooks" in reason(report)


def test_a_wrong_guess_leaves_an_earlier_forward_its_backward(counts):
    def run(model, each):
        model.zero_grad()
        first = model(**each).loss
        model.model.layers[1].self_attn.scaling = 0.01
        (first * model(**inputs(seed=2)).loss).backward()
        return gradients(model)

    graphed, plain, _ = steady_pair("plain")
    with replays(counts, 2, 1):
        assert_same_steps(graphed, plain, run=run)
