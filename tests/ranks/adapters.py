"""A patched model with LoRA under DDP, as TRL trains it."""

from unittest import mock

import torch
import torch.distributed as dist
from checkpointed_lora import LAYERS, inputs, pair
from families import assert_same_step
from support import DEVICE, HALF
from torch.nn.parallel import DistributedDataParallel

from justgoal_kernels.integrations.trl import head
from justgoal_kernels.runtime.dispatch.modes import observed

from .patched import kernels_only_on_a_gpu


@kernels_only_on_a_gpu()
@mock.patch.object(head, "_LEAST_ROWS", 1)
def check_ranks_that_keep_different_numbers_of_layers(mesh):
    """Each rank's padding decides for itself. The second step meets DDP's rebuilt buckets."""
    dtype, tolerance, scale = (torch.float32, 1e-3, 1) if DEVICE == "cpu" else (HALF, 0.1, 16)
    lengths, kept = [((24, 4, 4, 4), 2), ((24, 24), 0)][dist.get_rank() % 2]
    *models, report = pair({"graphs": False}, width=32 * scale, max_position_embeddings=24 * scale)
    batch, ran = inputs([scale * each for each in lengths], DEVICE), []
    for model in [DistributedDataParallel(model.to(DEVICE, dtype)) for model in models]:
        for _ in range(2):
            model.zero_grad()
            on_this_thread = torch.autograd.set_multithreading_enabled(False)  # where the observer is
            with on_this_thread, observed(lambda op, _: ran.append(op.name)):
                model(**batch).loss.backward()
    assert ran.count("attention") == 2 * (2 * LAYERS - kept), report
    gradients = [{name: p.grad for name, p in model.named_parameters() if p.requires_grad} for model in models]
    assert_same_step(*gradients, tolerance)
