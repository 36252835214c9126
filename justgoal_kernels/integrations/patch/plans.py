"""A patched module's plan chooses the function for each call, and tells the report what that would be now."""

import inspect
from typing import Any, NamedTuple

import torch

from .fastpath import Replacement, SitePath, note
from .fp8 import copies, settings
from .guards import Guard, all_of
from .rewrite import Rewriter


class Status(NamedTuple):
    part: str
    op: str
    reason: str | None  # why the op does not run


class Plan:
    finish: Any = None
    methods: Any = None
    tree: Any = None  # of the original forward, if the plan edits it

    def __init__(self, original: Any, skip: tuple[str, ...]) -> None:
        self.original, self.skip = original, skip
        self._function = inspect.unwrap(original)
        self._code = self._function.__code__
        self.least_fp8_experts = settings.min_size(skip, "fp8_moe")  # read here, where no compiler has to trace that
        self.fp8_copies = copies.Kept() if settings.is_on(skip) and copies.PART not in skip else None
        self.notes: dict[str, str | None] = {}  # by op: why its latest call ran the model's own code
        self.reached_through: int | None = None  # the id of another library's forward that has called ours
        self.adopted: Any = None  # what stands for a trainer's forward: it has a `status`, and can `release` a module

    def was_made_for(self, forward: Any) -> bool:
        """Reloading a file may give the same function other code."""
        return forward is self.original and self._function.__code__ is self._code

    def choose(self, module: Any) -> Any:
        raise NotImplementedError

    def status(self, module: Any) -> list[Status]:
        raise NotImplementedError

    def __deepcopy__(self, memo: Any) -> "Plan":
        """For a class that another library has put on top of ours, and that copies its instances itself."""
        return self


class ModulePlan(Plan):
    def __init__(self, original: Any, skip: tuple[str, ...], part: str, replacement: Replacement) -> None:
        super().__init__(original, skip)
        op, compute, self.guard, self.detail, self._status = replacement
        self.part, self.op = part, op
        _, *names = inspect.signature(original).parameters

        def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
            by_keyword = names[len(args) : len(args) + len(kwargs)] if kwargs else ()
            fits = not kwargs or set(by_keyword) == set(kwargs)
            result = compute(module, *args, *[kwargs[name] for name in by_keyword]) if fits else None
            note(module, op, "its arguments are not like those of the probe" if result is None else None)
            return original(module, *args, **kwargs) if result is None else result

        self._forward = forward

    def choose(self, module: Any) -> Any:
        return self.original if self.guard(module) else self._forward

    def status(self, module: Any) -> list[Status]:
        obstacle, found = self.guard(module), [(self.part, self.op, self.notes.get(self.op)), *self._status(module)]
        return list({op: Status(part, op, obstacle or reason) for part, op, reason in found}.values())


class SitePlan(Plan):
    """It has a guard for each of the rewriter's callees, and knows which of them each path looked for."""

    def __init__(
        self, skip: tuple[str, ...], rewriter: Rewriter, guards: list[Guard], needs: dict[SitePath, list[Guard]]
    ) -> None:
        super().__init__(rewriter.original, skip)
        self._rewriter, self._guards, self._needs = rewriter, guards, needs
        self.paths, self.tree = rewriter.best.fused, rewriter.tree
        self.finish = next((path.finish for path in self.paths if path.finish), None)
        self.methods = next((path.methods for path in self.paths if path.methods), None)

    def choose(self, module: Any) -> Any:
        reasons = [guard(module) for guard in self._guards]
        if any(reasons) or torch.compiler.is_dynamo_compiling():
            return self._rewriter.forward(tuple([reason is None for reason in reasons]))
        return self._rewriter.best.forward

    def status(self, module: Any) -> list[Status]:
        variant = self._rewriter.variant(tuple(guard(module) is None for guard in self._guards))
        found = {op: Status(path.part, op, self.notes.get(op)) for path in variant.fused for op in path.ops}
        for path in self.paths:
            if path.around and path.part in self.notes:  # only a call shows whether it applies
                found[path.part] = Status(path.part, path.part, self.notes[path.part])
            reason = all_of(*self._needs[path], *self._guards)(module)
            for op in (op for op in path.ops if op not in found):
                found[op] = Status(op if op in path.also else path.part, op, reason)
        waiting = [Status(path.part, *each) for path in self._needs for each in path.status(module)]
        return [*found.values(), *dict.fromkeys(waiting)]
