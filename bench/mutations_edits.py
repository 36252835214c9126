"""Small faults, put into the GPU code of a kernel: masks, bounds, accumulator types and constants."""

import ast
import dataclasses
import itertools
import random
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from justgoal_kernels import triton_lib
from justgoal_kernels.gate.candidate import TRITON_LIB, Candidate
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.files import CSRC, PACKAGE, read_text
from justgoal_kernels.runtime.fingerprint import definitions

KINDS = ("mask", "bound", "accumulator", "constant")
_NEIGHBOURS: dict[type, str] = {ast.Lt: "<=", ast.LtE: "<", ast.Gt: ">=", ast.GtE: ">"}
_MASK_PLACES = {"tl.load": 1, "tl.store": 2, "tl.where": 0}
_HALVES = ("tl.bfloat16", "tl.float16")
_ROUNDED = "__uint_as_float(__float_as_uint({}) & 0xffff0000u)"  # to bfloat16's digits
_HELPERS_IMPORTS = """\
import math
from typing import Any, Callable, Iterator, NamedTuple, Sequence, cast
import torch
import triton
import triton.language as tl
from torch import Tensor
from justgoal_kernels.launch import cdiv, matmul, next_power_of_2, run_triton, scratch, target, tiles
"""
_CUDA_RULES = (
    ("mask", r"(?<=if \()[^()&|]+ && ", ""),
    ("mask", r"\bmine\(\w+\)", "true"),
    ("bound", r" < ", " <= "),
    ("bound", r" >= ", " > "),
    ("bound", r" < (\w+)(?=[;)])", r" < \1 - 1"),
    ("accumulator", r"(?<=\+= )[^,;()]+(?=[,;])", _ROUNDED.format(r"\g<0>")),
    ("accumulator", r"(?<=\+= )\([^,;]+(?=;)", _ROUNDED.format(r"\g<0>")),
    ("constant", r"\b0\.0f", "0.01f"),
    ("constant", r"\b1\.0f", "1.01f"),
    ("constant", r"(?<=== )0\b", "1"),
)


class Mutation(NamedTuple):
    kind: str
    file: str  # "python" or "cuda"
    line: int
    start: int
    end: int
    new: str


class Mutant(NamedTuple):
    original: Candidate
    mutation: Mutation

    @property
    def candidate(self) -> Candidate:
        edit, source = self.mutation, getattr(self.original, self.mutation.file)
        return dataclasses.replace(self.original, **{edit.file: source[: edit.start] + edit.new + source[edit.end :]})

    @property
    def record(self) -> dict[str, str]:
        edit, source = self.mutation, getattr(self.original, self.mutation.file)
        where = f"{self.original.name}.{'py' if edit.file == 'python' else 'cu'}:{edit.line}"
        claim = {"where": where, "class": self.original.classes[0], "kind": edit.kind}
        return claim | {
            "old": source[edit.start : edit.end],
            "new": edit.new,
            "line": source.split("\n")[edit.line - 1].strip(),
        }


def _call_edits(node: ast.Call) -> Iterator[tuple[str, ast.expr, str]]:
    name, args = ast.unparse(node.func), node.args
    if len(args) > _MASK_PLACES.get(name, len(args)):
        yield "mask", args[_MASK_PLACES[name]], "True"
    if name == "tl.cdiv":
        yield "bound", node, f"(({ast.unparse(args[0])}) // ({ast.unparse(args[1])}))"
    if name in ("range", "tl.range", "tl.static_range"):
        stop = args[min(len(args) - 1, 1)]
        yield "bound", stop, f"({ast.unparse(stop)}) - 1"
    if name in ("tl.sum", "tl.dot", "tl.max"):
        yield from (("accumulator", node, f"{ast.unparse(node)}.to({half}).to(tl.float32)") for half in _HALVES)


def _edits(node: ast.AST) -> Iterator[tuple[str, ast.expr, str]]:
    """Each is a kind, the expression to replace, and its replacement."""
    if isinstance(node, ast.Call):
        yield from _call_edits(node)
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd):
        yield from (("mask", node, f"({ast.unparse(side)})") for side in (node.left, node.right))
    elif isinstance(node, ast.Compare) and len(node.ops) == 1 and type(node.ops[0]) in _NEIGHBOURS:
        left, right = ast.unparse(node.left), ast.unparse(node.comparators[0])
        yield "bound", node, f"({left}) {_NEIGHBOURS[type(node.ops[0])]} ({right})"
        yield "bound", node.comparators[0], f"({right}) - 1"
    elif isinstance(node, ast.Attribute) and ast.unparse(node) == "tl.float32":
        yield from (("accumulator", node, half) for half in _HALVES)
    elif isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add):
        yield "accumulator", node.value, f"({ast.unparse(node.value)}).to(tl.bfloat16).to(tl.float32)"
    elif isinstance(node, ast.Constant) and type(node.value) is float:
        yield "constant", node, repr(node.value * 1.01 or 0.01)
    elif isinstance(node, ast.BinOp):
        for side in (node.left, node.right):
            # Integers elsewhere are axes and indices, whose change the compiler refuses.
            if isinstance(side, ast.Constant) and type(side.value) is int:
                yield "constant", side, str(side.value + 1)
            elif isinstance(side, ast.Name) and (side.id.isupper() or side.id in ("eps", "offset")):
                yield "constant", side, f"({side.id} + 1)" if side.id.isupper() else f"({side.id} * 2)"


