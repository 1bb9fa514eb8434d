"""A criterion against the records: which rows it picks, and the line that they make."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from attnbench._gate.arm_checks import about
from attnbench._gate.checklist import Check, Line, State
from attnbench._gate.claims import Matchup, judge_claims, judge_mean
from attnbench._gate.criteria import BEST_PEER, Criterion
from attnbench._gate.selection import named
from attnbench._judge.judged import JudgedArm, JudgedRecord, model_of
from attnbench._model.cell import Cell
from attnbench._model.grouping import grouped
from attnbench._model.outcome import WHOLE_CELL

_Place = tuple[JudgedRecord, Cell]


def judge_criterion(criterion: Criterion, records: Sequence[JudgedRecord], strict: bool) -> Line:
    """With `strict`, a line that is known to be unmet or not measured fails all the same."""
    places = list(_places(criterion, records)) if criterion.claims else []
    checks = list(_checks(criterion, places))
    if not checks and criterion.not_measured:
        unexcused = (Check(State.BROKEN, "not measured"),) if strict else ()
        return Line(criterion.says, unexcused, criterion.not_measured)
    # A row that is missing is never excused, or else a typo would pass as a known loss.
    absent = [Check(State.UNMET, text) for text in _absent(criterion, places, checks, records)]
    if criterion.any_cell:
        checks = _best(checks)
    line = Line(criterion.says, (*absent, *checks))
    if not criterion.unmet or absent:
        return line
    if line.state is State.MET:
        return replace(line, note="The file still marks this line as unmet.")
    broken = any(check.state is State.BROKEN for check in checks)
    return replace(line, note=criterion.unmet, waived=not strict and not broken)


def _places(criterion: Criterion, records: Sequence[JudgedRecord]) -> Iterator[_Place]:
    for record in records:
        if not named(record.plan.suite, criterion.suite):
            continue
        if not named(Path(record.name).name, criterion.record):
            continue
        for cell, arms in record.cells.items():
            values = cell.values
            devices = (d for a in arms.values() for d in (a.head.device, model_of(a.head.device)))
            if any(named(device, criterion.device) for device in devices) and all(
                any(one.matches(values.get(axis)) for one in wanted)
                for axis, wanted in criterion.cell.items()
            ):
                yield record, cell


def _checks(criterion: Criterion, places: Sequence[_Place]) -> Iterator[Check]:
    matchups = []
    for record, cell in places:
        for found in _in_cell(criterion, record, cell):
            if isinstance(found, Check):
                yield found
                continue
            matchups.append(found)
            if parts := list(judge_claims(criterion, found)):
                yield about(found.arm, _joined(parts))
    if criterion.geometric_mean:
        for own in grouped(matchups, lambda m: (m.arm.name, model_of(m.arm.head.device))).values():
            yield from judge_mean(criterion, own)


def _in_cell(criterion: Criterion, record: JudgedRecord, cell: Cell) -> Iterator[Matchup | Check]:
    """Each arm that the criterion picks here, or why it cannot be judged."""
    arms = record.cells[cell]
    if whole := arms.get(WHOLE_CELL):
        yield about(whole, Check(State.BROKEN, whole.fault))
        return
    picked: dict[str, JudgedArm] = {}
    for pattern in criterion.arm:
        if pattern in arms:
            picked[pattern] = arms[pattern]
        elif "*" in pattern or "?" in pattern:
            matching = (arm for name, arm in arms.items() if named(name, pattern))
            picked |= {arm.name: arm for arm in matching if _applies(criterion, record, arm)}
        else:
            evidence = f"no such arm; the cell has {', '.join(arms)}"
            yield Check(State.BROKEN, evidence, None, record.name, cell, pattern)
    for arm in picked.values():
        yield _matchup(criterion, record, arm)


def _applies(criterion: Criterion, record: JudgedRecord, arm: JudgedArm) -> bool:
    """Whether a pattern picks this arm. It picks none that would be set against itself."""
    peers = record.record.meta.peers
    if arm.is_base or (criterion.against == BEST_PEER and arm.name in (*peers.rivals, peers.limit)):
        return False
    compared = criterion.relative or "identity" in criterion.claims
    return not compared or (criterion.against or arm.head.baseline) not in ("", arm.name)


def _matchup(criterion: Criterion, record: JudgedRecord, arm: JudgedArm) -> Matchup | Check:
    arms, name = record.cells[arm.head.cell], criterion.against or arm.head.baseline
    names, wanted = [name], f"other arm {name}" if name else "baseline, so give `against`"
    if name == BEST_PEER and name not in arms:
        peers = record.record.meta.peers
        names = [n for n in peers.rivals if n in arms and n != peers.limit and arms[n].sound]
        names.sort(key=lambda name: name != arm.head.best_peer)
        wanted = "peer with a measurement and a right output"
    others = [arms[name] for name in names if name in arms and name != arm.name]
    needs_other = criterion.relative or criterion.against
    if not others and needs_other:
        return about(
            arm, Check(State.BROKEN, f"it has no {wanted}; the cell has {', '.join(arms)}")
        )
    for side in (arm, *others) if needs_other else (arm,):
        if not side.sound:
            state = State.UNMET if side.head.identity.bad else State.BROKEN
            return about(arm, Check(state, f"{side.name}: {side.fault}"))
    return Matchup(arm, others, record.plan)


def _joined(parts: Sequence[Check]) -> Check:
    state = State.worst(part.state for part in parts)
    needed = max(part.runs_needed or 0 for part in parts)
    evidence = "; ".join(dict.fromkeys(part.evidence for part in parts))
    return Check(state, evidence, needed if state is State.UNDECIDED else None)


def _best(checks: Sequence[Check]) -> list[Check]:
    """For each arm, the cells that come nearest to meeting the claim."""
    kept = []
    for own in grouped(checks, lambda check: check.arm).values():
        best = max(check.state.rank for check in own)
        kept += [check for check in own if check.state.rank == best]
    return kept


def _absent(
    criterion: Criterion,
    places: Sequence[_Place],
    checks: Sequence[Check],
    records: Sequence[JudgedRecord],
) -> Iterator[str]:
    if not any(named(record.plan.suite, criterion.suite) for record in records):
        suites = ", ".join(dict.fromkeys(record.plan.suite for record in records))
        yield f"matches no row: no record is of suite {criterion.suite}, only of {suites}"
    elif not places:
        terms = [f"{axis} {', '.join(w.text for w in ws)}" for axis, ws in criterion.cell.items()]
        chosen = {"device": criterion.device, "record": criterion.record}
        terms += [f"{key} {pattern}" for key, pattern in chosen.items() if pattern != "*"]
        yield f"matches no row: no measured cell has {' and '.join(terms) or 'any arm'}"
    else:
        for axis, wanted in criterion.cell.items():
            found = {cell.values[axis] for _, cell in places}
            for one in wanted:
                if not any(map(one.matches, found)):
                    yield f"matches no row: no measured cell has {axis} {one.text}"
        names = {check.arm for check in checks}
        for pattern in criterion.arm:
            if WHOLE_CELL not in names and not any(named(name, pattern) for name in names):
                yield f"matches no row: no arm that it can judge is named {pattern}"
