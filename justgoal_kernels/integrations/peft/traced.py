"""Dynamo cannot trace a probe. It can have one run, and keep the answer."""

from typing import Any

import torch

from .recognise import class_obstacle


@torch.compiler.assume_constant_result
def constant_obstacle(cls: type, confirm: Any, forward: Any) -> str | None:
    """The class's forward is an argument so that Dynamo guards it."""
    return class_obstacle(cls, confirm)
