"""Programmatic dependent launch (PDL): a kernel is set up while the one before it ends, which saves about 1.5 us."""

from typing import Any

import triton
import triton.language as tl

from justgoal_kernels.launch import target


def pdl_options() -> dict[str, Any]:
    """The option, and the constant PDL. Such a kernel must call `wait_for_previous_kernel` before all else."""
    on = target().capability == 90 and not target().interpreted
    return {"launch_pdl": on, "PDL": on}


@triton.jit
def wait_for_previous_kernel(PDL: tl.constexpr, LET_NEXT_START: tl.constexpr = False):
    if PDL:
        tl.extra.cuda.gdc_wait()
        if LET_NEXT_START:
            tl.extra.cuda.gdc_launch_dependents()
