"""One small launch clears all that a forward kernel needs cleared. That kernel starts while it runs."""

from typing import Any

import torch
from torch import Tensor

from justgoal_kernels.launch import CudaFile, scratch


def flag_and_counter(
    cuda: CudaFile, defines: dict[str, Any], packed: bool, queued: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The NaN flag of a call with packed documents, and the counter of one whose tasks are queued.

    The file includes reset.cuh. With the kernel's own `defines`, both come from one binary.
    """
    if not (packed or queued):
        return None, None
    words = scratch(2, dtype=torch.int32)
    cuda.run("attention_reset", 1, words, threads=len(words), **defines)
    return words if packed else None, words[1:] if queued else None
