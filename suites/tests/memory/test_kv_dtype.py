"""The arms of the `kv-dtype` suite."""

import pytest

from attnbench_suites._suites.kv_dtype import CACHE, ERROR, kv_dtype


def test_each_arm_meets_its_own_reference_and_reports_its_loss_apart():
    cell = kv_dtype(batch=2, context=1024, width=1, layer="8/2x128", device="cpu")
    arms = {name: arm.build() for name, arm in cell.arms.items()}
    assert list(arms) == ["f16", "f32", "fp8", "fp8-b64"]
    assert [arm.lossy for arm in arms.values()] == [False, False, True, True]
    for arm in arms.values():
        assert arm.reference(*arm.inputs).mismatch(arm.function(*arm.inputs)) is None
        assert list(arm.ids()) == list(arm.expected_ids)
    f16, f32, fp8, blocked = (arm.counters() for arm in arms.values())
    assert 0 == f32[ERROR] < f16[ERROR] < 0.002 < min(fp8[ERROR], blocked[ERROR])
    assert max(fp8[ERROR], blocked[ERROR]) < 0.06
    sizes = [readings[CACHE] for readings in (f16, f32, fp8, blocked)]
    assert sizes == pytest.approx([2, 4, 1, 144 / 128], rel=0.05)
