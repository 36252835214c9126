"""Finds the places in a forward's syntax tree where several steps can be one op, and puts a helper's call there.

Each helper means the same as the code that it replaces, and runs that code where its op does not apply. Each function
here returns whether it changed the tree. Loops are left alone: their shapes tend to differ on every pass.
"""

import ast
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from . import activations, fork, head, linears, mlp, norms, recurrent, rotary

HELPERS = {
    "_jg_linears": linears.linears,
    "_jg_mlp": mlp.mlp,
    "_jg_gated": activations.gated,
    "_jg_add_norm": norms.add_norm,
    "_jg_fork": fork.fork,
    "_jg_rotate": rotary.rotate,
    "_jg_norm_rotate": rotary.norm_rotate,
    "_jg_convolve": recurrent.convolve,
    "_jg_delta_rule": recurrent.delta_rule,
    "_jg_split": recurrent.split,
    "_jg_join": recurrent.join,
    "_jg_documents": recurrent.documents,
    "_jg_project": head.project,
    "_jg_softcap": head.softcap,
    "_jg_loss": head.loss,
}
_REPEATED = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_OPAQUE = (*_REPEATED, ast.Lambda, ast.FunctionDef, ast.ClassDef)
_UNSURE = (*_OPAQUE, ast.IfExp, ast.BoolOp)


def _nodes(node: ast.AST, opaque: tuple[type, ...] = _OPAQUE) -> Iterator[Any]:
    """The descendants that run at most once, innermost first."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, opaque):
            yield from _nodes(child, opaque)
            yield child


def _blocks(tree: ast.FunctionDef) -> list[list[Any]]:
    owners = [tree, *(node for node in _nodes(tree) if isinstance(node, (ast.If, ast.With)))]
    return [block for owner in owners for block in (owner.body, getattr(owner, "orelse", []))]


def _uses(node: ast.AST, name: str) -> int:
    return sum(isinstance(each, ast.Name) and each.id == name for each in ast.walk(node))


def _become(node: Any, other: Any) -> None:
    """Changes a node in place, so that its parent need not be known. It keeps its line."""
    fields = {name: getattr(other, name) for name in other._fields}
    node.__class__ = type(other)
    node.__dict__.update(fields)


def _name(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _call(helper: str, *args: Any, **keywords: Any) -> ast.Call:
    return ast.Call(_name(helper), list(args), [ast.keyword(*each) for each in keywords.items()])


def _calls(node: Any, callees: Collection[str], count: int = 1) -> bool:
    """Whether the node calls one of `callees` with `count` plain arguments."""
    if not isinstance(node, ast.Call) or node.keywords or len(node.args) != count:
        return False
    return ast.unparse(node.func) in callees and not any(isinstance(arg, ast.Starred) for arg in node.args)


def _target(statement: Any) -> str | None:
    """The variable of `variable = value`."""
    simple = isinstance(statement, ast.Assign) and len(statement.targets) == 1
    return statement.targets[0].id if simple and isinstance(statement.targets[0], ast.Name) else None


def mlps(tree: ast.FunctionDef, layers: Collection[str], activations: Collection[str]) -> bool:
    """`down(activation(gate(x)) * up(x))`."""
    found = False
    for node in [node for node in _nodes(tree) if _calls(node, layers)]:
        product: Any = node.args[0]
        if isinstance(product, ast.BinOp) and isinstance(product.op, ast.Mult) and _calls(product.left, activations):
            active: Any = product.left
            halves: list[Any] = [active.args[0], product.right]
            gate, up = halves
            if all(_calls(each, layers) and isinstance(each.args[0], ast.Name) for each in halves):
                if gate.args[0].id == up.args[0].id:
                    parts = (gate.func, up.func, node.func, active.func)
                    _become(node, _call("_jg_mlp", _name("self"), gate.args[0], *parts))
                    found = True
    return found


def _heads_shape(places: list[tuple[Any, Any]], run: list[Any]) -> str | None:
    """The variable in `layer(x).view(variable).transpose(1, 2)`, if each statement's value is that."""
    shapes = set()
    for statement, call in places:
        pattern = re.escape(ast.unparse(call)) + r"\.view\((\w+_shape)\)\.transpose\(1, 2\)"
        shapes.add(match[1] if (match := re.fullmatch(pattern, ast.unparse(statement.value))) else None)
    shape = shapes.pop()
    return shape if shape and not shapes and sum(_uses(each, shape) for each in run) == len(places) else None


