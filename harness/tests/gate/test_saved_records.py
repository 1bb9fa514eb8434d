"""Records that went through an editor or a spreadsheet, or were never finished."""

import csv
import io
import json
import re

import pytest

from attnbench import InputError
from attnbench._record.read import read_record

CELLS = [
    {"tag": tag, "context": 2048, "eps": 1e-05, "causal": True} for tag in ("-x", "1.0", "# é")
]
ARMS = {"a": {"time": 1234.5, "ids": (1, 234, 567)}, "=b": {"time": 2.5, "counters": {"n": 0}}}


def _table(text, change, **dialect):
    rows = change(list(csv.reader(io.StringIO(text))))
    csv.writer(out := io.StringIO(), **dialect).writerows(rows)
    return out.getvalue()


def _european(rows):
    def saved(text):
        text = {"True": "TRUE", "1e-05": "1.00E-05", "1.0": "1"}.get(text, text)
        return text.replace(".", ",") if re.fullmatch(r"[\d.E-]+", text) else text

    return [["Exported runs"], [], *([saved(text) for text in row] for row in rows), [""] * 9]


SAVES = {
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16 with tabs": lambda text: _table(text, list, delimiter="\t").encode("utf-16"),
    "european": lambda text: _table(text, _european, delimiter=";").encode("cp1252"),
    "all quoted": lambda text: _table(text, list, quoting=csv.QUOTE_ALL).encode(),
    "sorted": lambda text: _table(text, lambda rows: [rows[0], *rows[:0:-1]]).encode(),
    "a column added": lambda text: _table(text, lambda rows: [["x", *r] for r in rows]).encode(),
}


@pytest.mark.parametrize("save", SAVES)
def test_a_saved_record_reads_the_same(record, save):
    folder = record(ARMS, CELLS)
    before = read_record(folder)
    runs, meta = folder / "runs.csv", folder / "meta.json"
    runs.write_bytes(SAVES[save](runs.read_text(encoding="utf-8")))
    meta.write_bytes(meta.read_text(encoding="utf-8").encode("utf-16"))
    after = read_record(folder)
    assert after.meta == before.meta and set(after.runs) == set(before.runs)
    assert len(after.runs) == 30


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("runs.csv", lambda text: "", "is empty"),
        ("runs.csv", lambda text: text[: text.rindex(",ok")], "line 46: the row is cut short"),
        ("runs.csv", lambda text: text + text.split("\n")[1] + "\n", "line 47: it repeats run 1"),
        ("runs.csv", lambda text: text.replace("2048", "4096", 1), "line 2: meta.json plans no"),
        ("runs.csv", lambda text: text.replace("1 234 567", "1234567"), "line 2: its ids"),
        ("runs.csv", lambda text: re.sub(r",time,[\d.]+", ",time,nan", text), "line 2: value"),
        ("runs.csv", lambda text: text.replace("identity", "who"), "unknown column 'identity'"),
        ("meta.json", lambda text: text[:200], "cut short"),
        ("meta.json", lambda text: "[]", "no format number"),
        ("meta.json", lambda text: json.dumps({"format": 99}), "upgrade attnbench"),
        ("meta.json", lambda text: text.replace('"margin": 0.02', '"margin": 0'), "margin"),
        ("meta.json", lambda text: "[" * 100_000, "nested deeper"),
    ],
)
def test_damage_is_named(record, name, damage, cause):
    file = record(ARMS, CELLS) / name
    file.write_text(damage(file.read_text(encoding="utf-8")), encoding="utf-8")
    with pytest.raises(InputError, match=re.escape(cause)):
        read_record(file.parent)


def test_a_record_is_found_by_a_file_in_it_or_the_folder_above(gate, cli, record, tmp_path):
    folder = record({"a": 100, "b": 50})
    assert gate(folder / "summary.csv").exit == gate(tmp_path).exit == 0
    record({"a": 100, "b": 200})
    assert gate(tmp_path).exit == 1
    assert "holds 2 records" in cli("gate", folder, "--previous", tmp_path).err


def test_what_is_no_record_is_bad_input(cli, record, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "other.json").write_text("{}")
    ((half := record({"a": 1})) / "meta.json").unlink()
    causes = {"empty": "no record", "other.json": "import", "nowhere": "exist", half: "--resume"}
    for path, cause in causes.items():
        done = cli("gate", path)
        assert done.status == 2 and cause in done.err


def test_a_name_that_is_no_unicode_still_reads(record):
    assert len(read_record(record({"a": 1}, [{"file": "caf\udce9"}])).runs) == 5


def test_a_record_without_rows_fails(gate, record):
    assert gate(record({"a": 1, "b": 1}, keep=lambda run: False)).exit == 1
