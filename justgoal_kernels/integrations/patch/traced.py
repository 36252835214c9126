"""Dynamo cannot trace the making of a forward's variant. It can have one made, and then read it from here."""

import torch

from .rewrite import REWRITERS


class Forwards:
    """Dynamo reads a class's attribute as it is at that moment, where it would keep a dict as it first saw it."""


@torch.compiler.assume_constant_result
def publish(index: int, passing: tuple[bool, ...]) -> str:
    """The variant's name among the `Forwards`."""
    name = f"forward_{index}_{''.join(str(int(each)) for each in passing)}"
    setattr(Forwards, name, REWRITERS[index].variant(passing).forward)
    return name
