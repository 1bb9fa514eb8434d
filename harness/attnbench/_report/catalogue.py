"""The records of a report: named, judged, and sorted into suites."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from attnbench._judge.judged import JudgedRecord, model_of
from attnbench._model.errors import unknown
from attnbench._model.grouping import grouped
from attnbench._model.record import Meta, Record
from attnbench._model.row import Row
from attnbench._model.warnings import RunWarning
from attnbench._record.read import find_records, read_record
from attnbench._report.asked import asked_metrics
from attnbench._report.finding import finding_sentences

_LONGEST_SLUG = 60
_MOST_WARNINGS = 3  # of one kind; a race can have one for each peer


class Names:
    """Hands out names that differ from each other, on file systems that ignore case too."""

    def __init__(self, *taken: str) -> None:
        self._uses = dict.fromkeys(taken, 1)

    def unique(self, wanted: str) -> str:
        name, key = wanted, wanted.casefold()
        while name.casefold() in self._uses:
            self._uses[key] += 1
            name = f"{wanted}-{self._uses[key]}"
        self._uses[name.casefold()] = 1
        return name

    def slug(self, text: str) -> str:
        """A name that is safe in a path, a link and an HTML id."""
        words = re.sub(r"[^a-z0-9]+", "-", text.lower())[:_LONGEST_SLUG]
        return self.unique(words.strip("-") or "unnamed")


@dataclass(frozen=True, eq=False)
class CatalogueEntry:
    """One record in a report."""

    slug: str
    judged: JudgedRecord

    @property
    def name(self) -> str:
        return self.judged.name

    @property
    def meta(self) -> Meta:
        return self.judged.record.meta

    @property
    def warnings(self) -> list[RunWarning]:
        """Those that a report shows. Where a kind has too many, the last one counts the rest."""
        shown = []
        for kind, own in grouped(self.meta.warnings, lambda warning: warning.kind).items():
            if len(own) > _MOST_WARNINGS:
                rest = f"record.md has {len(own) - _MOST_WARNINGS + 1} more of this kind"
                own = [*own[: _MOST_WARNINGS - 1], RunWarning(kind, rest)]
            shown += own
        return shown

    @cached_property
    def device(self) -> str:
        names = [device.name for device in self.meta.devices]
        names = names or [run.device for run in self.judged.record.runs]
        return ", ".join(sorted(set(filter(None, map(model_of, names)))))

    @property
    def on_gpu(self) -> bool:
        return any("driver" in device.details for device in self.meta.devices)

    @cached_property
    def results(self) -> list[Row]:
        """The rows that gate. Separate trials have none, as only their totals matter."""
        arms = () if self.meta.plan.separate else self.judged.arms()
        return [row for arm in arms if self.judged.decides(arm) for row in arm.rows if row.gates]

    @cached_property
    def heads(self) -> list[Row]:
        return [row for row in self.results if row.main]

    @cached_property
    def rows(self) -> list[Row]:
        return [row for arm in self.judged.arms() for row in arm.rows]

    @property
    def question(self) -> str:
        return (
            "Which candidate is best in each cell?" if self.meta.plan.search else self.meta.question
        )

    @property
    def is_race(self) -> bool:
        return not self.meta.plan.sampling and any(row.over_peer for row in self.heads)

    def finding(self, language: str = "en") -> str:
        return " ".join(self.sentences(language))

    def sentences(self, language: str = "en") -> list[str]:
        return finding_sentences(self.judged.record, self.rows, language)


@dataclass(frozen=True)
class SuiteRecords:
    name: str
    slug: str
    entries: tuple[CatalogueEntry, ...]  # the oldest first
    current: tuple[CatalogueEntry, ...]  # the most telling first


def read_all(paths: Iterable[Path]) -> dict[str, Record]:
    """Records by their folders' names, the oldest first, however the paths were spelt."""
    folders = {folder.resolve(): folder for path in paths for folder in find_records(path)}
    found = [(place.name, read_record(folders[place])) for place in sorted(folders)]
    found.sort(key=lambda pair: (pair[1].meta.created, pair[0]))
    names = Names()
    return {names.unique(name): record for name, record in found}


def catalogue(paths: Iterable[Path]) -> list[SuiteRecords]:
    slugs, pages = Names(), Names("readme")
    entries = [
        CatalogueEntry(slugs.slug(name), JudgedRecord.of(name, record))
        for name, record in read_all(paths).items()
    ]
    suites = grouped(entries, lambda entry: entry.meta.plan.suite)
    return [
        SuiteRecords(name, pages.slug(name), tuple(suites[name]), _current(suites[name]))
        for name in sorted(suites)
    ]


def _current(entries: Sequence[CatalogueEntry]) -> tuple[CatalogueEntry, ...]:
    """A record is current until newer, complete ones measure all of its arms on its device."""
    covered: set[object] = set()
    current: list[CatalogueEntry] = []
    for entry in reversed(entries):
        held = {(entry.device, row.cell, row.arm) for row in entry.rows}
        if not current or not held <= covered:
            current.append(entry)
        if entry.meta.complete:
            covered |= held
    return tuple(sorted(current, key=_precedence))


def _precedence(entry: CatalogueEntry) -> tuple[bool, int, bool, int, str]:
    """The record that answers most of the question, then a GPU's, then the plainest name."""
    answers = len(asked_metrics(entry.meta.question, entry.rows))
    compares = any(row.revision for row in entry.rows)
    return compares, -answers, not entry.on_gpu, len(entry.name), entry.name


def leading(suites: Sequence[SuiteRecords], name: str | None) -> CatalogueEntry:
    """The record that a report opens with: the one named, or the newest, of races if any."""
    if name is None:
        foremost = (suite.current[0] for suite in suites)
        return max(foremost, key=lambda e: (e.is_race, e.on_gpu, e.meta.created))
    current = {entry.name: entry for suite in suites for entry in suite.current}
    if name not in current:
        raise unknown("current record", name, current)
    return current[name]