def shared_inputs(tree: ast.FunctionDef, callees: Collection[str]) -> bool:
    """`first(x)`, `second(x)` and so on, in a run of plain statements that do nothing else with x."""
    found = 0
    for block in _blocks(tree):
        uses: dict[str, list[tuple[Any, Any]]] = {}
        for statement in (each for each in block if isinstance(each, (ast.Assign, ast.Return))):
            for node in _nodes(statement, _UNSURE):
                if _calls(node, callees) and isinstance(node.args[0], ast.Name):
                    uses.setdefault(node.args[0].id, []).append((statement, node))
        for variable, places in uses.items():
            start, (last, _) = block.index(places[0][0]), places[-1]
            run = block[start : block.index(last)]
            alone = sum(_uses(each, variable) for each in (*run, last.value)) == len(places)
            if len(places) > 1 and alone and all(isinstance(each, ast.Assign) for each in run):
                names = [f"_jg_output{found + index}" for index in range(len(places))]
                call = _call("_jg_linears", _name("self"), _name(variable), *(node.func for _, node in places))
                if shape := _heads_shape(places, block[start : block.index(last) + 1]):
                    call.keywords = [ast.keyword("heads", _name(shape))]
                    places = [(statement, statement.value) for statement, _ in places]
                targets = ast.Tuple([ast.Name(name, ast.Store()) for name in names], ast.Store())
                block.insert(start, ast.copy_location(ast.Assign([targets], call), block[start]))
                for name, (_, node) in zip(names, places, strict=True):
                    _become(node, _name(name))
                found += len(names)
    return found > 0


def lone_linears(tree: ast.FunctionDef, callees: Collection[str]) -> bool:
    """Any other `layer(x)`. It follows `shared_inputs`."""
    calls = [node for node in _nodes(tree) if _calls(node, callees)]
    for call in calls:
        _become(
            call,
            ast.Subscript(_call("_jg_linears", _name("self"), call.args[0], call.func), ast.Constant(0), ast.Load()),
        )
    return bool(calls)


def gates(tree: ast.FunctionDef, callees: Collection[str]) -> bool:
    """`activation(gate) * up`, in either order."""
    found = False
    for node in list(_nodes(tree)):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            left, right = node.left, node.right
            if isinstance(left, ast.Call) and _calls(left, callees):
                _become(node, _call("_jg_gated", left.func, left.args[0], right))
            elif isinstance(right, ast.Call) and _calls(right, callees):
                _become(node, _call("_jg_gated", right.func, up=left, gate=right.args[0]))
            found |= isinstance(node, ast.Call)
    return found


def residuals(tree: ast.FunctionDef, callees: Collection[str]) -> bool:
    """`total = a + b`, perhaps `residual = total`, and then a statement that is sure to call `norm(total)`."""
    found = 0
    for block in _blocks(tree):
        for index, statement in enumerate(block):
            total, value = _target(statement), getattr(statement, "value", None)
            if total is None or not (isinstance(value, ast.BinOp) and isinstance(value.op, ast.Add)):
                continue
            later = (s for s in block[index + 1 :] if not (_target(s) and ast.unparse(s.value) == total))
            if not isinstance(following := next(later, None), (ast.Assign, ast.Return)):
                continue
            for node in _nodes(following, _UNSURE):
                if _calls(node, callees) and ast.unparse(node.args[0]) == total:
                    normed = f"_jg_normed{(found := found + 1)}"
                    statement.targets = [ast.Tuple([ast.Name(normed, ast.Store()), *statement.targets], ast.Store())]
                    _become(value, _call("_jg_add_norm", node.func, value.left, value.right))
                    _become(node, _name(normed))
                    break
    return found > 0


def _only_added(tree: ast.FunctionDef, name: str) -> bool:
    """Whether the variable is read only as a term of sums, which cannot change its tensor."""
    terms = []
    for node in ast.walk(tree):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            terms += [node.left, node.right]
        elif isinstance(node, ast.AugAssign) and _uses(node.target, name):
            return False
        elif _calls(node, ["_jg_add_norm"], 3):
            terms += node.args  # type: ignore[attr-defined]
    reads = (n for n in ast.walk(tree) if isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Load))
    return all(node in terms for node in reads)


