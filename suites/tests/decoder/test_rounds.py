"""However the work is cut up or guessed ahead, the ids are those of plain greedy decoding."""

import dataclasses

import pytest
import torch

from attnbench_suites._decoder.attention import open_attention
from attnbench_suites._decoder.drafters import LookupDrafter
from attnbench_suites._decoder.engine import Engine, Settings
from attnbench_suites._decoder.model import Decoder
from attnbench_suites._decoder.sequence import CachedSequence, new_cache
from attnbench_suites._decoder.weights import seeded, small
from attnbench_suites._models import PRESETS

SMALL = {"weights": "seeded-small"}


@pytest.mark.parametrize("preset", sorted(set(PRESETS) - {"ds4"}))
def test_every_preset_runs_and_native_agrees_with_the_reference(generated, preset):
    (*_, native), engine = generated(12, 2, preset, attention="native")
    (*_, exact), _ = generated(12, 2, preset, attention="reference")
    assert (native.logits - exact.logits).abs().max() < 1e-4
    assert "geometry only" in engine.description


def test_chunks_and_wrapped_rings_change_no_id(generated_ids, device):
    # The window of 128 and the chunk make a ring of 9 pages, which 300 tokens go round twice.
    whole = generated_ids(300, 8, "gpt-oss-20b", device, chunk=512, **SMALL)
    for attention in ("native", "ops"):
        assert (
            generated_ids(300, 8, "gpt-oss-20b", device, chunk=13, attention=attention, **SMALL)
            == whole
        )


@pytest.mark.parametrize("drafter", ["lookup", "synthetic:0.6", "phi-2"])
def test_speculation_changes_no_id(generated_ids, drafter):
    assert generated_ids(40, 21, drafter=drafter, width=5) == generated_ids(40, 21)


def test_rounds_accept_in_part_and_roll_back(generated, generated_ids, device):
    steps, engine = generated(40, 40, device=device, drafter="synthetic", width=4, **SMALL)
    assert {step.accepted for step in steps} > {0, 3}
    assert [i for step in steps for i in step.ids] == generated_ids(40, 40, device=device, **SMALL)
    assert engine.cache.free_pages == engine.blocks_for(40, 40)


def test_a_model_that_drafts_for_itself_is_always_accepted(generated):
    steps, _ = generated(30, 14, drafter="smollm2-135m", width=4)
    assert [(step.drafted, step.accepted) for step in steps] == [(3, 3), (3, 3), (3, 3), (1, 1)]


def test_a_draft_model_recovers_from_rejections(generated, generated_ids, checkpoint):
    target, _ = checkpoint()
    draft, _ = checkpoint(rms_norm_eps=0.005)  # the same weights, so it is often right
    prompt = list(range(30))
    steps, _ = generated(prompt, 24, target, drafter=str(draft), width=3)
    assert {step.accepted for step in steps} == {0, 1, 2}
    text = list(prompt)
    for step in steps[:-1]:
        afresh = generated_ids(text, 2, draft)
        assert afresh[: step.accepted] == step.ids[:-1]
        assert step.accepted == 2 or afresh[step.accepted] != step.ids[-1]
        text += step.ids


def test_a_stop_id_ends_a_round_early(generated_ids):
    ids = generated_ids(40, 12)
    assert generated_ids(40, 12, drafter="synthetic:1", width=8, stop={ids[3]}) == ids[:4]


def test_a_prompt_of_one_token(generated_ids):
    assert generated_ids([7], 3, drafter="smollm2-135m") == generated_ids([7], 3)


def test_lookup_prefers_the_longest_and_latest_match():
    drafter = LookupDrafter()
    drafter.start([1, 2, 3, 4, 9, 3, 5])
    assert drafter.draft([1, 2, 3, 4, 9, 3, 5], 2) == []
    assert drafter.draft([1, 2, 3, 4, 9, 3, 5, 2, 3], 2) == [4, 9]
    assert drafter.draft([1, 2, 3, 4, 9, 3, 5, 2, 3, 8, 3], 5) == [8, 3, 8, 3, 8]


def test_buckets_build_a_plan_at_each_edge_and_exact_shapes_every_round(generated, device):
    options = {"device": device, "dtype": "f32" if device == "cpu" else "bf16", **SMALL}
    if device == "cuda":
        pytest.importorskip("cudnn")
    for attention, builds in (("bucketed", 2), ("exact", 6)):
        _, engine = generated(254, 6, attention=attention, **options)
        assert engine.attention.plan_stats().builds == builds


def test_sequences_in_scattered_pages_do_not_disturb_each_other(generated_ids, device):
    engine = Engine(Settings("smollm2-135m", dtype="f32", device=device, attention="ops", **SMALL))
    engine.load(blocks=7, slots=2)
    first, second = engine.generate([1] * 20, 4, slot=0), engine.generate([2] * 20, 6, slot=1)
    next(first), next(second), first.close()
    prompt = engine.text.filler(60)  # takes the first's pages, and those after the second's
    pairs = zip(engine.generate(prompt, 6, slot=0), [None, *second], strict=True)
    ids = [(ours.ids[0], theirs.ids[0]) for ours, theirs in pairs if ours]
    alone = (generated_ids(p, 6, device=device, **SMALL) for p in (prompt, [2] * 20))
    assert ids == list(zip(*alone, strict=True))


@pytest.mark.parametrize(("storage", "row_bytes"), [("f16", 128), ("fp8", 64), ("fp8-b64", 80)])
def test_the_storage_switch_types_the_cache(generated, monkeypatch, storage, row_bytes):
    (exact,), _ = generated(32, 1)
    monkeypatch.setenv("ATTNBENCH_KV_CACHE_TYPE", storage)
    (typed,), engine = generated(32, 1)
    assert engine.cache.nbytes == 2 * 32 * 3 * 2 * row_bytes  # layers, tokens, heads, K and V
    assert 0 < (typed.logits - exact.logits).norm() / exact.logits.norm() < 0.3


@pytest.mark.gpu
@pytest.mark.parametrize("preset", ["llama-3.1-8b", "gemma-4-31b", "deepseek-v2-lite"])
def test_half_precision_on_a_gpu_stays_near_f32_on_the_cpu(preset):
    """Covers the fused operators, the graphs and the prefill kernels that only a GPU takes."""

    def logits(dtype, device):
        weights = moved(seeded(small(PRESETS[preset]), torch.float32, "cpu"), dtype, device)
        sequence = CachedSequence(new_cache(weights, 1400, 200))
        sequence.reserve(1400)
        decoder = Decoder(weights, sequence, open_attention("native"), chunk=200)
        decoder.prefill([i * 7 % 1000 for i in range(1300)])
        return torch.cat([decoder.step([i, i + 1])[1].float().cpu() for i in range(3)])

    assert (logits(torch.float16, "cuda") - logits(torch.float32, "cpu")).abs().max() < 0.03


def moved(value, dtype, device):

    if isinstance(value, torch.Tensor):
        return value.to(device, dtype)
    if isinstance(value, tuple):
        return tuple(moved(part, dtype, device) for part in value)
    if isinstance(value, dict):  # the rotary frequencies, which stay in f32
        return {dim: part.to(device) for dim, part in value.items()}
    if dataclasses.is_dataclass(value):
        parts = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
        return type(value)(**{name: moved(part, dtype, device) for name, part in parts.items()})
    return value
