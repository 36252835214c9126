"""CUDA fails a wait for the whole device while any thread captures, so a capture keeps out of other threads' way."""

import sys
import threading
from types import FrameType

from ..._compat import COMPILE_POOL

DISTURBED = "another thread uses torch, which a capture could disturb"
_WAITS = {
    *("threading", "queue", "selectors", "socket", "concurrent.futures.thread", "multiprocessing.connection"),
    COMPILE_POOL,
}


def _uses_torch(frame: FrameType | None) -> bool:
    if frame is not None and frame.f_globals.get("__name__") in _WAITS:
        return False
    while frame is not None and "torch" not in frame.f_globals:
        frame = frame.f_back
    return frame is not None


def others_use_torch() -> bool:
    """Whether another thread is inside a file that imports torch, and is not waiting for work."""
    own = threading.get_ident()
    return any(_uses_torch(frame) for thread, frame in sys._current_frames().items() if thread != own)
