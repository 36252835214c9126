"""A head and its cross-entropy, a block of tokens at a time.

cuBLAS makes the block's logits. A cluster of thread blocks then holds one token's logits in registers, so that they
are read once and overwritten with their gradient. Two more products carry that into the early gradients.
"""

from torch import Tensor

from justgoal_kernels.launch import CudaFile, cdiv, next_power_of_2, scratch
from justgoal_kernels.triton_lib import head_blocks, reduce_losses

TOKENS = 4096  # per block
THREADS = 256
PACKS = 8  # of 16 bytes per thread, unless the largest cluster needs more

kernels = CudaFile(__file__)


def supports() -> str | None:
    return None


def launch(
    input: Tensor, linear_weight: Tensor, target: Tensor, ignore_index: int, softcap: float, z_loss: float, lift: float,
    loss: Tensor, statistics: Tensor, total: Tensor | None,
    early_input: Tensor | None, early_linear_weight: Tensor | None,
) -> None:  # fmt: skip
    classes, losses = len(linear_weight), scratch(len(input))
    cluster = min(next_power_of_2(cdiv(classes, 8 * PACKS * THREADS)), 8)
    for first, logits in head_blocks(input, linear_weight, TOKENS, (early_input, early_linear_weight, None)):
        kernels.run(
            "linear_cross_entropy_cluster", cluster * len(logits), logits, target[first:], losses[first:],
            statistics[first:], logits.stride(0), classes, ignore_index, softcap, z_loss, lift, threads=THREADS,
            LOGIT=input.dtype, BLOCK=THREADS, CLUSTER=cluster, PACKS=cdiv(classes, 8 * cluster * THREADS),
            CAPPED=softcap > 0, GRADIENT=early_input is not None or early_linear_weight is not None,
        )  # fmt: skip
    reduce_losses(losses, target, None, classes, ignore_index, loss, total)
