"""A grouped product. Each program makes one tile of one group; a table names the tiles where the rows are ragged."""

from torch import Tensor

from justgoal_kernels.triton_lib import grouped_product, matrix_tiling

TILE = (128, 256, 64, 8, 3)  # rows, columns, depth, warps, stages


def supports() -> str | None:
    return None


def launch(mat_a: Tensor, mat_b: Tensor, offs: Tensor, bias: Tensor | None, output: Tensor) -> None:
    grouped_product(mat_a, mat_b, output, offs, matrix_tiling(*TILE), bias)
