"""`python -m ranks COUNT [MODULE or CHECK...]` runs checks on that many ranks: gloo on the CPU, or one NCCL rank."""

import datetime
import importlib.util
import os
import sys
import tempfile
import time
import traceback

import torch
import torch.distributed as dist
from support import DEVICE
from torch.distributed.device_mesh import init_device_mesh


def find(chosen):
    names = ["layers", "losses", "matrices", "training", *["patched"] * bool(importlib.util.find_spec("transformers"))]
    modules = {name: importlib.import_module(f"ranks.{name}") for name in names}
    found = [(title, name, check) for title, module in modules.items() for name, check in vars(module).items()]
    assert set(chosen) <= {word for title, name, _ in found for word in (title, name)}
    found = [each for each in found if each[1].startswith("check_")]
    return [check for title, name, check in found if not chosen or title in chosen or name in chosen]


def run(rank, count, store, checks):
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    backend, timeout = "nccl" if DEVICE == "cuda" else "gloo", datetime.timedelta(seconds=120)
    dist.init_process_group(backend, f"file://{store}", timeout, count, rank)
    mesh, failed = init_device_mesh(DEVICE, (count,)), []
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


assert "justgoal_kernels" in sys.modules and "torch.distributed.tensor" not in sys.modules, "it is slow to import"
os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
with tempfile.TemporaryDirectory() as folder:
    count, checks = int(sys.argv[1]), find(sys.argv[2:])
    if count == 1:
        run(0, 1, f"{folder}/store", checks)
    else:  # forked, so that the ranks share the imports
        importlib.import_module("torch._inductor.compile_fx" if not sys.argv[2:] else "torch._dynamo")
        torch.multiprocessing.start_processes(run, (count, f"{folder}/store", checks), count, start_method="fork")
