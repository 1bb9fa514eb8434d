"""What must not change a single bit: the layout, the strides and, on request, the company."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from attnbench_kernels import paged_attention, path_counts

STORAGES = [
    {},
    {"dtype": torch.float16},
    {"storage": "fp8", "dims": (128, 128), "dtype": torch.bfloat16},
    {"storage": "fp8-b64", "dims": (128, 128), "dtype": torch.float16},
]


def copies_made_by(case):
    before = Counter(path_counts())
    out = case.run()
    return out, (Counter(path_counts()) - before)["paged.copy"]


@pytest.mark.parametrize("options", STORAGES)
def test_native_layouts_and_padding_give_the_same_bits_in_place(make_case, native, options):
    results = [
        copies_made_by(make_case((300, 40), layout=layout, pad=pad, **options).to(native))
        for layout, pad in (("HND", 0), ("NHD", 0), ("NHD", 16))
    ]
    assert all(torch.equal(out, results[0][0]) and copies == 0 for out, copies in results)


def shifted(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def every_other(x):
    return x.repeat_interleave(2, -1)[..., ::2]


def odd_rows(x):
    return torch.nn.functional.pad(x, (0, 1))[..., :-1]


@pytest.mark.parametrize("spoil", [shifted, every_other, odd_rows])
def test_native_copies_and_counts_views_that_it_cannot_read(make_case, native, spoil):
    """The clean call comes first, so a launch remembered by shape alone would be reused."""
    case = make_case(width=2, used=(2, 1), lengths=(40, 9), sinks=True).to(native)
    want = case.run()
    options = {
        name: spoil(x) if isinstance(x, torch.Tensor) else x for name, x in case.options.items()
    }
    spoiled = replace(case, args=tuple(map(spoil, case.args)), options=options)
    for _ in range(2):
        out, copies = copies_made_by(spoiled)
        assert torch.equal(out, want) and copies == 2


def test_native_tells_apart_calls_of_equal_shapes(make_case, native):
    for options in ({}, {"dtype": torch.float16}, {"shared": True}, {}, {"scale": 0.5}):
        make_case(**options).to(native).check()


@pytest.mark.parametrize("options", [*STORAGES, {"window": 150, "sinks": True}])
def test_native_invariant_rows_ignore_batch_mates_and_width(make_case, native, options):
    case = make_case((330, 700), width=9, **options).to(native)
    q, k, v, table, lengths = case.args
    together = case.check(invariant=True)
    for row in (0, 8):
        shorter = lengths[:1] - (8 - row)
        alone = paged_attention(
            q[:1, row : row + 1], k, v, table[:1, :21], shorter, invariant=True, **case.options
        )
        assert torch.equal(alone[0, 0], together[0, row])
