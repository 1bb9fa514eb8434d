"""A record on the terminal, led by its finding."""

import sys
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from attnbench._model.plan import LOOKS, Plan
from attnbench._model.record import Record, Table
from attnbench._model.row import Row
from attnbench._show.tables import detail_table, verdict_table
from attnbench._show.words import finding, notes, number, plural

_STYLES = {
    **dict.fromkeys(("faster", "bitwise", "ids"), "green"),
    **dict.fromkeys(("slower", "wrong", "differs", "failed", "oom"), "bold red"),
    **dict.fromkeys(("inconclusive", "unchecked", "unsupported"), "yellow"),
}
_PIPED_WIDTH = 160  # a log is not folded at the 80 columns that rich would assume


def console(stderr: bool = False) -> Console:
    """A console that reads no markup into what it prints."""
    piped = not (sys.stderr if stderr else sys.stdout).isatty()
    width = _PIPED_WIDTH if piped else None
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def printable(text: str) -> str:
    """Without the control characters that would steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)


def say(out: Console, text: str, style: str = "") -> None:
    out.print(printable(text), style=style, soft_wrap=not out.is_terminal)


def print_table(out: Console, table: Table, titled: bool = True) -> None:
    if not table.rows:
        return
    out.print()
    if label := ": ".join(filter(None, (table.title * titled, table.note))):
        say(out, label, "dim")
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for name in table.columns:
        grid.add_column(printable(name), overflow="fold")
    for row in table.rows:
        texts = (number(value) if isinstance(value, float) else str(value) for value in row)
        grid.add_row(*(Text(printable(text), _STYLES.get(text, "")) for text in texts))
    out.print(grid)


def print_record(record: Record, rows: Sequence[Row]) -> None:
    out = console()
    say(out, finding(rows), "bold")
    print_table(out, _without_paths(verdict_table(rows)), titled=False)
    out.print()
    for line in _paths(rows):
        say(out, line)
    for table in (detail_table(rows), *record.meta.tables):
        print_table(out, table)
    remarks = [*notes(rows), *(f"warning: {caution}" for caution in record.meta.warnings)]
    if remarks:
        out.print()
    for line in remarks:
        say(out, line, "yellow")


def _without_paths(table: Table) -> Table:
    """Paths are long and repeat, so they stand below the table."""
    at = len(table.columns) - 2
    rows = tuple((*row[:at], *row[at + 1 :]) for row in table.rows)
    return Table(table.title, (*table.columns[:at], *table.columns[at + 1 :]), rows, table.note)


def _paths(rows: Sequence[Row]) -> list[str]:
    paths: dict[str, dict[str, None]] = {}
    for row in rows:
        if row.path:
            paths.setdefault(row.arm, {})[row.path] = None
    return [f"{arm} ran {' | '.join(own)}" for arm, own in paths.items()]


def print_plan(plan: Plan, devices: Sequence[str]) -> None:
    out, cells = console(), plan.own_cells
    runs = f"{plan.runs} runs each" if plan.runs else f"{LOOKS[0]} to {LOOKS[-1]} runs each"
    arms = f"arms {', '.join(plan.arms)}" if plan.arms else "all arms"
    where = ", ".join(filter(None, devices)) or "a cluster"
    say(out, f"{plan.suite}: {plural(len(cells), 'cell')}, {runs}, {arms}, on {where}", "bold")
    for cell in cells:
        say(out, f"  {cell}")
