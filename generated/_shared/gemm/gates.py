"""What a GEMM with a gate in its epilogue is given: the gate, and the rows of each expert."""

from typing import Any, NamedTuple

from torch import Tensor


class Gating(NamedTuple):
    activation: int
    interleaved: bool = False
    alpha: float = 0.0
    limit: float = 0.0

    def sides(self, both: Tensor | None) -> list[Any]:
        """The gate's half of the second axis and the up values', or twice the whole if they are interleaved."""
        return [both, both] if both is None or self.interleaved else list(both.chunk(2, 1))


class Routes(NamedTuple):
    """The (token, choice) pairs in a stable order by expert. Those of no expert are left out."""

    ends: Tensor  # of each expert's rows
    pairs: Tensor  # by row; garbage past the last end
    tokens: Tensor | None  # None where the rows have been gathered already
