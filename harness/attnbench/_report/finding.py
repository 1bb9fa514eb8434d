"""What a record found, in a few sentences. Every output opens with them, in any language."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from attnbench._judge.peers import held_to_peers, mean_gap_closed, mean_over_limit
from attnbench._judge.rule import Rule
from attnbench._judge.trials import tally
from attnbench._model.cell import shortened
from attnbench._model.grouping import grouped
from attnbench._model.outcome import WHOLE_CELL, Status
from attnbench._model.plan import MIN_RUNS
from attnbench._model.quantities import plural
from attnbench._model.record import Record
from attnbench._model.row import Row, Verdict
from attnbench._report.asked import asked_sentences
from attnbench._report.baselines import against_baselines
from attnbench._report.totals import total_sentences, totals_of
from attnbench._report.winners import search_sentences
from attnbench._report.words import Say, in_cells, interval, listed, phrase, ratio, runs_needed


def finding(record: Record, rows: Sequence[Row], language: str = "en") -> str:
    return " ".join(finding_sentences(record, rows, language))


def finding_sentences(record: Record, rows: Sequence[Row], language: str = "en") -> list[str]:
    """Faults lead. Ratios to the best peer replace those to a baseline that is no base revision."""
    say = partial(phrase, language)
    if record.meta.plan.separate:
        return _of_trials(say, record, rows)
    if record.meta.plan.search:
        return search_sentences(say, record, rows)
    if record.meta.plan.sampling:
        if not (totals := totals_of(record, rows)):
            return [say("no_total_yet")]
        rows, sentences = totals, list(total_sentences(say, record, rows))
        if not any(row.over_peer for row in rows) or any(r.at_fault or r.revision for r in rows):
            verdicts, faulty = against_baselines(say, rows), any(row.at_fault for row in rows)
            sentences = verdicts + sentences if faulty else sentences + verdicts
        return sentences or [_why_none(say, rows)]
    if raced := list(_against_peers(say, record, rows)):
        return against_baselines(say, rows, not any(row.revision for row in rows)) + raced
    rows = [row for row in rows if row.arm != record.meta.peers.limit or row.at_fault]
    speeds = [*against_baselines(say, rows), *_against_limit(say, record, rows)]
    speeds = speeds or [_why_none(say, [row for row in rows if row.main])]
    asked = list(asked_sentences(say, record.meta.question, rows))
    decided = any(row.outcome not in ("", Verdict.INCONCLUSIVE) for row in rows if row.gates)
    return speeds + asked if decided else asked + speeds


def _of_trials(say: Say, record: Record, rows: Sequence[Row]) -> list[str]:
    identical, planted = tally(record, rows, planted=False), tally(record, rows, planted=True)
    if not (identical and planted):
        return [say("too_few_trials")]
    sentences = [say("trials", identical=identical, planted=planted)]
    if identical.undecided or planted.undecided:
        sentences.append(say("trials_undecided", identical=identical, planted=planted))
    return [
        *sentences,
        say("planted_cost", cost=planted.cost, margin=100 * record.meta.plan.margin),
    ]


def contenders(record: Record, rows: Sequence[Row]) -> dict[str, list[Row]]:
    """The arms that race the peers. Of those that ran in most cells, the fastest comes first."""

    def standing(own: Sequence[Row]) -> tuple[bool, int, float]:
        means = [row.mean_over_peer.estimate for row in own if row.over_peer and row.mean_over_peer]
        return bool(own[0].revision), -len(means), -max(means, default=0)

    arms = grouped(held_to_peers(rows, record.meta.peers), lambda row: row.arm)
    return dict(sorted(arms.items(), key=lambda item: standing(item[1])))


def _against_peers(say: Say, record: Record, rows: Sequence[Row]) -> Iterator[str]:
    """The first arm in full. The others get their ratio to the best peer, where they have one."""
    arms, limit = contenders(record, rows), record.meta.peers.limit
    several, first_count = len(record.meta.plan.cells) > 1, 0
    for arm, own in arms.items():
        raced, parts = [row for row in own if row.over_peer], []
        if raced:
            peer, *more = {row.best_peer for row in raced}
            key = "over_peer" if more or first_count else "over_named_peer"
            parts.append(say(key, size=interval(raced[0].mean_over_peer), peer=peer))
        if raced and len(raced) == first_count:
            yield say("arm_has", arm=arm, parts=parts[0])
            continue
        first_count = first_count or len(raced)
        if mean := mean_over_limit(raced or own, Rule.of(record.meta.plan, 1)):
            parts.append(say("over_limit", size=ratio(mean.estimate), limit=limit))
        count = len(raced or own)
        over = {"cells": plural(count, "cell"), "count": count}
        key = "geometric_mean" if several else "arm_has"
        yield say(key, arm=arm, parts=say("and").join(parts), **over)
        if several and raced:
            yield _cells_won(say, raced)
        if closed := mean_gap_closed(own):
            yield say("mean_gap_closed" if own[1:] else "gap_closed", share=closed, limit=limit)


def _against_limit(say: Say, record: Record, rows: Sequence[Row]) -> Iterator[str]:
    """For a suite without rivals. A limit does less than the cell's work, so it is no contender."""
    compared = [row for row in rows if row.baseline] or rows
    held = (row for row in compared if row.over_limit)
    cells = len({row.cell for row in rows})
    for arm, own in grouped(held, lambda row: row.arm).items():
        if mean := mean_over_limit(own, Rule.of(record.meta.plan, 1)):
            parts = say("over_limit", size=ratio(mean.estimate), limit=record.meta.peers.limit)
            if own[1:]:
                over = {"cells": plural(len(own), "cell"), "count": len(own)}
                yield say("geometric_mean", arm=arm, parts=parts, **over)
            else:
                yield say("arm_has", arm=arm, parts=parts + in_cells(say, 1, cells))