def forks(tree: ast.FunctionDef, callees: Collection[str]) -> bool:
    """`residual = x`, and then `x = norm(x)`. It follows `residuals`."""
    found = False
    for block in _blocks(tree):
        for first, second in list(itertools.pairwise(block)):
            residual, x = _target(first), _target(second)
            if not (residual and x and _calls(second.value, callees) and _only_added(tree, residual)):
                continue
            if ast.unparse(first.value) == ast.unparse(second.value.args[0]) == x:
                second.targets = [ast.Tuple([*second.targets, *first.targets], ast.Store())]
                _become(second.value, _call("_jg_fork", second.value.func, first.value))
                block.remove(first)
                found = True
    return found


_COUNT = (
    r"if position_ids is None:\n    (\w+) = \w+\.get_seq_length\(\) if \w+ is not None else 0\n"
    r"    position_ids = torch\.arange\(\w+\.shape\[1\], device=[\w.]+\) \+ \1\n"
)
_COUNTING = re.compile(_COUNT + r"    position_ids = position_ids\.unsqueeze\(0\)")
_COUNTING_ON_AXES = re.compile(
    _COUNT + r"    position_ids = position_ids\.view\(1, 1, -1\)\.expand\(4, .*\nelif .*\n.*\n"
    r"if position_ids\.ndim == 3 and position_ids\.shape\[0\] == 4:\n"
    r"    (\w+) = position_ids\[0\]\n    position_ids = position_ids\[1:\]\nelse:\n    \2 = None"
)


def counted_axes(tree: ast.FunctionDef) -> bool:
    """As `counted_positions`, for a model with three axes of positions. The optional fourth is the masks'."""
    pairs: Any = itertools.pairwise(tree.body)
    for first, second in pairs:
        if _COUNTING_ON_AXES.fullmatch(f"{ast.unparse(first)}\n{ast.unparse(second)}"):
            first.body[-1].value.args[0].value = 3
            return True
    return False


def counted_positions(tree: ast.FunctionDef) -> bool:
    """Positions that a model counts itself hold no packing, so its masks get only those that its caller gave.

    To look for packing, transformers waits for the GPU.
    """
    default = next((statement for statement in tree.body if _COUNTING.fullmatch(ast.unparse(statement))), None)
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == "position_ids"]
    if default is None or sum(isinstance(node.ctx, ast.Store) for node in names) != 2:
        return False
    index, passed = tree.body.index(default), []
    for node in (node for statement in tree.body[index + 1 :] for node in ast.walk(statement)):
        if isinstance(node, ast.Call) and re.fullmatch(r"create_\w+_mask|mask_function", ast.unparse(node.func)):
            passed += [keyword.value for keyword in node.keywords]
        elif isinstance(node, ast.Assign) and _target(node) == "mask_kwargs" and isinstance(node.value, ast.Dict):
            passed += node.value.values
    for node in (given := [node for node in names if node in passed]):
        node.id = "_jg_positions"
    keep = ast.Assign([ast.Name("_jg_positions", ast.Store())], _name("position_ids"))
    tree.body.insert(index, ast.copy_location(keep, default))
    return bool(given)


def _norm_before(statements: list[Any], variable: str, callees: Collection[str]) -> tuple[Any, bool] | None:
    """The call in `variable = norm(x)` or `variable = norm(x).transpose(1, 2)`, if that was the variable's last use."""
    last = next((s for s in reversed(statements) if _uses(s, variable)), None)
    if last is None or _target(last) != variable:
        return None
    swapped = isinstance(last.value, ast.Call) and ast.unparse(last.value).endswith(").transpose(1, 2)")
    call = last.value.func.value if swapped else last.value
    return (call, swapped) if _calls(call, callees) else None


def normed_rotations(tree: ast.FunctionDef, function: str, callees: Collection[str]) -> bool:
    """`q, k = function(q, k, cos, sin)`, where q and k come straight from norms."""
    found = False
    for block in _blocks(tree):
        for index, statement in enumerate(block):
            if not (isinstance(statement, ast.Assign) and _calls(statement.value, [function], 4)):
                continue
            call: Any = statement.value
            names = [ast.unparse(arg) for arg in call.args[:2]]
            if [ast.unparse(target) for target in statement.targets] != [ast.unparse(ast.parse(", ".join(names)))]:
                continue
            q, k = (_norm_before(block[:index], name, callees) for name in names)
            if q and k and q[1] == k[1] and all(_uses(statement, name) == 2 for name in names):
                norms = (q[0].func, k[0].func, ast.Constant(q[1]))
                _become(call, _call("_jg_norm_rotate", _name("self"), call.func, *call.args, *norms))
                for norm, _ in (q, k):
                    _become(norm, norm.args[0])
                found = True
    return found


