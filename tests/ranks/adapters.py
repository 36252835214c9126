"""A patched model with LoRA under DDP, as TRL trains it."""

from unittest import mock

import torch.distributed as dist
from checkpointed_lora import LAYERS, inputs, pair
from families import assert_same_step
from support import DEVICE
from torch.nn.parallel import DistributedDataParallel

from justgoal_kernels.integrations.trl import head
from justgoal_kernels.runtime.dispatch import dispatcher
from justgoal_kernels.runtime.dispatch.modes import observed


def check_ranks_that_keep_different_numbers_of_layers(mesh):
    """Each rank's padding decides for itself. The second step meets DDP's rebuilt buckets."""
    lengths, kept = [((24, 4, 4, 4), 2), ((24, 24), 0)][dist.get_rank() % 2]
    models, ran = [model.to(DEVICE) for model in pair({"graphs": False})[:2]], []
    with mock.patch.object(head, "_LEAST_ROWS", 1), mock.patch.dict("os.environ", JG_DISABLE="1"):
        dispatcher.reload()
        for model in map(DistributedDataParallel, models):
            for _ in range(2):
                model.zero_grad()
                with observed(lambda op, _: ran.append(op.name)):
                    model(**inputs(lengths, DEVICE)).loss.backward()
    dispatcher.reload()
    assert ran.count("attention") == 2 * (2 * LAYERS - kept)
    assert_same_step(*({n: p.grad for n, p in model.named_parameters() if p.requires_grad} for model in models), 1e-3)