def _triton_mutations(source: str) -> Iterator[Mutation]:
    lines = source.splitlines(keepends=True)
    starts = [0, *itertools.accumulate(map(len, lines))]

    def place(line: int | None, byte: int | None) -> int:
        assert line is not None
        return starts[line - 1] + len(lines[line - 1].encode()[:byte].decode())

    for function in ast.parse(source).body:
        if isinstance(function, ast.FunctionDef) and "triton.jit" in "".join(map(ast.unparse, function.decorator_list)):
            for node in itertools.chain(*map(ast.walk, function.body)):
                for kind, old, new in _edits(node):
                    start, end = place(old.lineno, old.col_offset), place(old.end_lineno, old.end_col_offset)
                    if source[start:end] != new:
                        yield Mutation(kind, "python", old.lineno, start, end, new)


def _cuda_mutations(source: str) -> Iterator[Mutation]:
    code = re.sub(r"//.*|#.*", lambda comment: "\0" * len(comment[0]), source)
    for kind, pattern, new in _CUDA_RULES:
        for found in re.finditer(pattern, code):
            yield Mutation(kind, "cuda", code.count("\n", 0, found.start()) + 1, *found.span(), found.expand(new))


def mutations(candidate: Candidate) -> list[Mutation]:
    return list(dict.fromkeys([*_triton_mutations(candidate.python), *_cuda_mutations(candidate.cuda or "")]))


def _helpers(names: Sequence[str]) -> list[str]:
    """These parts of triton_lib, each after those it uses. Public classes would fail the gate, so are imported."""
    texts: dict[str, str] = {}
    for text in definitions(PACKAGE / "triton_lib" / "__init__.py", names):
        name = re.findall(r"^(?:def |class )?(\w+)", text, re.MULTILINE)[0]
        if texts.setdefault(name, text) != text:
            raise UsageError(f"two files of triton_lib define {name}, so one kernel cannot hold both")
    ordered: list[str] = []

    def add(name: str) -> None:
        if (text := texts.pop(name, None)) is None:
            return
        if text.startswith("class ") and name in triton_lib.__all__:
            text = f"from {TRITON_LIB} import {name}"
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Name):
                add(node.id)
        ordered.append(text)

    for name in names:
        add(name)
    return ordered


def with_helpers(candidate: Candidate) -> Candidate:
    """For a kernel that leaves all its GPU code to headers or triton_lib: the same, with that code copied in."""
    if mutations(candidate):
        return candidate
    if candidate.cuda:
        cuda = re.sub(r'#include "(.+)"', lambda m: read_text(CSRC / m[1]).replace("#pragma once", ""), candidate.cuda)
        return dataclasses.replace(candidate, name=f"{candidate.name}+helpers", cuda=cuda)
    nodes = [node for node in ast.parse(candidate.python).body if getattr(node, "module", None) == TRITON_LIB]
    if len(nodes) != 1 or not isinstance(node := nodes[0], ast.ImportFrom):
        return candidate
    helpers = _helpers([alias.name for alias in node.names])
    lines = candidate.python.split("\n")
    lines[node.lineno - 1 : node.end_lineno] = [_HELPERS_IMPORTS, *helpers]
    return dataclasses.replace(candidate, name=f"{candidate.name}+helpers", python="\n".join(lines))


def _in_turns(lists: Sequence[Sequence[Mutant]]) -> list[Mutant]:
    return [each for turn in itertools.zip_longest(*lists) for each in turn if each]


def mutants(originals: Sequence[Candidate], seed: int) -> list[Mutant]:
    """All there are, in an order of which any beginning is spread evenly over kernels and kinds."""
    chance, by_kernel = random.Random(seed), []
    for original in originals:
        chance.shuffle(found := [Mutant(original, each) for each in mutations(original)])
        kinds = chance.sample(KINDS, len(KINDS))
        by_kernel.append(_in_turns([[each for each in found if each.mutation.kind == kind] for kind in kinds]))
    return _in_turns(by_kernel)
