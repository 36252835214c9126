"""A patched model with our AdamW under Lightning, beside the unpatched one with torch's."""

import copy

import pytest
import torch
from families import assert_same_step, batches, build, is_lazy

import justgoal_kernels as jg

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning:lightning"),
]

SETTINGS = {"lr": 0.01, "eps": 0.01}  # with a large eps, a wrong clipping factor shows in the step
LIMITS = {"norm": 0.5, "value": 0.01}
OVERFLOWING_STEP = 1


@pytest.fixture
def lightning():
    """Not imported at collection, since that takes seconds."""
    return pytest.importorskip("lightning")


def fit(lightning, model, optimizer, precision, algorithm):
    """How far each parameter moved in three steps, the gradients' norm at each, and whether its logits were lazy."""
    norms, lazy = [], []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, index):
            output = self.model(**batch)
            lazy.append(is_lazy(output.logits))
            return output.loss * (1e30 if precision == "16-mixed" and index == OVERFLOWING_STEP else 1)

        def on_before_optimizer_step(self, optimizer):
            norms.append(torch.nn.utils.get_total_norm([parameter.grad for parameter in self.parameters()]))

        def configure_optimizers(self):
            return optimizer

    before = copy.deepcopy(model.state_dict())
    # Given by name, 16-mixed becomes bf16-mixed on the CPU.
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0) if precision == "16-mixed" else None
    lightning.Trainer(
        accelerator="cpu",
        plugins=lightning.pytorch.plugins.MixedPrecision(precision, "cpu", scaler),
        gradient_clip_val=LIMITS[algorithm],
        gradient_clip_algorithm=algorithm,
        max_epochs=1,
        barebones=True,
    ).fit(Module(), torch.utils.data.DataLoader(batches(3, "right", 12), batch_size=None))
    return {name: value - before[name] for name, value in model.state_dict().items()}, torch.stack(norms), lazy


@pytest.mark.parametrize(
    ("precision", "algorithm", "fused"),
    [("bf16-mixed", "norm", None), ("16-mixed", "norm", True), ("16-mixed", "value", False)],
)
def test_mixed_precision_with_clipping(lightning, monkeypatch, precision, algorithm, fused):
    monkeypatch.setattr("justgoal_kernels.integrations.patch.recompute.MIN_BYTES", 0)
    plain = build("llama", "sdpa", num_hidden_layers=1)
    jg.patch(patched := copy.deepcopy(plain))
    ours = jg.optim.AdamW(patched.parameters(), fused=fused, **SETTINGS)
    moved, norms, lazy = fit(lightning, patched, ours, precision, algorithm)
    theirs = torch.optim.AdamW(plain.parameters(), **SETTINGS)
    truth, true_norms, _ = fit(lightning, plain, theirs, precision, algorithm)

    assert all(lazy), "the fused head ran"
    assert true_norms[0] > LIMITS[algorithm]
    tolerance = 10 * torch.finfo(torch.float16 if precision == "16-mixed" else torch.bfloat16).eps
    torch.testing.assert_close(norms[::2], true_norms[::2], rtol=tolerance, atol=0)  # hooks see them unscaled
    assert_same_step(moved, truth, tolerance)
    assert {int(state["step"]) for state in ours.state.values()} == {2 if precision == "16-mixed" else 3}
