"""Whether a GPU has room for the quantised copies of weights, going by what the process has needed so far."""

from typing import NamedTuple

import torch

_USABLE = 0.9  # of the capacity
_STATE_BYTES = 12  # for each trained parameter: Adam's moments in float32, and a temporary of its step


class Usage(NamedTuple):
    """In bytes."""

    capacity: int  # that torch could have, beside other processes and within its own limit
    peak: int  # reserved
    allocated: int
    ran_out: bool


def is_measured(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_allocator_backend() == "native"


def usage(device: torch.device) -> Usage:
    """It does not wait for the GPU."""
    (free, total), stats = torch.cuda.mem_get_info(device), torch.cuda.memory_stats_as_nested_dict(device)
    reserved, allocated = (stats[f"{kind}_bytes"]["all"] for kind in ("reserved", "allocated"))
    capacity = min(free + reserved["current"], int(total * torch.cuda.get_per_process_memory_fraction(device)))
    return Usage(capacity, reserved["peak"], allocated["current"], stats["num_ooms"] > 0)


def is_short(now: Usage) -> bool:
    return now.ran_out or now.peak > _USABLE * now.capacity


def fits(now: Usage, nbytes: int, trained: int) -> bool:
    """Between steps: even if one came to need twice the memory, and an optimizer had yet to make its state."""
    return not is_short(now._replace(peak=2 * now.peak - now.allocated + _STATE_BYTES * trained + nbytes))
