"""Write docs/results.md and the README's headline table from the records in results/.

`nox -s reports` runs this. With `--check` it writes nothing, and exits 1 if a page is stale.
"""

import csv
import re
import sys
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import jinja2

from attnbench._judge.peers import mean_over_peers
from attnbench._judge.rule import Rule
from attnbench._model.cell import show
from attnbench._model.grouping import grouped
from attnbench._model.metric import TIME
from attnbench._model.row import Row, Verdict
from attnbench._report.catalogue import CatalogueEntry, catalogue
from attnbench._report.figures.labels import cell_labels
from attnbench._report.markdown import escape, grid
from attnbench._report.tables import heading
from attnbench._report.totals import total_tables
from attnbench._report.words import interval, number, phrase, ratio, span

HERE = Path(__file__).parent
_HEADLINE = re.compile(r"(?<=<!-- headline -->\n).*(?=<!-- /headline -->)", re.S)
_FAILURE = re.compile(r"\d+ [a-z]+\b(?! \(allowed)")
_SAY = partial(phrase, "en")


def _span(rows: Iterable[Row]) -> str:
    medians = [row.median for row in rows if row.median is not None]
    return span(_SAY, medians, number) if medians else ""


class Result:
    """What a template can ask of a record. `where` holds axes and the globs of their values."""

    def __init__(self, entry: CatalogueEntry, release: str) -> None:
        self.entry, self.name, self.meta = entry, entry.name, entry.meta
        self.sentences = [escape(sentence) for sentence in entry.sentences()]
        self.finding = " ".join(self.sentences)
        self.older_release = self.meta.versions.get("attnbench") != release

    def link(self, root: str = "../") -> str:
        mark = "†" if self.older_release else ""
        return f"[{self.name}]({root}results/{self.name}/record.md){mark}"

    def source(self, root: str = "../") -> str:
        """The link for figures that stand without the finding, which would name any fault."""
        faulty = dict.fromkeys(escape(row.arm) for row in self.entry.rows if row.at_fault)
        return self.link(root) + (f" (wrong or failed: {', '.join(faulty)})" if faulty else "")

    def _rows(self, metric: str | None, **where: str) -> list[Row]:
        """With no metric, each arm's main one. `time` counts only where it is that."""
        return [
            row
            for row in self.entry.rows
            if row.sound and row.metric and metric in (None, row.metric.name)
            if row.main or metric not in (None, TIME.name)
            if all(fnmatchcase(show(row.cell.values.get(a, "")), v) for a, v in where.items())
        ]

    def of(self, arm: str, metric: str | None = None, **where: str) -> list[Row]:
        if rows := [row for row in self._rows(metric, **where) if row.arm == arm]:
            return rows
        raise SystemExit(f"{self.name} has no {metric or 'result'} of {arm} at {where}; see {HERE}")

    def median(self, arm: str, metric: str | None = None, **where: str) -> str:
        """From the least to the most over the cells."""
        return _span(self.of(arm, metric, **where))

    def over_peers(self, arm: str, **where: str) -> str:
        """The geometric mean over the cells, with its interval."""
        return interval(mean_over_peers(self.of(arm, **where), Rule.of(self.meta.plan, 1)))

    def range_over_peers(self, arm: str) -> str:
        """From the arm's worst cell to its best."""
        sizes = [row.over_peer.estimate for row in self.of(arm) if row.over_peer]
        return span(_SAY, sizes, lambda size: f"{ratio(size)}×")

    def losses(self, arm: str) -> list[str]:
        """Each cell in which a peer is shown to be faster."""
        own = self.of(arm)
        labels = cell_labels(row.cell for row in own)
        return [
            escape(f"{labels[row.cell]}: {interval(row.over_peer)} the speed of {row.best_peer}")
            for row in own
            if row.over_peer and row.over_peer.verdict is Verdict.SLOWER
        ]

    def totals(self, arm: str) -> dict[str, str]:
        """A replay's figures for this arm, by their headings in its tables."""
        found: dict[str, str] = {}
        for table in total_tables(self.entry.judged.record, self.entry.rows):
            for row in [row for row in table.rows if row[0] == arm][:1]:
                found |= {n: escape(str(v)) for n, v in zip(table.columns, row, strict=True)}
        return found

    def race(self, arm: str) -> str:
        """A row to each cell: the arm, the limit and the best peer."""
        own, limit = self.of(arm), self.meta.peers.limit
        times = {(row.cell, row.arm): _span([row]) for row in self._rows(None)}
        labels, body = cell_labels(row.cell for row in own), []
        for row in own:
            figures = (times.get((row.cell, name), "") for name in (arm, limit, row.best_peer))
            body.append([labels[row.cell], *figures, row.best_peer, interval(row.over_peer)])
        return grid([heading(own[0].metric), arm, limit, "best peer", "which", "speedup"], body)

    def by_arm(self, *names: str, **where: str) -> str:
        """A row to each arm, and a column to each of these metrics that the record has."""
        rows = [row for name in names for row in self._rows(name, **where)]
        if not (metrics := list(dict.fromkeys(row.metric for row in rows))):
            raise SystemExit(f"{self.name} has none of {names} at {where}; see {HERE}")
        body = (
            [arm, *(_span(row for row in own if row.metric == metric) for metric in metrics)]
            for arm, own in grouped(rows, lambda row: row.arm).items()
        )
        return grid(["arm", *map(heading, metrics)], body)

    def stored(self, title: str) -> str:
        """A table that the record holds."""
        (table,) = (table for table in self.meta.tables if table.title == title)
        return grid(table.columns, table.rows)


