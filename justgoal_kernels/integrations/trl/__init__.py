"""A patched model under TRL's trainers, which give it a forward of their own.

That forward still runs, for this model with our head in it, and with the labels made known to the layers. Nothing in
TRL itself changes.
"""

import functools
import weakref
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from ..patch import patch_with, unpatch
from ..patch.guards import PLAN, base_class, intercepted
from ..patch.plans import Status
from ..patch.probe import Refused, probing, refusing
from ..patch.skipping import leaves_out
from . import head, versions

_TRLS_FORWARD = "_jg_trls_forward"  # on our wrapper: itself, and the function that it wraps


def _decorators(module: nn.Module) -> Iterator[Any]:
    """The function that is set as the module's forward, and then each one that it wraps."""
    function = module.__dict__.get("forward")
    while function is not None:
        yield (function := getattr(function, "__func__", function))
        function = getattr(function, "__wrapped__", None)


def _wrapped_by_us(function: Any) -> FunctionType | None:
    """`functools.wraps` copies attributes, so one alone does not show whose function this is."""
    wrapper, wrapped = getattr(function, _TRLS_FORWARD, (None, None))
    return wrapped if wrapper is function else None


def fused_forward(module: nn.Module) -> FunctionType | None:
    """TRL's function, if it is the module's forward, or lies under decorators that are."""
    return next(filter(versions.is_fused_forward, _decorators(module)), None)


def _policy_for(module: nn.Module, trainer: Any) -> head.Policy | None:
    """That of the trainer's model, if the module is its reference."""
    if (reference := versions.reference_of(trainer)) is None or module not in reference.modules():
        return None
    forwards = ((each, fused_forward(each)) for each in trainer.model.modules())
    return next((head.policy_of(model, forward) for model, forward in forwards if forward is not None), None)


class FusedForward:
    """The part of a module's plan that stands for TRL's forward."""

    def __init__(self, function: FunctionType, skip: tuple[str, ...], skips_head: bool) -> None:
        self.function, self._skip = function, skip
        self._skips_head = skips_head
        self._refusal: str | None = None
        try:
            with probing(), refusing():
                head.confirm(function)
        except Refused as refusal:
            self._refusal = str(refusal)
        self._reason = self._refusal  # why our head did not serve the latest call
        self._reference: weakref.ref[nn.Module] | None = None  # if it was patched here
        self._policy: head.Policy | None = None  # if the module is a trainer's reference
        self._has_met_trainer = False

    def __call__(self, module: nn.Module, *args: Any, **options: Any) -> Any:
        function = self.function
        if self._refusal or intercepted():
            self._tell(self._refusal or "a torch function mode is active")
            return function(module, *args, **options)
        options = _with_scored_mask(options)
        if torch.compiler.is_compiling():
            self._tell("the model is compiled whole, with TRL's head in it")
        elif not self._skips_head:
            policy = self._policy or head.policy_of(module, function)
            function = head.with_our_head(function, options, policy, self._tell)
            if self._reason is None:
                _offer_memory(module, policy, options.get("attention_mask"))
        return function(module, *args, **options)

    def _tell(self, reason: str | None) -> None:
        self._reason = reason

    def meet_trainer(self, module: nn.Module) -> None:
        """At every call. A model that is patched after its trainer was made meets it only then, in GRPO to sample."""
        if self._has_met_trainer or intercepted() or not (trainers := list(versions.running_trainers())):
            return
        self._has_met_trainer = True
        self.patch_reference(module)
        self._policy = next(filter(None, (_policy_for(module, trainer) for trainer in trainers)), None)

    def patch_reference(self, module: nn.Module) -> None:
        """Its log-probabilities are subtracted from the model's, so it must also round as the model does."""
        for trainer in versions.running_trainers():
            if (reference := versions.reference_of(trainer)) is not None and module in trainer.model.modules():
                if not any(PLAN in each.__dict__ for each in reference.modules()):
                    patch_with(reference, self._skip)
                    self._reference = weakref.ref(reference)
                return

    def status(self) -> list[Status]:
        return [] if self._skips_head else [Status("head", head.OP, self._reason)]

    def release(self, module: nn.Module) -> None:
        """Under another library's decorator our wrapper stays, and with no plan only calls TRL's function."""
        if _wrapped_by_us(next(_decorators(module), None)) is self.function:
            module.__dict__["forward"] = MethodType(self.function, module)
        if self._reference is not None and (reference := self._reference()) is not None:
            unpatch(reference)


def _with_scored_mask(options: dict[str, Any]) -> dict[str, Any]:
    """TRL gives the layers no labels. With the mask saying what is scored, they skip the padding as in any step."""
    from ..transformers.scoring import with_scored

    if options.get("attention_mask") is None:
        return options
    labels = options.get("labels") if options.get("shift_labels") is None else options["shift_labels"]
    mask = with_scored(options["attention_mask"], labels, options | {"ignore_index": versions.IGNORE_INDEX})
    return options | {"attention_mask": mask}


def _offer_memory(module: nn.Module, policy: head.Policy, mask: Any) -> None:
    """To the layers, which may keep their activations in it."""
    from ..transformers.rows import rows_of

    if (rows := rows_of(mask)) is not None:
        rows.lean_head = head.can_be_lean(module, policy, mask.numel())


def _wrapper(function: FunctionType) -> Any:
    """It keeps no state, since a deep copy of the module shares it."""

    @functools.wraps(function)
    def forward(self: Any, *args: Any, **options: Any) -> Any:
        plan = self.__dict__.get(PLAN)
        if plan is None or plan.adopted is None or plan.adopted.function is not function:
            return function(self, *args, **options)
        if not torch.compiler.is_compiling():
            plan.reached_through = id(self.__dict__.get("forward"))
            plan.adopted.meet_trainer(self)
        return (plan.adopted if options.get(versions.FUSED) else function)(self, *args, **options)

    setattr(forward, _TRLS_FORWARD, (forward, function))
    return forward


def _wrap(module: nn.Module, function: FunctionType) -> None:
    """Under mixed precision, accelerate may have put decorators around the function already."""
    decorators = list(_decorators(module))
    around = decorators[: decorators.index(function)]
    if not around:
        module.__dict__["forward"] = MethodType(_wrapper(function), module)
    elif _wrapped_by_us(innermost := around[-1]) is None:
        for cell in getattr(innermost, "__closure__", None) or ():
            if cell.cell_contents is function:
                cell.cell_contents = innermost.__wrapped__ = _wrapper(function)


def adopt(module: Any) -> None:
    """For a patched module, whenever it may have been given TRL's forward."""
    plan, function = module.__dict__[PLAN], fused_forward(module)
    if function is None or (plan.adopted is not None and plan.adopted.function is function):
        return
    fallback = versions.fallback_cell(function)
    if fallback is not None and fallback.cell_contents == MethodType(base_class(module).forward, module):
        fallback.cell_contents = MethodType(type(module).forward, module)
    _wrap(module, function)
    heads = (name for name, each in module.named_modules() if each is module.get_output_embeddings())
    skips_head = "head" in plan.skip or "loss" in plan.skip or any(leaves_out(plan.skip, name) for name in heads)
    plan.adopted, plan.reached_through = FusedForward(function, plan.skip, skips_head), id(module.__dict__["forward"])
    plan.adopted.patch_reference(module)
