"""Stored JSON, checked against its declared type where it is read. Each error names the file, the entry and the cause.

A record is a TypedDict, a NamedTuple or a dataclass. A GPU node may have nothing but torch, so pydantic is not used.
"""

import collections
import dataclasses
import functools
import json
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

from typing_extensions import NotRequired, get_type_hints, is_typeddict

from ..errors import UsageError
from .files import read_bytes

T = TypeVar("T")


class Rule(NamedTuple):
    """Narrows a type, as in `Annotated[int, Rule("even", is_even)]`."""

    description: str
    holds: Callable[[Any], bool]


def at_least(least: int) -> Rule:
    return Rule(f"at least {least}", lambda value: value >= least)


def among(choices: Iterable[Any]) -> Rule:
    allowed = list(dict.fromkeys(choices))
    return Rule(f"one of {', '.join(map(json.dumps, allowed))}", allowed.__contains__)


POSITIVE = Rule("positive", lambda value: value > 0)
NOT_EMPTY = Rule("non-empty", bool)
CLOSED = "no other keys"  # as `Annotated[Record, CLOSED]`, for what people edit: a misspelt key must not be ignored
Positive = Annotated[float, POSITIVE]
NonNegative = Annotated[float, at_least(0)]
Count = Annotated[int, at_least(0)]

_SCALARS: dict[Any, Rule] = {
    str: Rule("text", lambda value: type(value) is str),
    bool: Rule("true or false", lambda value: type(value) is bool),
    int: Rule("a whole number", lambda value: type(value) in (int, float) and abs(value) <= 2**63 and value % 1 == 0),
    float: Rule("a number", lambda value: type(value) in (int, float) and abs(value) <= sys.float_info.max),
}
_LIST = Rule("a list", lambda value: isinstance(value, list | tuple))
_OBJECT = Rule("an object", lambda value: isinstance(value, dict))
Checker = Callable[[Any, str], Any]  # (value, its place in the record) -> the value in its declared type


def _require(rule: Rule, value: Any, place: str) -> Any:
    if rule.holds(value):
        return value
    if value and isinstance(value, list | dict):
        shown = "a list" if isinstance(value, list) else "an object"
    else:
        shown = json.dumps(value)[:60]
    raise UsageError(f"{place or 'it'} should be {rule.description}, not {shown}")


def _inside(place: str, key: str) -> str:
    return f"{place}.{key}" if place else key


def _record_checker(kind: Any, closed: bool = False) -> Checker:
    """A TypedDict keeps the keys that it does not declare, so that a file can be written back whole."""
    hints = get_type_hints(kind, include_extras=True)
    if is_typeddict(kind):
        optional = {key for key, hint in hints.items() if get_origin(hint) is NotRequired}
    elif dataclasses.is_dataclass(kind):
        fields, absent = dataclasses.fields(kind), dataclasses.MISSING
        optional = {each.name for each in fields if each.default is not absent or each.default_factory is not absent}
    else:
        optional = set(kind._field_defaults)
    checkers, keeps_others = {key: _checker(hint) for key, hint in hints.items()}, is_typeddict(kind)

    def check_record(value: Any, place: str) -> Any:
        _require(_OBJECT, value, place)
        if closed and (unknown := [key for key in value if key not in hints]):
            raise UsageError(f"{place or 'it'} has the unknown key {unknown[0]!r}; it takes {', '.join(hints)}")
        if missing := [key for key in hints if key not in value and key not in optional]:
            raise UsageError(f"{place or 'it'} lacks {', '.join(missing)}")
        checked = {key: each(value[key], _inside(place, key)) for key, each in checkers.items() if key in value}
        return value | checked if keeps_others else kind(**checked)

    return check_record


def _container_checker(origin: Any, arguments: Sequence[Any]) -> Checker:
    items = [_checker(each) for each in arguments if each is not ...]

    def check_mapping(value: Any, place: str) -> dict[str, Any]:
        return {key: items[1](item, _inside(place, key)) for key, item in _require(_OBJECT, value, place).items()}

    def check_sequence(value: Any, place: str) -> Sequence[Any]:
        _require(_LIST, value, place)
        if len(items) > 1 and len(value) != len(items):
            raise UsageError(f"{place} should have {len(items)} entries, not {len(value)}")
        checked = [items[index % len(items)](item, f"{place}[{index}]") for index, item in enumerate(value)]
        return tuple(checked) if ... in arguments else checked  # a row of fixed length stays a list, as in its file

    return check_mapping if origin in (dict, Mapping) else check_sequence


@functools.cache
def _checker(kind: Any) -> Checker:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return lambda value, place: value
    if kind is int:
        return lambda value, place: int(_require(_SCALARS[int], value, place))
    if kind in _SCALARS:
        return functools.partial(_require, _SCALARS[kind])
    if origin is Literal:
        return functools.partial(_require, among(arguments))
    if origin is None:
        return _record_checker(kind)
    if origin is NotRequired:
        return _checker(arguments[0])
    if origin is Annotated:
        base, rule = arguments
        if rule is CLOSED:
            return _record_checker(base, closed=True)
        return lambda value, place: _require(rule, _checker(base)(value, place), place)
    if origin in (Union, types.UnionType):
        (present,) = (_checker(each) for each in arguments if each is not types.NoneType)
        return lambda value, place: None if value is None else present(value, place)
    return _container_checker(origin, arguments)


def check(value: Any, kind: Any, place: str = "") -> Any:
    """The value in the type `kind`, or a `UsageError` that names the entry within `place`."""
    return _checker(kind)(value, place)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice in one object")
    return found


def _integer(digits: str) -> int:
    if len(digits) > 100:
        raise ValueError(f"it holds an integer of {len(digits):,} digits")
    return int(digits)


def parse(text: str | bytes, where: object, kind: type[T], version: int) -> T:
    """A JSON object of this type and format version. `where` names its file."""
    try:
        record = json.loads(text, object_pairs_hook=_without_repeats, parse_int=_integer)
    except RecursionError:
        raise UsageError(f"{where} is nested too deeply") from None
    except ValueError as error:
        raise UsageError(f"{where} is not valid JSON: {error}") from error
    if not isinstance(record, dict):
        raise UsageError(f"{where} should hold a JSON object")
    if record.get("format") != version:
        raise UsageError(f"{where} has format {record.get('format')!r:.60}; this release reads format {version}")
    try:
        checked: T = check(record, kind)
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None
    return checked


def read(path: Path, kind: type[T], version: int) -> T:
    return parse(read_bytes(path), path, kind, version)
