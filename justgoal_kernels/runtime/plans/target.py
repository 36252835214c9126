"""The facts about a GPU that a kernel may be specialised on."""

import functools
import importlib.util
import os
from typing import Any, NamedTuple

import torch

from ..errors import UsageError

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"


class Target(NamedTuple):
    capability: int  # 90 for sm_90
    sm_count: int
    shared_memory: int  # the most bytes that one block may use
    name: str = ""

    @property
    def arch(self) -> str:
        return f"sm{self.capability}"

    @property
    def interpreted(self) -> bool:
        return self == INTERPRETER


# One representative card per architecture, for compiling with no GPU.
TARGETS = {
    target.arch: target
    for target in (
        Target(80, 108, 166912),
        Target(86, 84, 101376),
        Target(89, 142, 101376),
        Target(90, 132, 232448),
        Target(100, 148, 232448),
        Target(120, 170, 101376),
    )
}
PORTABLE_ARCHS = ("sm80", "sm86", "sm90", "sm100")
INTERPRETER = Target(90, 2, 232448, "Triton's interpreter")


@functools.cache
def target_of(device: torch.device) -> Target | None:
    """None where no generated kernel can run."""
    if INTERPRETING:
        return INTERPRETER if device.type == "cpu" else None
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        return None
    card: Any = torch.cuda.get_device_properties(device)
    capability = 10 * card.major + card.minor
    if capability < 80:
        return None
    return Target(capability, card.multi_processor_count, card.shared_memory_per_block_optin, card.name)


def current_target() -> Target | None:
    return target_of(torch.device("cuda", torch.cuda.current_device())) if torch.cuda.is_available() else None


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # its parent is missing
        return False


def missing_compilers() -> str | None:
    """CUDA's torch brings both packages. This one requires neither, since they would replace another torch's own."""
    packages = {"triton": "triton"} if INTERPRETING else {"triton": "triton", "cuda.bindings": "cuda-bindings"}
    missing = [package for module, package in packages.items() if not _is_installed(module)]
    return f"kernels need {' and '.join(missing)}: pip install 'justgoal-kernels[cuda]'" if missing else None


def require_compilers() -> None:
    if reason := missing_compilers():
        raise UsageError(reason)


def triton_version() -> str:
    import triton

    return str(triton.__version__)
