"""gate --criteria"""

from pathlib import Path

import pytest

from attnbench._gate.criteria import read_criteria
from attnbench._model.record import Table

SHIPPED = sorted((Path(__file__).parents[3] / "criteria").glob("*.toml"))
ARMS = {
    "base": {"time": 100, "counters": {"mib": 400}, "ids": (1, 2)},
    "fast": lambda cell, run: {
        "time": 25 if cell["context"] > 2048 else 80,
        "identity": "bitwise",
        "counters": {"mib": 200, "builds": 4 if run == 2 else 3},
    },
    "same": {"time": 100, "identity": "tie", "ids": (1, 3)},
    "same too": {"time": 100, "identity": "tie", "ids": (1, 3)},
    "noisy": {"time": 100, "noise": 0.1, "path": ""},
    "absent": {"status": "unsupported"},
}


@pytest.fixture
def held_to(gate, record, tmp_path):
    profile = Table("Profile", ("arm", "ms"), (("fast", 1.0),), "under nsys")
    folder = record(ARMS, (2048, 8192), tables=(profile,))

    def run(keys, *options, on=folder):
        (tmp_path / "c.toml").write_text("[[criterion]]\nsays = 'it'\n" + keys.replace("; ", "\n"))
        return gate(on, "--criteria", "c.toml", *options)

    return run


@pytest.mark.parametrize(
    ("keys", "status"),
    [
        ("arm = 'fast'; speedup = 1.2", 0),
        ("arm = 'fast'; speedup = 2", 1),
        ("arm = 'fast'; speedup = '2x'; any_cell = true", 0),
        ("arm = 'fast'; speedup = 5; any_cell = true", 1),
        ("arm = 'fast'; speedup = 2; cell = { context = '>=8k' }", 0),
        ("arm = 'fast'; speedup = 2; cell = { context = ['2k', 8192] }", 1),
        ("arm = 'fast'; speedup = 4; cell = { context = '8k' }", 3),
        ("arm = 'fast'; against = 'same'; faster = true", 0),
        ("arm = 'base'; against = 'fast'; no_slower = true", 1),
        ("arm = 'base'; against = 'fast'; no_slower = '30%'; cell = { context = 2048 }", 0),
        ("arm = 'same*'; within = '1%'", 0),
        ("arm = 'fast'; within = 0.01", 1),
        ("arm = 'noisy'; within = '1%'", 3),
        ("arm = 'fast'; identity = 'ids'", 0),
        ("arm = 'same'; identity = 'ids'", 1),
        ("arm = 'fast'; against = 'same'; identity = 'ids'", 1),
        ("arm = 'same'; against = 'same too'; identity = 'ids'", 0),
        ("arm = 'base'; against = 'fast'; identity = 'bitwise'", 0),
        ("arm = 'fast'; path = '^fast'; not_path = 'copy'", 0),
        ("arm = 'fast'; path = 'base'", 1),
        ("arm = 'noisy'; not_path = 'copy'", 1),
        ("arm = 'fast'; metric = 'builds'; at_most = 4; at_least = 3", 0),
        ("arm = 'fast'; metric = 'builds'; at_most = 3", 1),
        ("arm = 'fast'; at_most = 81", 0),
        ("arm = 'fast'; metric = 'mib'; ratio_at_most = 0.5", 0),
        ("arm = 'fast'; metric = 'mib'; ratio_at_least = 0.6", 1),
        ("arm = 'fast'; table = 'Profile.*nsys'", 0),
        ("arm = 'same'; table = 'Profile'", 1),
        ("arm = 'fast'; metric = 'mib'; faster = true", 4),
        ("arm = 'fast'; metric = 'typo'; at_most = 1", 4),
        ("arm = 'fast'; against = 'typo'; faster = true", 4),
        ("arm = 'absent'; faster = true", 4),
    ],
)
def test_claims(held_to, keys, status):
    assert held_to(keys).exit == status


@pytest.mark.parametrize(("device", "status"), [("H100", 0), ("H100 #1", 0), ("H100 #2", 1)])
def test_a_device_is_named_with_or_without_its_number(held_to, record, device, status):
    folder = record({"a": {"time": 5, "device": "H100 #1"}})
    assert held_to(f"device = '{device}'; at_most = 6", on=folder).exit == status


