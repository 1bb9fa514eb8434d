"""`attnbench generate`."""

import re

import pytest

from attnbench import InputError
from attnbench_suites._commands.generate import generate


def test_it_streams_text_and_reports_path_rounds_and_ids(capsys, generated_ids):
    generate("Hello", tokens=10, ids=True, drafter="synthetic", device="cpu")
    text, notes = capsys.readouterr()
    ids = " ".join(map(str, generated_ids(list(b"Hello"), 10)))
    assert text.strip() == ids and f"[token ids (10): {ids}]" in notes
    assert "geometry only" in notes and "paged.cpu" in notes
    assert re.search(r"of width 4, draft .* ms \+ verify .* drafts accepted \(synthetic\)", notes)


@pytest.mark.parametrize(
    ("switch", "attention", "path"),
    [
        ({"ATTNBENCH_NATIVE": "0"}, "paged", "paged.fallback x4"),
        ({}, "planned", "plans.traced.bucketed x4"),
        ({"ATTNBENCH_PLAN_BUCKET": "0"}, "planned", "plans.traced.exact x4"),
        ({"ATTNBENCH_OPS_MAX_QUERIES": "1"}, "planned", "plans.ops x4"),
    ],
)
def test_the_switches_choose_the_path(capsys, monkeypatch, switch, attention, path):
    for name, value in ({"ATTNBENCH_OPS_MAX_QUERIES": "0"} | switch).items():
        monkeypatch.setenv(name, value)
    generate(context="20", tokens=2, attention=attention, device="cpu")
    assert path in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt": ""}, "the prompt is empty"),
        ({"prompt": "a", "context": "2k"}, "either a prompt or --context"),
        ({"context": "99M"}, "over the decoder's limit"),
        ({"attention": "flash"}, "use one of paged, planned"),
        ({"kv_dtype": "int4"}, "use one of f32, f16"),
        ({"kv_dtype": "int4", "model": "never-looked-up"}, "not a KV storage type"),
        ({"attention": "flash", "model": "never-looked-up"}, "use one of paged, planned"),
        ({"model": "32/8x128"}, "one layer's shape, and a whole model is needed"),
        ({"device": "tpu"}, "no device 'tpu'"),
        ({"drafter": "lokup"}, "a drafter is lookup, synthetic or a model"),
        ({"drafter": "synthetic:75"}, "give a share"),
        ({"model": "ds4"}, "no compressed layers"),
        ({"width": 500}, "from 1 to 64"),
        ({"weights": "checkpoint"}, "has no safetensors"),
        ({"model": "llama-3.1-8b", "context": "15M", "kv_dtype": "f32", "device": "cpu"}, "GiB"),
    ],
)
def test_a_mistake_is_named(options, cause):
    with pytest.raises(InputError, match=cause):
        generate(**options)
