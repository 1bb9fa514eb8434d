import math
from dataclasses import replace

import pytest
import torch

from attnbench import InputError
from attnbench_suites.checks import Case, build, expected, reference

CASE = Case.of("4/2x16+window20+sinks+softcap9", lengths=(70, 0, 5), width=3, dtype="f32")


def test_the_reference_is_the_definition():
    inputs = build(replace(CASE, query_lengths=(3, 1, 2), return_lse=True))
    out, lse = inputs.call(reference)
    q, k, v, table, _ = inputs.tensors
    sinks = inputs.keywords["sinks"].tolist()
    for b, row, head in torch.ones(3, 3, 4).nonzero().tolist():
        in_use = (3, 1, 2)[b]
        position = CASE.lengths[b] - in_use + row if row < in_use else -1
        total, weighted = math.exp(sinks[head]), torch.zeros(16, dtype=torch.float64)
        for j in range(max(position - 19, 0), position + 1):
            slot = table[b, j // 16], head // 2, j % 16
            weight = math.exp(9 * math.tanh(q[b, row, head].double() @ k[slot].double() / 4 / 9))
            total, weighted = total + weight, weighted + weight * v[slot].double()
        assert torch.allclose(out[b, row, head], weighted / total, rtol=1e-10, atol=1e-12)
        assert lse[b, row, head].item() == pytest.approx(math.log(total), abs=1e-10)


@pytest.mark.parametrize("storage", [None, "fp8", "fp8-b64"])
@pytest.mark.parametrize("view", ["whole", "fused", "padded", "strided"])
def test_layouts_and_views_hold_the_same_values(view, storage):
    case = replace(CASE, storage=storage)
    moved = build(replace(case, layout="NHD", view=view, first_page=3))
    assert moved.k.is_contiguous() == (view == "whole" and storage != "fp8-b64")
    assert torch.equal(moved.call(reference), build(case).call(reference))


@pytest.mark.parametrize("storage", ["f16", "bf16", "fp8", "fp8-b64"])
def test_storage_types_hold_the_same_values_up_to_rounding(storage):
    case = Case.of("4/2x128", lengths=(200,), dtype="f32")
    exact, stored = (build(c).call(reference) for c in (case, replace(case, storage=storage)))
    assert 0 < (stored - exact).norm() / exact.norm() < 0.08


def test_only_visible_slots_are_finite_and_only_used_entries_in_range():
    inputs = build(replace(CASE, spare_columns=2))
    for pool in (inputs.k, inputs.v):
        assert pool.isfinite().sum() == (22 + 5) * 2 * 16
    in_range = (inputs.page_table >= 0) & (inputs.page_table < len(inputs.k))
    assert in_range.sum(1).tolist() == [5, 0, 1]


def test_a_shared_v_is_a_view_and_its_bytes_count_once():
    case = Case.of("16/1x576/512+shared", lengths=(100,))
    inputs = build(case)
    assert inputs.v.data_ptr() == inputs.k.data_ptr()
    assert case.bytes == 2 * (100 * 576 + 16 * (576 + 512))


def test_only_the_keywords_that_a_case_needs_are_passed():
    assert build(Case.of("4/2x16", lengths=(3,))).keywords == {}


def test_a_short_sequence_does_not_hide_a_fault_in_a_long_one():
    inputs = build(Case.of("8/2x64", lengths=(3, 8192)))
    out = inputs.call(reference).bfloat16()
    assert expected(inputs).mismatch(out) is None
    out[1] *= 1.05
    assert "relative to the size of the row" in expected(inputs).mismatch(out)


@pytest.mark.parametrize(
    "changes",
    [{"lengths": ()}, {"lengths": (-1,)}, {"dtype": "fp16"}, {"width": 0}, {"query_lengths": (1,)}],
)
def test_a_bad_case_is_a_users_mistake(changes):
    with pytest.raises(InputError):
        replace(CASE, **changes)
