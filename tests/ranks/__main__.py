"""`python -m ranks COUNT [MODULE or CHECK...]` runs checks on that many ranks: gloo on the CPU, or one NCCL rank.

With `--one-device`, gloo ranks share one GPU. They are spawned, as CUDA needs, and so they are on the CPU.
"""

import argparse
import importlib.util
import os
import sys
import tempfile

import torch

from .launch import run


def find(chosen):
    names = ["layers", "losses", "matrices", "sequences", "training"]
    names += ["patched"] * bool(importlib.util.find_spec("transformers"))
    names += ["adapters"] * ("adapters" in chosen)  # TRL is slow to import
    names += ["zero"] * ("zero" in chosen)  # DeepSpeed changes torch's functions, so it runs only when it is named
    modules = {name: importlib.import_module(f"ranks.{name}") for name in names}
    found = [(title, name, check) for title, module in modules.items() for name, check in vars(module).items()]
    assert set(chosen) <= {word for title, name, _ in found for word in (title, name)}
    found = [each for each in found if each[1].startswith("check_")]
    return [check for title, name, check in found if not chosen or title in chosen or name in chosen]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("count", type=int)
parser.add_argument("chosen", nargs="*")
parser.add_argument("--one-device", action="store_true")
options = parser.parse_args()

assert "justgoal_kernels" in sys.modules and "torch.distributed.tensor" not in sys.modules, "it is slow to import"
os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
with tempfile.TemporaryDirectory() as folder:
    args = options.count, f"{folder}/store", find(options.chosen), options.one_device
    if options.count == 1:
        run(0, *args)
    elif options.one_device:
        torch.multiprocessing.start_processes(run, args, options.count, start_method="spawn")
    else:  # forked, so that the ranks share the imports
        importlib.import_module("torch._dynamo" if options.chosen else "torch._inductor.compile_fx")
        torch.multiprocessing.start_processes(run, args, options.count, start_method="fork")
