"""attnbench gate"""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

import typer

from attnbench._gate import export
from attnbench._gate.checklist import Checklist
from attnbench._gate.criteria import read_criteria
from attnbench._gate.judge import Terms, judge
from attnbench._gate.show import as_markdown, print_checklist
from attnbench._model.errors import Exit, InputError
from attnbench._model.quantities import parse_share
from attnbench._model.record import Record
from attnbench._record.read import RECORD_FILES, find_records, read_record
from attnbench._record.scrub import scrub

_STDOUT = Path("-")


def _file(text: str) -> typer.models.OptionInfo:
    return typer.Option(metavar="FILE", help=text)


def gate(
    records: Annotated[
        list[Path], typer.Argument(metavar="RECORD...", help="Records, or folders of them.")
    ],
    previous: Annotated[
        Path | None, typer.Option(metavar="RECORD", help="Hold them to this earlier record.")
    ] = None,
    criteria: Annotated[Path | None, _file("Hold them to these criteria (TOML).")] = None,
    margin: Annotated[
        str | None,
        typer.Option(help="The slowdown to rule out, such as 2%. Default: the record's."),
    ] = None,
    untimed: Annotated[
        bool, typer.Option("--untimed", help="Judge outputs, ids and counters, but no time.")
    ] = False,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="COUNTER", help="Let it grow since --previous.")
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail on criteria marked unmet or not measured too.")
    ] = False,
    markdown: Annotated[Path | None, _file("Write markdown here; - is standard output.")] = None,
    junit: Annotated[Path | None, _file("Write JUnit XML here; - is standard output.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Judge records, without measuring. Exit 0: passed, 1: failed, 3: undecided, 4: no data."""
    folders = [folder for path in records for folder in find_records(path)]
    earlier = find_records(previous) if previous else []
    asked = (
        (markdown, as_markdown),
        (junit, export.as_junit),
        (_STDOUT if json else None, export.as_json),
    )
    outputs = [(path, render) for path, render in asked if path]
    _check_targets([path for path, _ in outputs], [*folders, *earlier], criteria)
    terms = Terms(
        previous=(_name(earlier[0]), read_record(previous)) if previous else None,
        criteria=read_criteria(criteria) if criteria else None,
        margin=parse_share(margin) if margin is not None else None,
        timed=not untimed,
        strict=strict,
        ignored=[name for names in ignore or () for name in names.split(",")],
    )
    checklist = judge(_read(folders), terms)
    _emit(checklist, outputs)
    raise typer.Exit(checklist.exit)


def judge_and_print(folder: Path, criteria: Path | None, as_json: bool) -> Exit:
    """Gate a record that has just been measured."""
    checklist = judge(
        _read([folder]), Terms(criteria=read_criteria(criteria) if criteria else None)
    )
    _emit(checklist, [(_STDOUT, export.as_json)] if as_json else [])
    return checklist.exit


def _name(folder: Path) -> str:
    return scrub(str(folder))


def _read(folders: Iterable[Path]) -> dict[str, Record]:
    records: dict[str, Record] = {}
    for folder in {folder.resolve(): folder for folder in folders}.values():
        # Without their paths, two records may have one name.
        name = _name(folder)
        records[f"{name} ({len(records) + 1})" if name in records else name] = read_record(folder)
    return records


def _check_targets(targets: list[Path], folders: list[Path], criteria: Path | None) -> None:
    resolved = [path.resolve() for path in targets]
    if len(set(resolved)) < len(resolved):
        raise InputError("two outputs would go to one place; give each a file of its own")
    inputs = {(folder / name).resolve() for folder in folders for name in RECORD_FILES}
    for path, where in zip(targets, resolved, strict=True):
        if where in inputs or (criteria and where == criteria.resolve()):
            raise InputError(f"{path} is one of the gate's inputs; write to another file")


def _emit(checklist: Checklist, outputs: list[tuple[Path, Callable[[Checklist], str]]]) -> None:
    if all(path != _STDOUT for path, _ in outputs):
        print_checklist(checklist)
    for path, render in outputs:
        if path == _STDOUT:
            sys.stdout.write(render(checklist))
            continue
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(render(checklist), encoding="utf-8")
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
