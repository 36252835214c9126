"""A patched model to which a trainer adds the adapters."""

from unittest import mock

from families import assert_same_step
from trl_runs import make_trainer, offline, saved_model, train  # noqa: F401

import justgoal_kernels as jg
from justgoal_kernels.integrations.peft import layers


def test_adapters_that_the_trainer_adds_are_fused_also_in_the_recomputation(tmp_path, settings):
    settings(JG_DISABLE=1)
    expected = train(make_trainer("SFT", saved_model(tmp_path), tmp_path, lora=True))
    report = jg.patch(model := saved_model(tmp_path))
    with mock.patch.object(layers, "project", wraps=layers.project) as project:
        found = train(make_trainer("SFT", model, tmp_path, lora=True))
    assert_same_step(found.gradients, expected.gradients, 1e-3)
    steps, passes, nodes = 2, 2, 4 * model.config.num_hidden_layers
    assert project.call_count == steps * passes * nodes and report.swapped["lora_linear"]
