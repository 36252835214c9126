"""Lets many processes warm up on one GPU, although their peaks of memory do not fit together."""

import gc
import random
import time
from collections.abc import Callable
from typing import Any

import torch

from justgoal_kernels.runtime.errors import lacks_memory

ATTEMPTS = 20


def in_turn(warm_up: Callable[..., None], *args: Any) -> None:
    """Repeats it while memory is short, and gives its memory back. What it has compiled so far stays compiled."""
    for _ in range(ATTEMPTS):
        short = False
        try:
            warm_up(*args)
        except Exception as error:
            if not (short := lacks_memory(error)):
                raise
        gc.collect()
        torch.cuda.empty_cache()
        if not short:
            return
        if torch.cuda.is_initialized():  # a patch that finds this shortage counted would keep no FP8 copies
            torch.cuda.reset_accumulated_memory_stats()
        time.sleep(random.uniform(1, 4))
