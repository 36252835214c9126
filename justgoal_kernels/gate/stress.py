"""Looks for races that show once in hundreds of launches, or only when another process interrupts the kernel."""

import threading
import time

import torch

from . import Rejection
from .guards import GuardedRun

BURST = 50  # launches between two waits for the GPU
BURSTS = 8
MOST_SECONDS = 8.0  # after which a case starts no more bursts. Several workers may share the card meanwhile.


def keep_card_busy() -> None:
    """Until this process ends. The card then takes the processes in turn, and interrupts their kernels."""
    matrix = torch.ones(4096, 4096, dtype=torch.bfloat16, device="cuda")

    def multiply() -> None:
        torch.mm(matrix, matrix)
        torch.cuda.synchronize()

    def multiply_forever() -> None:
        torch.cuda.synchronize()  # which gives this thread the context that cuBLAS looks for
        while True:
            multiply()

    multiply()
    threading.Thread(target=multiply_forever, daemon=True).start()


def repeat(run: GuardedRun) -> int:
    """Every launch must give the first one's bits. Returns how many there were."""
    run.launch()
    first = [each.clone() for each in run.result_bytes]
    deadline, launches = time.monotonic() + MOST_SECONDS, 1
    for _ in range(BURSTS):
        differences = []
        for _ in range(BURST):
            run.reset()
            run.launch()
            differences += [(now != before).any() for now, before in zip(run.result_bytes, first, strict=True)]
        launches += BURST
        if differences and torch.stack(differences).any():
            raise Rejection(f"the results differ within {launches} launches beside another process")
        if time.monotonic() > deadline:
            break
    run.check_memory()
    return launches
