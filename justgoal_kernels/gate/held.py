"""The rule on a call's time while some SMs are held, as a collective holds them under DDP and FSDP."""

from collections.abc import Mapping
from typing import Any

HELD_SMS, OF_SMS = 16, 132  # on an H100. Other cards lose the same share, so the SMs that are left give at most 1.14.
LIMIT = 1.25  # of the time held, over the time alone
SHORT_US = 200  # A shorter call has few waves of tiles, and even a perfect schedule may need one more.


def held_sms(sm_count: int) -> int:
    """An even number, since they are held in pairs."""
    return max(sm_count * HELD_SMS // OF_SMS // 2 * 2, 2)


def is_too_slow(us: float, slowdown: float) -> bool:
    return us >= SHORT_US and slowdown > LIMIT


def fault(times: Mapping[str, Any]) -> str | None:
    """Why one case's times break the rule, if they do. A kernel does not answer for its cuBLAS steps."""
    if "held" not in times or not is_too_slow(times["us"], times["held"]):
        return None
    if "own_held" in times and not is_too_slow(times["own_us"], times["own_held"]):
        return None
    return f"it takes {times['held']:.2f} times as long while some SMs are held, and the limit is {LIMIT}"
