"""One rank: `python -m ranks STORE RANK COUNT [MODULE or CHECK...]`."""

import datetime
import sys
import time
import traceback

import torch
import torch.distributed as dist
from support import DEVICE
from torch.distributed.device_mesh import init_device_mesh

from . import layers, losses, training

store, rank, count, *chosen = sys.argv[1:]
if DEVICE == "cuda":
    torch.cuda.set_device(int(rank))
dist.init_process_group(
    "nccl" if DEVICE == "cuda" else "gloo",
    init_method=f"file://{store}",
    rank=int(rank),
    world_size=int(count),
    timeout=datetime.timedelta(seconds=120),
)
mesh, failed = init_device_mesh(DEVICE, (int(count),)), False
for module in (layers, losses, training):
    for name, check in list(vars(module).items()):
        if name.startswith("check_") and (not chosen or {name, module.__name__.removeprefix("ranks.")} & set(chosen)):
            torch.manual_seed(0)
            start = time.process_time()
            try:
                check(mesh)
                print(f"{name} passed in {time.process_time() - start:.1f} s", flush=True)
            except Exception:
                if mesh.size() > 1:  # the others would wait for this rank in a collective
                    raise
                failed = True
                traceback.print_exc()
dist.destroy_process_group()
sys.exit("some failed") if failed else print("all passed")
