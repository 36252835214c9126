"""Small faults, put into the GPU code of a kernel: masks, bounds, accumulator types and constants."""

import ast
import collections
import functools
import itertools
import random
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.runtime.stored.sources import Source

KINDS = ("mask", "bound", "accumulator", "constant")
_NEIGHBOURS: dict[type, str] = {ast.Lt: "<=", ast.LtE: "<", ast.Gt: ">=", ast.GtE: ">"}
_MASK_PLACES = {"tl.load": 1, "tl.store": 2, "tl.where": 0}
_HALVES = ("tl.bfloat16", "tl.float16")
_ROUNDED = "__uint_as_float(__float_as_uint({}) & 0xffff0000u)"  # to bfloat16's digits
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
    file: str  # its name in a tree
    line: int
    start: int
    end: int
    new: str


def _files(candidate: Candidate) -> dict[str, str]:
    return candidate.source.named(candidate.entry_point)


class Mutant(NamedTuple):
    original: Candidate
    mutation: Mutation

    @property
    def candidate(self) -> Candidate:
        edit, entry_point, files = self.mutation, self.original.entry_point, _files(self.original)
        files[edit.file] = files[edit.file][: edit.start] + edit.new + files[edit.file][edit.end :]
        return self.original.with_source(Source.at(entry_point, files))

    @property
    def record(self) -> dict[str, str]:
        edit, source, kernel = self.mutation, _files(self.original)[self.mutation.file], self.original.name
        file = edit.file if edit.file in self.original.files else f"{kernel}.{edit.file.rpartition('.')[2]}"
        claim = {"kernel": kernel, "where": f"{file}:{edit.line}", "class": self.original.classes[0], "kind": edit.kind}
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


_parse = functools.cache(ast.parse)


def _used_names(files: Mapping[str, str]) -> set[str]:
    """Those that `launch` leads to. A fault in a shared function that the kernel never calls would test nothing."""
    definitions = collections.defaultdict(list)
    for text in (text for name, text in files.items() if name.endswith(".py")):
        for node in _parse(text).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                definitions[node.name].append(node)
    used, pending = set(), ["launch"]
    while pending:
        if (name := pending.pop()) not in used:
            used.add(name)
            pending += [part.id for node in definitions[name] for part in ast.walk(node) if isinstance(part, ast.Name)]
    return used


def _triton_mutations(file: str, source: str, used: Collection[str]) -> Iterator[Mutation]:
    lines = source.splitlines(keepends=True)
    starts = [0, *itertools.accumulate(map(len, lines))]

    def place(line: int | None, byte: int | None) -> int:
        assert line is not None
        return starts[line - 1] + len(lines[line - 1].encode()[:byte].decode())

    for function in _parse(source).body:
        if not isinstance(function, ast.FunctionDef) or function.name not in used:
            continue
        if "triton.jit" in "".join(map(ast.unparse, function.decorator_list)):
            for node in itertools.chain(*map(ast.walk, function.body)):
                for kind, old, new in _edits(node):
                    start, end = place(old.lineno, old.col_offset), place(old.end_lineno, old.end_col_offset)
                    if source[start:end] != new:
                        yield Mutation(kind, file, old.lineno, start, end, new)


def _cuda_mutations(file: str, source: str) -> Iterator[Mutation]:
    code = re.sub(r"//.*|#.*", lambda comment: "\0" * len(comment[0]), source)
    for kind, pattern, new in _CUDA_RULES:
        for found in re.finditer(pattern, code):
            yield Mutation(kind, file, code.count("\n", 0, found.start()) + 1, *found.span(), found.expand(new))


def mutations(candidate: Candidate) -> list[Mutation]:
    """In every file of its tree that the kernel reaches."""
    files, found = _files(candidate), list[Mutation]()
    used = _used_names(files)
    for name, text in files.items():
        found += _triton_mutations(name, text, used) if name.endswith(".py") else _cuda_mutations(name, text)
    return list(dict.fromkeys(found))


def _in_turns(lists: Sequence[Sequence[Mutant]]) -> list[Mutant]:
    return [each for turn in itertools.zip_longest(*lists) for each in turn if each]


def _spread(mutants: Sequence[Mutant], key: Callable[[Mutation], str]) -> list[list[Mutant]]:
    groups = collections.defaultdict(list)
    for mutant in mutants:
        groups[key(mutant.mutation)].append(mutant)
    return list(groups.values())


def mutants(originals: Sequence[Candidate], seed: int) -> list[Mutant]:
    """All there are, in an order of which any beginning is spread evenly over kernels, kinds and files."""
    chance, by_kernel = random.Random(seed), []
    for original in originals:
        chance.shuffle(found := [Mutant(original, each) for each in mutations(original)])
        kinds = [_spread(same, lambda each: each.file) for same in _spread(found, lambda each: each.kind)]
        chance.shuffle(kinds)
        for files in kinds:
            chance.shuffle(files)
        by_kernel.append(_in_turns(list(map(_in_turns, kinds))))
    return _in_turns(by_kernel)