def _cells_won(say: Say, raced: Sequence[Row]) -> str:
    verdicts = Counter(row.over_peer.verdict for row in raced if row.over_peer)
    clauses = (say(f"cells_{v}", count=verdicts[v]) for v in Verdict if verdicts[v])
    return say("cells_won", clauses=listed(say, clauses))


def _why_none(say: Say, main: Sequence[Row]) -> str:
    compared = [row for row in main if row.baseline]
    if 0 < (runs := max((row.runs for row in compared), default=0)) < MIN_RUNS:
        return say("too_few_runs", needed=MIN_RUNS, runs=runs)
    if compared or not any(row.runs for row in main):
        return say("nothing_compared" if main else "nothing_measured")
    return say("measured_alone", arms=", ".join(dict.fromkeys(row.arm for row in main)))


def notes(rows: Sequence[Row]) -> list[str]:
    """Why arms failed, differed or stayed undecided; one line for all that share the reason."""

    def note(row: Row) -> str:
        if row.reason and row.main:
            state = row.identity if row.status is Status.OK or row.identity.bad else row.status
            return f"{state}: {row.reason}"
        if not row.speedup or row.speedup.verdict is not Verdict.INCONCLUSIVE:
            return ""
        needed = row.speedup.runs_needed
        more = runs_needed(needed) if needed else "only a larger sample"
        return f"inconclusive: {more} would decide it"

    lines, short = [], shortened(row.cell for row in rows)
    noted = grouped((row for row in rows if row.gates and note(row)), lambda r: (r.arm, note(r)))
    alike = grouped(noted, lambda key: (key[1], tuple(dict.fromkeys(r.cell for r in noted[key]))))
    for (text, cells), keys in alike.items():
        arms = ", ".join("every arm" if arm == WHOLE_CELL else arm for arm, _ in keys)
        where = f" at {short[cells[0]]}" if short[cells[0]].items else ""
        more = f" and {plural(len(cells) - 1, 'more cell')}" if cells[1:] else ""
        lines.append(f"{arms}{where}{more}, {text}")
    return lines