def _route(tree: ast.FunctionDef, helper: str, matches: Callable[[Any], bool]) -> bool:
    """`function(...)` becomes `helper(self, function, ...)`."""
    calls = [node for node in _nodes(tree) if isinstance(node, ast.Call) and matches(node)]
    for call in calls:
        call.func, call.args = _name(helper), [_name("self"), call.func, *call.args]
    return bool(calls)


def rotations(tree: ast.FunctionDef, function: str) -> bool:
    return _route(tree, "_jg_rotate", lambda call: _calls(call, [function], 4))


def convolutions(tree: ast.FunctionDef, functions: Collection[str]) -> bool:
    return _route(tree, "_jg_convolve", lambda call: ast.unparse(call.func) in functions)


_REPEATING = re.compile(
    r"if self\.num_v_heads // self\.num_k_heads > 1:"
    + r"\n    (\w+) = \w+\.repeat_interleave\(self\.num_v_heads // self\.num_k_heads, dim=2\)" * 2
)


def delta_rules(tree: ast.FunctionDef, functions: Collection[str]) -> bool:
    """Also the copies around them: repeated heads, and the cutting and joining that only speculative decoding needs."""
    calls = [
        n for n in _nodes(tree) if isinstance(n, ast.Call) and ast.unparse(n.func) in functions and len(n.args) == 3
    ]
    for index, statement in reversed(list(enumerate(tree.body))):
        if match := _REPEATING.fullmatch(ast.unparse(statement)):
            later = (n for each in tree.body[index + 1 :] for n in ast.walk(each) if isinstance(n, ast.Name))
            if all(any(n in call.args[:2] for call in calls) for n in later if n.id in match.groups()):
                del tree.body[index]
    _route(tree, "_jg_split", lambda call: ast.unparse(call.func) == "torch.tensor_split" and len(call.args) == 2)
    _route(tree, "_jg_join", lambda call: ast.unparse(call).startswith("torch.cat(all_outputs"))
    return _route(tree, "_jg_delta_rule", lambda call: call in calls)


def handed_documents(tree: ast.FunctionDef, callees: Collection[str]) -> bool:
    """`layer(..., mask=mask)` also gets the documents that the forward's `position_ids` mark."""
    calls = [node for node in _nodes(tree) if isinstance(node, ast.Call) and ast.unparse(node.func) in callees]
    if "position_ids" not in (arg.arg for arg in (*tree.args.args, *tree.args.kwonlyargs)):
        return False
    for call in calls:
        given = {each.arg: each.value for each in call.keywords if each.arg and isinstance(each.value, ast.Name)}
        call.keywords.append(ast.keyword(None, _call("_jg_documents", call.func, _name("position_ids"), **given)))
    return bool(calls)


def losses(tree: ast.FunctionDef) -> bool:
    return _route(tree, "_jg_loss", lambda call: ast.unparse(call.func) == "self.loss_function")


def _softcaps(tree: ast.FunctionDef, logits: str) -> None:
    steps = rf"{logits} = {logits} / ([\w.]+)\n{logits} = torch\.tanh\({logits}\)\n{logits} = {logits} \* \1"
    for block in _blocks(tree):
        if re.fullmatch(steps, "\n".join(map(ast.unparse, block))):
            _become(block[0].value, _call("_jg_softcap", block[0].value.left, block[0].value.right))
            del block[1:]


def projection(tree: ast.FunctionDef, callee: str) -> bool:
    """`logits = head(hidden)`, where logits are only capped, given to the loss and returned. It follows `losses`."""
    made = [s for s in tree.body if _target(s) and _calls(s.value, [callee])]  # type: ignore[attr-defined]
    if len(made) != 1 or "labels" not in (arg.arg for arg in (*tree.args.args, *tree.args.kwonlyargs)):
        return False
    statement: Any = made[0]
    _softcaps(tree, logits := statement.targets[0].id)
    handed = [node.value for node in _nodes(tree) if isinstance(node, ast.Return)]
    handed += [
        n for n in _nodes(tree) if isinstance(n, ast.Call) and ast.unparse(n.func) in ("_jg_loss", "_jg_softcap")
    ]
    arguments = [arg for n in handed if isinstance(n, ast.Call) for arg in (*n.args, *(k.value for k in n.keywords))]
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.Name)
            and node.id == logits
            and isinstance(node.ctx, ast.Load)
            and node not in arguments
        ):
            return False
    call = statement.value
    _become(call, _call("_jg_project", _name("self"), call.func, call.args[0], _name("labels")))
    return True
