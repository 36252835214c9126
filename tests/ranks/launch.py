"""What each rank does. It has a module of its own so that spawned processes can import it."""

import datetime
import os
import time
import traceback

import torch
import torch.distributed as dist
from support import DEVICE
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


def run(rank, count, store, checks, one_device=False):
    if DEVICE == "cuda":
        torch.cuda.set_device(0 if one_device else rank)
    backend = "nccl" if DEVICE == "cuda" and not one_device else "gloo"  # NCCL refuses two ranks on one GPU
    dist.init_process_group(backend, f"file://{store}", datetime.timedelta(seconds=120), count, rank)
    # Beside a GPU, init_device_mesh would put an NCCL group in the place of gloo's.
    mesh = DeviceMesh.from_group(dist.group.WORLD, DEVICE) if one_device else init_device_mesh(DEVICE, (count,))
    failed = []
    for check in checks:
        torch.manual_seed(0)
        start = time.process_time()
        try:
            check(mesh)
            os.write(1, f"rank {rank}: {check.__name__} passed in {time.process_time() - start:.1f} s\n".encode())
        except Exception:
            if count > 1:  # the others would wait for this rank in a collective
                raise
            failed.append(check.__name__)
            traceback.print_exc()
    dist.destroy_process_group()
    assert not failed
