"""Which attention a config asks for, and whether ours may stand for it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._compat import builtin_sdpa
from ...ops.common import HALF
from ...runtime.plans.target import current_target
from ..patch import autocast
from . import versions

NAME = "justgoal"  # transformers gives special treatment to names that hold "flash" or "sdpa"
SMALL_ROW = 1024  # up to which the scores of one row cost little, even without a kernel


def has_kernel(like: Tensor, dtype: torch.dtype) -> bool:
    """Whether one takes heads of this dtype, on the device of `like`."""
    if not like.is_cuda or not (torch.compiler.is_compiling() or current_target() is not None):
        return False
    return (autocast.dtype_for(like) or dtype) in HALF


def sdpa_obstacle() -> str | None:
    """Context parallelism puts its own function there, which our fallback would call even for eager attention."""
    if F.scaled_dot_product_attention is builtin_sdpa:
        return None
    return "another library has replaced scaled_dot_product_attention"


def attention_obstacle(name: str) -> str | None:
    if name not in ("sdpa", "eager", "flex_attention", NAME):
        return f"it was set to {name}"
    function = versions.registered_attention(name)
    own = versions.SDPA if name == "sdpa" else versions.FLEX if name == "flex_attention" else None
    if name != NAME and function is not own:
        return f"another library has registered its own function as {name}"
    return sdpa_obstacle()
