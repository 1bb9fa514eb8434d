"""Seeded random shapes, strides, tables and options."""

import random

import pytest
import torch

# Each of these compiles a kernel, so they are few. All else is drawn freely.
KINDS = [
    {"dims": (32, 32)},
    {"dims": (80, 80), "dtype": torch.float16},
    {"dims": (128, 128), "dtype": torch.bfloat16},
    {"dims": (128, 128), "dtype": torch.bfloat16, "storage": "fp8"},
    {"dims": (136, 72), "dtype": torch.float16, "storage": "fp8-b64", "shared": True},
]


def drawn(seed):
    draw = random.Random(seed)
    width, kv_heads, batch = draw.randint(1, 6), draw.randint(1, 2), draw.randint(1, 4)
    edges = [0, 1, 63, 64, 65, 128, 257]
    options = {
        "lengths": [draw.choice([draw.choice(edges), draw.randint(0, 500)]) for _ in range(batch)],
        "width": width,
        "heads": (kv_heads * draw.randint(1, 6), kv_heads),
        "page": draw.choice([1, 3, 16, 48, 64, 256]),
        "layout": draw.choice(["HND", "NHD"]),
        "pad": draw.choice([0, 0, 1, 8, 16]),
        "spare_entries": draw.choice([0, 1, 40]),
        "sinks": draw.random() < 0.4,
    }
    if draw.random() < 0.4:
        options["window"] = draw.choice([1, 5, 64, 270])
    if draw.random() < 0.4:
        options["used"] = [draw.randint(0, width) for _ in range(batch)]
    return {**KINDS[seed % len(KINDS)], **options, "seed": seed}


@pytest.mark.parametrize("seed", range(25))
def test_native_matches_the_oracle(make_case, native, seed):
    make_case(**drawn(seed)).to(native).check(check=True, invariant=seed % 4 == 0)


@pytest.mark.parametrize("seed", range(25))
def test_composed_paths_match_the_oracle(make_case, device, seed):
    case = make_case(**drawn(seed)).to(device)
    for backend in ("fallback", "materialized", "reference"):
        case.check(backend=backend)
