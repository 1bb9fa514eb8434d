"""A file of acceptance criteria, read and checked. See docs/gate.md for its keys."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from attnbench._gate.selection import Wanted
from attnbench._model.errors import InputError, unknown
from attnbench._model.outcome import Identity
from attnbench._model.quantities import parse_count, parse_share
from attnbench._text import read_toml

MAX_CRITERIA = 1000


@dataclass(frozen=True)
class Criterion:
    says: str
    # Where it applies. Names may hold * and ?.
    suite: str = "*"
    device: str = "*"
    cell: Mapping[str, tuple[Wanted, ...]] = field(default_factory=dict)
    any_cell: bool = False
    arm: tuple[str, ...] = ()
    against: str | None = None  # None: the arm's baseline
    metric: str | None = None  # None: the main one
    # What it claims; see CLAIMS.
    claims: Mapping[str, Any] = field(default_factory=dict)
    # Why it may fall short without failing the gate.
    unmet: str = ""
    not_measured: str = ""


@dataclass(frozen=True)
class Criteria:
    title: str
    lines: tuple[Criterion, ...]


def read_criteria(path: Path) -> Criteria:
    document = read_toml(path)
    for key in document:
        if key not in ("title", "criterion"):
            raise InputError(f"{path}: {unknown('key', key, ['title', 'criterion'])}")
    tables = document.get("criterion")
    if not isinstance(tables, list) or not tables or not all(type(t) is dict for t in tables):
        raise InputError(f"{path} holds no criterion; open each with [[criterion]]")
    if len(tables) > MAX_CRITERIA:
        raise InputError(f"{path} holds more than the limit of {MAX_CRITERIA} criteria; split it")
    lines = []
    for number, table in enumerate(tables, 1):
        try:
            lines.append(criterion_of(table))
        except InputError as error:
            raise InputError(f"{path}, criterion {number}: {error}") from None
    return Criteria(str(document.get("title", path.stem)), tuple(lines))


def criterion_of(table: Mapping[str, Any]) -> Criterion:
    readers = {**_FIELDS, **CLAIMS}
    values = {}
    for key, value in table.items():
        if key not in readers:
            raise unknown("key", key, readers)
        try:
            values[key] = readers[key](value)
        except InputError as error:
            raise InputError(f"{key}: {error}") from None
    claims = {key: values.pop(key) for key in table if key in CLAIMS}
    if not claims and not values.get("not_measured"):
        raise InputError(f"it claims nothing; give not_measured or one of {', '.join(CLAIMS)}")
    stated = ", ".join(f"{key} = {value}" for key, value in table.items() if key not in _EXCUSES)
    return Criterion(**{"says": stated or values["not_measured"], **values}, claims=claims)


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{value!r:.60} is not text; write some words in quotes")
    return value.strip()


def _many(value: Any) -> list[Any]:
    if isinstance(value, list | tuple) and not value:
        raise InputError("the list is empty; leave the key out to mean all")
    return list(value) if isinstance(value, list | tuple) else [value]


def _cell(value: Any) -> dict[str, tuple[Wanted, ...]]:
    if not isinstance(value, dict):
        raise InputError('write it like { context = ">=8k", width = [2, 4] }')
    return {axis: tuple(map(Wanted.of, _many(values))) for axis, values in value.items()}


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{value!r:.60} is neither true nor false")
    return value


def _true(value: Any) -> bool:
    if value is not True:
        raise InputError("write true, or leave the key out")
    return True


def _number(value: Any) -> float:
    try:
        number = float(value) if type(value) in (int, float, str) else math.nan
    except ValueError:
        number = parse_count(value) if value[-1:] in ("k", "M") else math.nan
    except OverflowError:
        number = math.inf
    if not math.isfinite(number):
        raise InputError(f"{value!r:.60} is not a number; write it like 1.5, with no unit")
    return number


def _factor(value: Any) -> float:
    if (number := _number(value.rstrip("x× ") if isinstance(value, str) else value)) <= 0:
        raise InputError("it must be above zero")
    return number


def _share(value: Any) -> float:
    return parse_share(f"{value:.20f}" if type(value) is float else f"{value!s:.60}")


def _identity(value: Any) -> Identity:
    levels = [level.value for level in Identity if level.rank <= Identity.LOSSY.rank]
    if _text(value) not in levels:
        raise unknown("level", value, levels)
    return Identity(_text(value))


def _pattern(value: Any) -> re.Pattern[str]:
    try:
        return re.compile(_text(value))
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"not a regular expression: {error}") from None


_EXCUSES = ("unmet", "not_measured")
_FIELDS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("says", "suite", "device", "against", "metric", *_EXCUSES), _text),
    "arm": lambda value: tuple(map(_text, _many(value))),
    "cell": _cell,
    "any_cell": _flag,
}
CLAIMS: dict[str, Callable[[Any], Any]] = {
    "speedup": _factor,
    "faster": _true,
    "no_slower": lambda value: None if value is True else _share(value),
    "within": _share,
    "ratio_at_most": _factor,
    "ratio_at_least": _factor,
    "at_most": _number,
    "at_least": _number,
    "identity": _identity,
    "path": _pattern,
    "not_path": _pattern,
    "table": _pattern,
}
