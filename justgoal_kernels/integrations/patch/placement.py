"""accelerate's hooks under `device_map`. All that is assumed of that library is here, checked against 1.16.

It replaces a module's forward with one that moves the arguments to the module's device. For arguments that are there
already that does nothing, so a fused op may stand for the call. A hook that offloads weights does more.
"""

import functools
import sys
from types import MethodType
from typing import Any

import torch
from torch import nn

OWN_FORWARD = "_old_forward"  # where it keeps the forward that its hook calls
_HOOK = "_hf_hook"


def device_of(module: nn.Module) -> Any:
    """As the map spells it, if the module's forward only moves its arguments there and calls the class's. Else None."""
    if torch.compiler.is_compiling():
        return None
    state, hooks = module.__dict__, sys.modules.get("accelerate.hooks")
    hook: Any = state.get(_HOOK)
    forward = state.get("forward")
    if hooks is None or type(hook) is not hooks.AlignDevicesHook or type(forward) is not functools.partial:
        return None
    if hook.offload or hook.io_same_device or hook.no_grad or forward.args != (module,):
        return None
    for function in (forward.func, hook.pre_forward, hook.post_forward):
        if getattr(function, "__globals__", None) is not vars(hooks):
            return None
    return hook.execution_device if state.get(OWN_FORWARD) == MethodType(type(module).forward, module) else None


def is_on_one_device(module: nn.Module) -> bool:
    """Whether its arguments and its hooked children all go to one device, so that its tensors are on that."""
    if (device := device_of(module)) is None:
        return False
    hooks = [child.__dict__.get(_HOOK) for child in module._modules.values() if child is not None]
    return all([hook is None or getattr(hook, "execution_device", None) == device for hook in hooks])
