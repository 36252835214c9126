"""The first step of a plan with offsets, which asserts what offsets.py does."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import triton
import triton.language as tl

from ..compilers.triton_backend import TritonProgram
from ..specs.offsets import Offsets

if TYPE_CHECKING:
    from .trace import Trace

BLOCK = 256


@triton.jit(do_not_specialize=["offsets", "totals", "longest", "count"])
def check_offsets(offsets, totals, longest, count, ENDS_ONLY: tl.constexpr, RULE: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, broken = index < count, tl.zeros((BLOCK,), tl.int1)
    for which in tl.static_range(len(offsets)):
        end = tl.load(offsets[which] + index, inside, 0)
        start = tl.load(offsets[which] + index - 1, inside & (index > 0), 0)
        broken |= (end < start) | (end > totals[which]) | (end - start > longest[which])
        if not ENDS_ONLY:
            broken |= (index == 0) & (end != 0)
    assert tl.max(broken.to(tl.int32)) == 0, RULE


def offsets_step(trace: "Trace", declared: Sequence[Offsets]) -> TritonProgram:
    """All of a call's offsets have one length and one form."""
    views = tuple(trace.view(trace.values[each.name]) for each in declared)
    rules = [each.rule for each in declared] + [each.length_rule for each in declared if each.longest]
    args = {
        "offsets": views,
        "totals": tuple(each.total for each in declared),
        "longest": tuple(min(trace.values[e.longest], e.total) if e.longest else e.total for e in declared),
        "count": views[0].shape[0],
        "ENDS_ONLY": declared[0].ends_only,
        "RULE": "; ".join(rules),
        "BLOCK": BLOCK,
    }
    grid = (triton.cdiv(views[0].shape[0], BLOCK), 1, 1)
    return TritonProgram(check_offsets, grid, args, {"num_warps": 1, "debug": True}, trace.target.capability)
