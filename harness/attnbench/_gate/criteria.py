"""A file of acceptance criteria, read and checked. See docs/reference/gate.md for its keys."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, FiniteFloat, PlainValidator

from attnbench._gate.selection import AxisFilter
from attnbench._model.errors import InputError, unknown
from attnbench._model.outcome import Identity
from attnbench._model.quantities import parse_count, parse_pattern, parse_share
from attnbench._text import read_toml
from attnbench._text.schema import refuse_unknown_keys, validate

MAX_CRITERIA = 1000
BEST_PEER = "best peer"  # what `against` calls the best of a suite's rivals in each cell
SPEED = ("speedup", "faster", "no_slower", "within")
RELATIVE = (*SPEED, "ratio_at_most", "ratio_at_least")  # the claims that need a second arm
CLAIMS = (*RELATIVE, "at_most", "at_least", "identity", "path", "not_path", "table")


def _listed(value: Any) -> Any:
    if value in ([], ()):
        raise InputError("the list is empty; leave the key out to mean all")
    return value if isinstance(value, list | tuple) else [value]


def _true(value: Any) -> bool:
    if value is not True:
        raise InputError("write true, or leave the key out")
    return True


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise InputError("write a number")
    return parse_count(value) if isinstance(value, str) and value.endswith(("k", "M")) else value


def _factor(value: Any) -> Any:
    return _number(value.rstrip("x× ") if isinstance(value, str) else value)


def _share(value: Any) -> float:
    return parse_share(f"{value:.20f}" if type(value) is float else f"{value!s:.60}")


def _margin(value: Any) -> float | None:
    return None if value is True else _share(value)


def _identity(value: Any) -> Identity:
    levels = [level.value for level in Identity if level.rank <= Identity.LOSSY.rank]
    if (text := str(value).strip()) not in levels:
        raise unknown("level", text, levels)
    return Identity(text)


_T = TypeVar("_T")
_OneOrMore = Annotated[tuple[_T, ...], BeforeValidator(_listed)]
_Text = Annotated[str, Field(min_length=1)]
_Number = Annotated[FiniteFloat, BeforeValidator(_number)]
_Factor = Annotated[FiniteFloat, Field(gt=0), BeforeValidator(_factor)]
_Pattern = Annotated[_Text, AfterValidator(lambda text: parse_pattern(text))]


class Criterion(BaseModel, frozen=True, str_strip_whitespace=True):
    says: _Text
    # These pick the rows that it applies to. Names may hold * and ?.
    suite: _Text = "*"
    record: _Text = "*"  # its folder's name
    device: _Text = "*"
    cell: Mapping[str, _OneOrMore[Annotated[Any, PlainValidator(AxisFilter.of)]]] = {}
    arm: _OneOrMore[_Text] = ("*",)
    against: _Text = ""  # by default, the arm's baseline
    metric: _Text | None = None  # by default, the main one
    any_cell: bool = False
    geometric_mean: bool = False  # its claims on speed are about the mean over the cells
    # These are its claims. One that the file leaves out is not judged, whatever its default.
    speedup: _Factor = 1.0
    faster: Annotated[bool, PlainValidator(_true)] = False
    no_slower: Annotated[float | None, PlainValidator(_margin)] = None
    within: Annotated[float, PlainValidator(_share)] = 0.0
    ratio_at_most: _Factor = 1.0
    ratio_at_least: _Factor = 1.0
    at_most: _Number = 0.0
    at_least: _Number = 0.0
    identity: Annotated[Identity, PlainValidator(_identity)] = Identity.LOSSY
    path: _Pattern = ""
    not_path: _Pattern = ""
    table: _Pattern = ""
    # These say why it may fall short without failing the gate.
    unmet: _Text = ""
    not_measured: _Text = ""

    @property
    def claims(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in CLAIMS if name in self.model_fields_set}

    @property
    def relative(self) -> bool:
        return any(claim in RELATIVE for claim in self.claims)


@dataclass(frozen=True)
class Criteria:
    title: str
    lines: tuple[Criterion, ...]


def read_criteria(path: Path) -> Criteria:
    document = read_toml(path)
    refuse_unknown_keys(document, ("title", "criterion"), path)
    tables = document.get("criterion")
    if not isinstance(tables, list) or not tables or not all(type(t) is dict for t in tables):
        raise InputError(f"{path} holds no criterion; open each with [[criterion]]")
    if len(tables) > MAX_CRITERIA:
        raise InputError(f"{path} holds more than the limit of {MAX_CRITERIA} criteria; split it")
    lines = (criterion_of(table, f"{path}, criterion {n}") for n, table in enumerate(tables, 1))
    return Criteria(str(document.get("title", path.stem)), tuple(lines))


def criterion_of(table: Mapping[str, Any], source: str = "the criterion") -> Criterion:
    refuse_unknown_keys(table, Criterion.model_fields, source)
    if not table.keys() & {*CLAIMS, "not_measured"}:
        raise InputError(
            f"{source}: it claims nothing; give not_measured or one of {', '.join(CLAIMS)}"
        )
    excuses = ("unmet", "not_measured")
    terms = (f"{key} = {value}" for key, value in table.items() if key not in excuses)
    says = ", ".join(terms) or table["not_measured"]
    criterion = validate(Criterion, {"says": says, **table}, source)
    if criterion.geometric_mean and (criterion.any_cell or not table.keys() & SPEED):
        raise InputError(
            f"{source}: geometric_mean needs one of {', '.join(SPEED)}, and no any_cell"
        )
    return criterion