def test_a_record_is_named_by_its_folder(held_to, record):
    folder = record({"a": 5})
    assert held_to(f"record = '{folder.name}'; at_most = 6", on=folder).exit == 0
    assert held_to(f"record = '{folder.parent.name}'; at_most = 6", on=folder).exit == 1


@pytest.mark.parametrize(
    "where",
    [
        "suite = 'other'",
        "record = 'other'",
        "arm = 'typo'",
        "arm = ['fast', 'typo*']",
        "arm = 'fast'; device = '*H100*'",
        "arm = 'fast'; cell = { context = '1M' }",
        "arm = 'fast'; cell = { context = ['2k', '1M'] }",
        "arm = 'fast'; cell = { length = 2048 }",
    ],
)
@pytest.mark.parametrize("excuse", ["", "; unmet = 'known'"])
def test_a_criterion_that_matches_no_row_fails(held_to, where, excuse):
    assert held_to(f"{where}; no_slower = true{excuse}").exit in (1, 4)


def test_a_known_miss_is_shown_as_unmet_and_fails_only_when_strict(held_to):
    keys = "arm = 'fast'; speedup = 9; unmet = 'The launch dominates.'"
    result = held_to(keys)
    assert (result.exit, result.lines["it"]["state"]) == (0, "unmet")
    assert "1 unmet (known)" in result.finding and "launch dominates" in result.text
    assert held_to(keys, "--strict").exit == 1
    assert "still marks" in held_to(keys.replace("9", "1.1")).text


def test_no_excuse_covers_a_crash_or_a_wrong_output(held_to, record):
    keys = "arm = 'b'; speedup = 9; unmet = 'known'"
    assert held_to(keys, on=record({"a": 1, "b": {"status": "failed"}})).exit == 4
    assert held_to(keys, on=record({"a": 1, "b": {"time": 1, "identity": "wrong"}})).exit == 1


def test_a_line_for_other_hardware_is_judged_once_there_is_a_record(held_to, record):
    keys = "arm = 'fast'; speedup = 9; device = 'GB*'; not_measured = 'It needs a GB10.'"
    keys += "; [[criterion]]; arm = 'fast'; faster = true"
    result = held_to(keys)
    assert (result.exit, result.lines["it"]["state"]) == (0, "not measured")
    assert held_to(keys, "--strict").exit == 4
    there = record({"base": {"time": 2, "device": "GB10"}, "fast": {"time": 1, "device": "GB10"}})
    assert held_to(keys, on=there).exit == 1


def test_criteria_that_measure_nothing_do_not_pass(held_to):
    assert held_to("not_measured = 'later'").exit == 4


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no criterion"),
        ("[criterion]\nspeedup = 2", "[[criterion]]"),
        ("[[criteria]]\nspeedup = 2", "Did you mean 'criterion'"),
        ("[[criterion]]\nspeedups = 2", "Did you mean 'speedup'"),
        ("[[criterion]]\narm = 'a'", "claims nothing"),
        ("[[criterion]]\nspeedup = nan", "criterion 1: speedup"),
        ("[[criterion]]\nfaster = false", "leave the key out"),
        ("[[criterion]]\nno_slower = 2", "2%"),
        ("[[criterion]]\nidentity = 'wrong'", "bitwise"),
        ("[[criterion]]\nat_most = 1\ngeometric_mean = true", "geometric_mean needs"),
        ("[[criterion]]\npath = '('", "regular expression"),
        ('[[criterion]]\npath = "a\\.b"', "single quotes"),
        ("[[criterion]]\nsays = “fast”", "curly quotes"),
        ("[[criterion]]\nfaster = true\ncell = { context = '>=big' }", "no bound"),
    ],
)
def test_a_bad_file_names_its_fault(cli, record, tmp_path, text, cause):
    (tmp_path / "c.toml").write_text(text, encoding="utf-8")
    done = cli("gate", record({"a": 1, "b": 1}), "--criteria", "c.toml")
    assert done.status == 2 and cause in done.err and "c.toml" in done.err


def test_the_shipped_criteria_read():
    assert len(SHIPPED) == 7
    for path in SHIPPED:
        assert any(line.claims for line in read_criteria(path).lines)
