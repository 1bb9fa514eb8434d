"""The checks of the sparse and mixed suites pass right kernels and catch wrong ones."""

import dataclasses
import random

import pytest
import torch

from attnbench_kernels.cache import Rows
from attnbench_kernels.mixed import mixed_attention
from attnbench_kernels.sparse import sparse_attention
from attnbench_suites import _models
from attnbench_suites._arms.paged import PagedArms
from attnbench_suites._mixed import MixedArms
from attnbench_suites._traffic.sparse import listed_bytes, sparse_case
from attnbench_suites.checks import Case

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PREFILL = Case.of("8/2x128", lengths=(150,), width=150, page=16, top=4)
DECODE = Case.of("8/2x128", lengths=(300,) * 3, prefix=144, storage="fp8", page=16, top=4)
DS4 = _models.load("ds4")
THREE_LAYERS = dataclasses.replace(DS4, layers=DS4.layers[1:4])


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    torch.manual_seed(0)


def passes(arm):
    """Whether the arm meets the tensor check, and the chase."""
    call = arm.build()
    mismatch = call.reference(*call.inputs).mismatch(call.function(*call.inputs))
    return mismatch is None, call.ids() == call.expected_ids


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", [PREFILL, DECODE], ids=["prefill", "decode"])
def test_right_sparse_kernels_pass_with_the_same_bits_in_both_layouts(case, device):
    hnd = PagedArms(case, device)
    nhd = hnd.like(layout="NHD")
    for backend in "reference", "fallback", "native":
        assert passes(nhd.arm(backend=backend)) == (True, True)
    a, b = (call.function(*call.inputs) for call in (hnd.arm().build(), nhd.arm().build()))
    assert torch.equal(a, b)


def with_unlisted(blocks, lengths):
    return torch.cat(
        [blocks, torch.zeros_like(blocks[..., :1]), blocks.amax(3, True) - 1], 3
    ), lengths


@pytest.mark.parametrize("case", [PREFILL, DECODE], ids=["prefill", "decode"])
@pytest.mark.parametrize(
    "fault",
    [
        lambda blocks, lengths: (blocks, lengths - 1),
        lambda blocks, lengths: (blocks, lengths + 1),
        lambda blocks, lengths: (blocks[..., :-1], lengths),
        lambda blocks, lengths: (blocks.flip(2), lengths),
        with_unlisted,
    ],
    ids=["last key dropped", "future key read", "block dropped", "other head", "unlisted block"],
)
def test_the_sparse_chase_catches(case, fault):
    def kernel(q, k, v, table, lengths, blocks):
        blocks, lengths = fault(blocks, lengths)
        return sparse_attention(q, k, v, table, lengths, blocks)

    assert passes(PagedArms(case, "cpu").arm(kernel)) == (False, False)


def test_the_sparse_tensor_check_catches_a_scale_off_by_five_percent():
    assert passes(PagedArms(DECODE, "cpu").arm(scale=1.05 * 128**-0.5)) == (False, True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "context, storage", [(1, "f16"), (130, "fp8"), (2400, "fp8"), (2400, "fp8-b64")]
)
def test_right_mixed_kernels_pass(context, storage, device):
    arms = MixedArms(THREE_LAYERS, context, storage, device)
    for backend in "reference", "fallback", "native":
        assert passes(arms.arm(backend=backend)) == (True, True)


@pytest.mark.parametrize(
    "changes, shift, chase_passes",
    [
        ({"window": 127}, 0, False),
        ({"window": 129}, 0, False),
        ({"chosen": None}, 0, False),
        ({}, -1, False),
        ({}, 1, False),
        ({"sinks": None}, 0, True),
    ],
)
def test_the_mixed_checks_catch(changes, shift, chase_passes):
    def attention(q, raw, lengths, **options):
        return mixed_attention(q, raw, lengths + shift, **options | changes)

    assert passes(MixedArms(THREE_LAYERS, 2400, "f16", "cpu").arm(attention)) == (
        False,
        chase_passes,
    )


def test_the_mixed_reference_shares_no_fault_with_the_package(monkeypatch):
    dequantize = Rows.dequantize
    monkeypatch.setattr(Rows, "dequantize", lambda *arguments: 1.05 * dequantize(*arguments))
    arm = MixedArms(THREE_LAYERS, 130, "fp8", "cpu").arm(backend="reference")
    assert passes(arm) == (False, True)


@pytest.mark.parametrize(("storage", "size"), [("fp8", 1), ("bf16", 2)])
@pytest.mark.parametrize(("shared", "keys"), [(0, 3 * 600), (50, 256 + 3 * 344)])
def test_the_read_limit_counts_each_listed_key_once(storage, size, shared, keys):
    case = sparse_case("decode", storage, batch=3, context=600, shared=shared, top=8)
    assert listed_bytes(case, PagedArms(case, "cpu").inputs) == keys * 4 * 2 * 128 * size
