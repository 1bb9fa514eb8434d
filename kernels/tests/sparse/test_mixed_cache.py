"""The cache of raw, compressed and index rows."""

import pytest
import torch

from attnbench_kernels.cache import CacheFullError, Storage
from attnbench_kernels.mixed import MixedCache, MixedLayer

DS4 = [MixedLayer()] * 2 + ([MixedLayer(512, 4, 128), MixedLayer(512, 128)] * 21)[:41]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("storage, mebibytes", [("f32", 527), ("f16", 279), ("fp8-b64", 162)])
def test_ds4_at_32k_takes_its_published_size_less_the_prefill_scratch(storage, mebibytes):
    scratch = 8 * (32768 // 4 + 2) * 512
    cache = MixedCache(DS4, context=32768, storage=storage)
    assert (cache.nbytes + scratch) / 2**20 == pytest.approx(mebibytes, abs=1)
    kinds = [rows for own in cache.layers for rows in (own.raw, own.compressed, own.index) if rows]
    assert sum(rows.values.untyped_storage().nbytes() for rows in kinds) == cache.nbytes


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("storage", ["f16", "fp8-b64"])
def test_rows_land_in_their_slots_through_wraps_and_a_rollback(storage, device):
    layers = [MixedLayer(64, 4, 16)]
    cache = MixedCache(layers, context=700, batch=2, chunk=8, storage=storage, device=device)
    raw, compressed, index = (
        torch.randn(2, *shape, device=device) for shape in ((700, 64), (175, 64), (175, 16))
    )

    def step(start, stop, sign=1):
        cache.extend(stop - start)
        done = slice(start // 4, stop // 4)
        cache.append(
            0, sign * raw[:, start:stop], sign * compressed[:, done], sign * index[:, done]
        )

    step(0, 601), step(601, 602), step(602, 610, sign=-1)
    cache.rollback(8)
    step(602, 700)
    own, slots = cache.layers[0], torch.arange(700 - 256, 700, device=device) % 256
    assert cache.lengths.tolist() == [700, 700]
    kinds = (own.raw[:, slots], raw[:, -256:]), (own.compressed, compressed), (own.index, index)
    for rows, given in kinds:
        right = Storage(storage).quantize(given).dequantize()
        assert torch.equal(rows.dequantize()[:, : given.shape[1]], right)


def test_what_would_corrupt_the_cache_is_refused_and_changes_nothing():
    cache = MixedCache([MixedLayer(16, 4)], context=1000, chunk=8)
    cache.extend(900)
    with pytest.raises(CacheFullError, match="1001 tokens"):
        cache.extend(101)
    with pytest.raises(ValueError, match="at most 129"):
        cache.rollback(130)
    with pytest.raises(ValueError, match=r"takes \(1, 225, 16\)"):
        cache.append(0, torch.zeros(1, 900, 16))
    with pytest.raises(ValueError, match="keeps no index rows"):
        cache.append(0, torch.zeros(1, 900, 16), torch.zeros(1, 225, 16), torch.zeros(1, 225, 16))
    assert cache.lengths.tolist() == [900]


def test_a_cache_that_does_not_fit_is_refused_with_its_size():
    with pytest.raises(CacheFullError, match=r"needs 11\.5\d GiB"):
        MixedCache(DS4, context=1_800_000, storage="f16", max_bytes=2**20)


def test_the_switch_chooses_the_storage(monkeypatch):
    monkeypatch.setenv("ATTNBENCH_KV_CACHE_TYPE", "fp8")
    assert MixedCache(DS4[:1], context=8).layers[0].raw.storage is Storage.FP8