def _verified(folder: Path, about: Mapping[tuple[str, str], str]) -> str:
    """The counts of `attnbench verify`, and the causes of the failures that no contract allows.

    `about` puts a backend's cause into words, for as long as the record has it.
    """
    with (folder / "table.csv").open(encoding="utf-8") as file:
        (_, *backends), *rows = csv.reader(file)
    counts, body = [row for row in rows if row[0].startswith("cases ")], []
    for at, name in enumerate(backends, 1):
        causes = (about.get((name, row[0]), row[0]) for row in rows if _FAILURE.search(row[at]))
        body.append([name, *(row[at] for row in counts), "; ".join(causes)])
    return grid(["backend", *(row[0].removeprefix("cases ") for row in counts), "failures"], body)


def _verdict(folder: Path) -> str:
    """The sentence with which `attnbench verify` opens its page, without the conditions."""
    opening = (folder / "verify.md").read_text(encoding="utf-8").split("\n\n")[1].strip()
    return re.sub(r" \([^()]*\)\.$", ".", opening)


def pages(root: Path) -> dict[Path, str]:
    project = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8"))
    release = project["project"]["version"]
    entries = (entry for suite in catalogue([root / "results"]) for entry in suite.entries)
    results = [Result(entry, release) for entry in sorted(entries, key=lambda e: e.name)]
    quoted: set[Result] = set()

    def records(*globs: str) -> list[Result]:
        """Those that match, and that the page has not quoted yet."""
        matches = (r for glob in globs for r in results if fnmatchcase(r.name, glob))
        found = [result for result in dict.fromkeys(matches) if result not in quoted]
        quoted.update(found)
        return found

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(HERE),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(
        records=records,
        release=release,
        on_gpu=[result for result in results if result.entry.on_gpu],
        verdict=lambda name: _verdict(root / "results" / name),
        verified=lambda name, about: _verified(root / "results" / name, about),
    )

    def render(name: str) -> str:
        quoted.clear()
        return re.sub(r"\n{3,}", "\n\n", environment.get_template(name).render())

    readme = (root / "README.md").read_text(encoding="utf-8")
    readme, found = _HEADLINE.subn(lambda _: render("headline.md.j2"), readme)
    if not found:
        raise SystemExit("README.md lacks the lines <!-- headline --> and <!-- /headline -->")
    return {root / "README.md": readme, root / "docs/results.md": render("results.md.j2")}


def main(root: Path, options: Sequence[str]) -> None:
    for path, text in pages(root).items():
        if "--check" not in options:
            path.write_text(text, encoding="utf-8")
        elif path.read_text(encoding="utf-8") != text:
            raise SystemExit(f"{path.name} is stale. Run `nox -s reports`, and commit the result.")


if __name__ == "__main__":
    main(HERE.parents[1], sys.argv[1:])
