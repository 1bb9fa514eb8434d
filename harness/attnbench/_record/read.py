"""Read a record back. runs.csv is the source of truth, and summary.csv is never read."""

import csv
import json
from collections.abc import Mapping
from pathlib import Path

from attnbench._judge.summary import grouped
from attnbench._model.cell import Cell
from attnbench._model.errors import InputError
from attnbench._model.metric import Metric
from attnbench._model.outcome import ArmRun, Identity, Reading, Status
from attnbench._model.record import FORMAT, Meta, Record
from attnbench._record.codec import decode
from attnbench._record.spreadsheet import field, text_of
from attnbench._record.write import axes_of


def read_record(folder: Path) -> Record:
    try:
        document = json.loads((folder / "meta.json").read_text(encoding="utf-8-sig"))
        if document["format"] > FORMAT:
            raise ValueError(f"its format is {document['format']}; upgrade attnbench")
        meta = decode(Meta, document)
        metrics = {n: decode(Metric, {**m, "name": n}) for n, m in document["metrics"].items()}
        axes = axes_of(meta.plan.cells)
        cells = {tuple(field(c.values.get(a)) for a in axes): c for c in meta.plan.cells}
        with (folder / "runs.csv").open(encoding="utf-8-sig", newline="") as file:
            groups = grouped(
                csv.DictReader(file),
                lambda row: (cells[tuple(row[f"axis.{a}"] for a in axes)], row["run"], row["arm"]),
            )
        return Record(meta, tuple(_run(key[0], rows, metrics) for key, rows in groups.items()))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder} is not a readable record: {error}") from None


def _run(cell: Cell, rows: list[dict[str, str]], metrics: Mapping[str, Metric]) -> ArmRun:
    head = {name: text_of(text) for name, text in rows[0].items()}
    readings = [
        Reading(
            metrics[text_of(row["metric"])],
            float(row["value"]),
            *(_number(row[name]) for name in ("mean", "paired", "drift")),
        )
        for row in rows
        if row["metric"]
    ]
    return ArmRun(
        cell=cell,
        run=int(head["run"]),
        arm=head["arm"],
        baseline=head["baseline"],
        status=Status(head["status"]),
        reason=head["reason"],
        readings=tuple(readings),
        laps=int(head["laps"]),
        path=head["path"],
        identity=Identity(head["identity"]),
        ids=tuple(map(int, head["ids"].split())) or None,
        ids_digest=head["ids_digest"],
        timer=head["timer"],
        cache=head["cache"],
        device=head["device"],
        bytes=_number(head["bytes"]),
        flops=_number(head["flops"]),
        disturbed=head["disturbed"] == "1",
    )


def _number(text: str) -> float | None:
    return float(text) if text else None
