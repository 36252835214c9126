"""The fast paths for PEFT's adapters and bitsandbytes' layers. It imports neither: they may come after the patch."""

from typing import Any


def paths() -> list[Any]:
    """They are tried after all others."""
    from . import experts, linears

    return [experts.PATH, linears.PATH]
