"""Which attention a config asks for, and whether ours may stand for it."""

import torch.nn.functional as F

from ..._compat import builtin_sdpa
from . import versions

NAME = "justgoal"  # transformers gives special treatment to names that hold "flash" or "sdpa"


def sdpa_obstacle() -> str | None:
    """Context parallelism puts its own function there."""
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
    return sdpa_obstacle() if name in ("sdpa", NAME) else None
