"""The fast paths for the models of transformers. Nothing outside this package imports that library."""

from typing import Any


def paths(skip: tuple[str, ...]) -> list[Any]:
    """In the order in which they are tried. Raises ImportError under a transformers that is too old."""
    from . import (
        attention,
        decoding,
        dense_experts,
        documents,
        experts,
        fp8,
        gates,
        head,
        kept_layers,
        masks,
        padding,
        recurrent,
        replay,
        scoring,
    )

    return [
        experts.path(skip),
        *fp8.unused(skip),
        dense_experts.PATH,
        attention.PATH,
        masks.DESCRIBED,
        masks.COUNTED,
        recurrent.CONVOLUTION,
        recurrent.RULE,
        recurrent.COPIES,
        recurrent.STEP,
        gates.WRITTEN_OUT,
        gates.FORGET_GATE,
        documents.PATH,
        decoding.STEP,
        decoding.GENERATE,
        kept_layers.PATH,
        replay.PATH,
        padding.PATH,
        replay.PRESUMING,
        scoring.PATH,
        head.FUSED,
        head.LOSS,
    ]


def linear_kinds() -> list[Any]:
    """Its own classes of linear layers that `precision="fp8"` takes."""
    from . import fp8

    return [fp8.conv1d, fp8.quantised_linear]
