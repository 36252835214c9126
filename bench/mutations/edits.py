"""Small faults, put into the GPU code of a kernel: masks, bounds, accumulator types and constants."""

import ast
import collections
import functools
import itertools
import random
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.runtime.stored.sources import SHARED, Source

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
    ("bound", r" - 1(?=\) / )", ""),  # of a division that rounds up
    ("bound", r"\bsetp\.lt\b", "setp.le"),
    ("accumulator", r"(?<=\+= )[^,;()]+(?=[,;])", _ROUNDED.format(r"\g<0>")),
    ("accumulator", r"(?<=\+= )\([^,;]+(?=;)", _ROUNDED.format(r"\g<0>")),
    ("constant", r"\b0\.0f", "0.01f"),
    ("constant", r"\b1\.0f", "1.01f"),
    ("constant", r"(?<=== )0\b", "1"),
    # The operands of inline assembly: a coordinate or a size, a copy's destination, a value, and the sign of a wgmma.
    ("constant", r'(?<="r"\()\w+(?=\))', r"\g<0> + 1"),
    ("constant", r"\bshared_address\(to\)", r"\g<0> + 128"),
    ("constant", r'(?<="f"\()\w+(?=\))', r"\g<0> * 1.01f"),
    ("constant", r"(?<=add, )1(?=, 1)", "-1"),
)
_CUDA_DEFINITION = re.compile(r"^(?:struct (?:alignas\(.*\) )?|DEVICE [^(]*?)(\w+)(?: \{|\()", re.MULTILINE)
_PRIMITIVE_INCLUDE = re.compile(r'(?<=#include ")\w+\.cuh')
_PRIMITIVES = f"{SHARED}/csrc/"  # where a mutant keeps its own copy of them


class Mutation(NamedTuple):
    kind: str
    file: str  # its name in the mutant's tree
    line: int
    start: int
    end: int
    new: str


@functools.cache
def _files(candidate: Candidate) -> Mapping[str, str]:
    """With the primitives as files of its tree, so that they can be edited like any other."""
    primitives = {_PRIMITIVES + name: text for name, text in candidate.source.primitives.items()}
    files = candidate.source.named(candidate.entry_point) | primitives
    return {name: _PRIMITIVE_INCLUDE.sub(rf"{_PRIMITIVES}\g<0>", text) for name, text in files.items()}


class Mutant(NamedTuple):
    original: Candidate
    mutation: Mutation

    @property
    def candidate(self) -> Candidate:
        edit, entry_point, files = self.mutation, self.original.entry_point, dict(_files(self.original))
        files[edit.file] = files[edit.file][: edit.start] + edit.new + files[edit.file][edit.end :]
        return self.original.with_source(Source.at(entry_point, files))

    @property
    def path(self) -> str:
        """Of the edited file: a primitive's in the repository, and any other's in generated/."""
        file = self.mutation.file
        if file.startswith(_PRIMITIVES):
            return file.removeprefix(f"{SHARED}/")
        return file if file in self.original.files else f"{self.original.name}.{file.rpartition('.')[2]}"

    @property
    def record(self) -> dict[str, str]:
        edit, source, kernel = self.mutation, _files(self.original)[self.mutation.file], self.original.name
        return {
            "kernel": kernel,
            "where": f"{self.path}:{edit.line}",
            "class": self.original.classes[0],
            "kind": edit.kind,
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


def _blanked(text: str) -> str:
    return re.sub(r".", "\0", text)


def _used_cuda(files: Mapping[str, str]) -> dict[str, str]:
    """The CUDA files, with blanks in place of comments, and of top-level definitions that no kernel leads to."""
    paragraphs = {
        name: re.split(r"(?<=\n\n)(?=\S)", re.sub(r"//.*", lambda comment: _blanked(comment[0]), text))
        for name, text in files.items()
        if not name.endswith(".py")
    }
    unused = {each: set(_CUDA_DEFINITION.findall(each)) for each in itertools.chain(*paragraphs.values())}
    words: set[str] = set()
    while found := [each for each, names in unused.items() if not names or names & words]:
        for each in found:
            words.update(re.findall(r"\w+", each))
            del unused[each]
    return {name: "".join(_blanked(p) if p in unused else p for p in parts) for name, parts in paragraphs.items()}


def _cuda_mutations(file: str, source: str) -> Iterator[Mutation]:
    code = re.sub(r"(?m)^\s*#.*", lambda directive: _blanked(directive[0]), source)
    for kind, pattern, new in _CUDA_RULES:
        for found in re.finditer(pattern, code):
            yield Mutation(kind, file, code.count("\n", 0, found.start()) + 1, *found.span(), found.expand(new))


def mutations(candidate: Candidate) -> list[Mutation]:
    """In every file that the kernel reaches, the primitives too."""
    files, found = _files(candidate), list[Mutation]()
    used, cuda = _used_names(files), _used_cuda(files)
    for name, text in files.items():
        found += _cuda_mutations(name, cuda[name]) if name in cuda else _triton_mutations(name, text, used)
    return list(dict.fromkeys(found))


def mutants(originals: Sequence[Candidate], seed: int) -> Iterator[Mutant]:
    """All there are. The files take turns, and each gives one of the kernel and the kind that have had the fewest.

    Among equals, a kernel of few files goes first, since it gets few turns.
    """
    every = [Mutant(original, each) for original in originals for each in mutations(original)]
    random.Random(seed).shuffle(every)
    by_file = collections.defaultdict(list)
    for mutant in every:
        by_file[mutant.path].append(mutant)
    files = list(by_file.values())
    random.Random(seed).shuffle(files)  # or the long ones would come first
    kernels, kinds = collections.Counter[Candidate](), collections.Counter[str]()
    turns = collections.Counter(original for original, _ in {(each.original, each.path) for each in every})

    def precedence(mutant: Mutant) -> tuple[int, int, int]:
        return kernels[mutant.original], turns[mutant.original], kinds[mutant.mutation.kind]

    while files := [left for left in files if left]:
        for left in files:
            left.remove(mutant := min(left, key=precedence))
            kernels[mutant.original] += 1
            kinds[mutant.mutation.kind] += 1
            yield mutant
