"""What can be known of the Hopper kernel without a GPU: its rules, and that it compiles."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from attnbench_kernels._gpu import GpuProperties
from attnbench_kernels._paged.call import PagedCall

compiler = pytest.importorskip("attnbench_kernels._paged.hopper.compiler", exc_type=ImportError)
work = pytest.importorskip("attnbench_kernels._paged.hopper.work")

H100 = GpuProperties(132, 227 * 1024, overlaps=True)
FP8 = torch.float8_e4m3fn
needs_nvrtc = pytest.mark.skipif(compiler.version() < (12, 6), reason="needs NVRTC")


def call(heads=(32, 8), dims=(128, 128), batch=1, width=1, keys=8192, pages=4, **options):
    stored, shared = options.pop("stored", torch.bfloat16), options.pop("shared", False)
    q = torch.empty(batch, width, heads[0], dims[0], dtype=torch.bfloat16, device="meta")
    k, v = (torch.empty(pages, heads[1], 16, dim, dtype=stored, device="meta") for dim in dims)
    table = torch.empty(batch, keys // 16, dtype=torch.int32, device="meta")
    v = k[..., : dims[1]] if shared else v.as_strided(v.shape, v.stride(), 16)
    return PagedCall(q, k, v, table, table[:, 0], 0.1, **options)


SCALES = torch.empty(4, 8, 16, 64, dtype=torch.float16)[..., :2]


@needs_nvrtc
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"width": 65},
        {"width": 65, "dims": (256, 256), "stored": FP8},
        {"width": 65, "dims": (512, 512)},
        {"stored": FP8, "k_scale": SCALES, "v_scale": SCALES},
        {"stored": FP8},
        {"width": 4, "softcap": 30.0},
        {"dims": (512, 512)},
        {"width": 16, "dims": (64, 64)},
        {"width": 16, "dims": (256, 256)},
        {"heads": (128, 1), "dims": (576, 512), "shared": True},
    ],
    ids=" ".join,
)
def test_it_compiles_with_every_value_in_a_register(options):
    assert work.takes(call(**options))
    found = work.describe(call(**options), H100)
    _, account = compiler.compiled(found.source)
    assert all(f"'{kernel.name}'" in account for kernel in found.kernels)
    assert account.count(" 0 bytes spill stores") == account.count("spill stores") > 0
    assert "Performance Loss" not in account and "warning" not in account
    # With fewer, taking registers from the loader would wait for ever.
    if any(kernel.threads == 3 * 128 for kernel in found.kernels):
        assert "Used 168 registers" in account


@pytest.mark.parametrize(
    ("nvrtc", "driver", "usable"),
    [
        ((0, 0), 13000, False),
        ((12, 8), 12020, True),
        ((12, 8), 13000, True),
        ((13, 0), 12080, False),
    ],
)
def test_nvrtc_must_suit_the_driver(monkeypatch, nvrtc, driver, usable):
    from attnbench_kernels._paged.hopper import launch

    monkeypatch.setattr(launch, "version", lambda: nvrtc)
    monkeypatch.setattr(launch.driver, "cuDriverGetVersion", lambda: (0, driver))
    assert launch.usable() == usable


@needs_nvrtc
def test_a_kernel_is_compiled_once_and_kept_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    made = []
    monkeypatch.setattr(compiler, "compiled", lambda n: made.append(n) or (repr(n).encode(), ""))
    one, other = (("ROWS", 8),), (("ROWS", 16),)
    assert compiler.cubin(one) == compiler.cubin(one) != compiler.cubin(other)
    assert made == [one, other]


def test_sizes_and_options_of_the_step_compile_nothing():
    calls = [call(), call(batch=200), call(keys=64), call(window=9), call(heads=(12, 2))]
    assert len({work.describe(each, H100).source for each in calls}) == 1


def test_every_call_that_it_takes_fits_a_multiprocessor():
    dims = (8, 64, 80, 128, 192, 256, 288, 512, 576)
    for qk_dim, v_dim, width, stored in product(dims, dims, (1, 4, 9, 65), (torch.bfloat16, FP8)):
        each = call(dims=(qk_dim, v_dim), width=width, stored=stored)
        if work.takes(each):
            found = work.describe(each, H100)
            defines = dict(found.source.defines)
            (attend,) = {kernel for kernel in found.kernels if "attend" in kernel.name}
            assert defines["SHARED_BYTES"] <= attend.shared_bytes
            # Each block costs 1 KiB more, of 228.
            assert 228 * 1024 // (attend.shared_bytes + 1024) == defines.get("BLOCKS", 1)


@pytest.mark.parametrize(
    "refused",
    [
        call(stored=torch.float16),
        call(stored=FP8, width=8),
        call(stored=FP8, dims=(72, 72)),
        call(stored=FP8, k_scale=SCALES, v_scale=SCALES.contiguous()),
        call(dims=(576, 576)),
        call(batch=1025),
        call(invariant=True),
        call(pages=2**21 + 1),  # past 64 GiB
        replace(call(stored=torch.float32), q=torch.empty(1, 1, 32, 128)),
    ],
)
def test_what_it_leaves_to_triton(refused):
    assert work.takes(call(batch=1024, pages=2**21 - 1))
    assert not work.takes(refused)


def test_only_short_rows_of_alternating_heads_are_read_by_clusters():
    def cluster(each, nhd):
        k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (each.k, each.v))
        attend = work.describe(replace(each, k=k, v=v) if nhd else each, H100).kernels[0]
        assert attend.blocks % attend.cluster == 0
        return attend.cluster

    assert cluster(call(stored=FP8), nhd=True) == 2
    assert cluster(call(stored=FP8), nhd=False) == cluster(call(), nhd=True) == 1
    assert cluster(call(stored=FP8, heads=(9, 3)), nhd=True) == 1


@pytest.mark.parametrize(("heads", "dim", "mebibytes"), [((32, 8), 128, 34), ((16, 8), 256, 67)])
def test_a_steps_scratch_memory_stops_growing(heads, dim, mebibytes):
    for batch, width, keys in product((1, 130), (128, 8192), (2048, 1 << 20)):
        found = work.describe(call(heads, (dim, dim), batch, width, keys), H100)
        assert 4 * found.scratch_floats <= mebibytes << 20
