"""Real checkpoints give transformers' ids, and those that would be misread are refused."""

import json
from pathlib import Path

import pytest
import torch

from attnbench import InputError
from attnbench_suites._commands.generate import generate
from attnbench_suites._decoder.source import find
from attnbench_suites._decoder.text import text_of

LFS = "version https://git-lfs.github.com/spec/v1\n"
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 16,
}
FAMILIES = {
    "llama-3": ("llama", {"rope_parameters": LLAMA_3_ROPE, "shard": "40KB"}),
    "llama-biased": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "mistral": ("mistral", {"sliding_window": 9}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"rope_parameters": YARN, "max_position_embeddings": 64}),
}


def greedy(model, prompt, count):
    """transformers' ids and logits."""
    out = model.generate(
        torch.tensor([prompt]),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
        return_dict_in_generate=True,
        output_logits=True,
    )
    return out.sequences[0, len(prompt) :].tolist(), torch.cat(out.logits)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_transformers(checkpoint, generated, device, name):
    family, options = FAMILIES[name]
    folder, model = checkpoint(family, **options)
    prompt = list(range(3, 56))
    ids, logits = greedy(model, prompt, 12)
    steps, _ = generated(prompt, 12, folder, device, chunk=20)
    assert [step.ids[0] for step in steps] == ids
    torch.testing.assert_close(steps[-1].logits[0].cpu(), logits[-1], atol=1e-4, rtol=1e-4)


def test_smollm2_matches_transformers(generated_ids):
    transformers = pytest.importorskip("transformers")
    try:
        source = find("HuggingFaceTB/SmolLM2-135M-Instruct", "cpu")
    except InputError as error:
        pytest.skip(f"needs a download: {error}")
    prompt = text_of(source).encode("Repeat this: one red fox, two blue hens.", chat=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(source.folder, dtype=torch.float32)
    ids, _ = greedy(model, prompt, 10)
    del model
    assert generated_ids(prompt, 10, source.folder, drafter="lookup") == ids


def rewrite(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: min(f.glob("*.safetensors")).unlink(), "the shard model-00001.* is missing"),
        (lambda f: [x.unlink() for x in f.glob("model*")], "neither model.safetensors nor"),
        (lambda f: min(f.glob("*.index.json")).write_text('{"weight'), "lists no shards"),
        (lambda f: min(f.glob("*.safetensors")).write_text(LFS), "run `git lfs pull`"),
        (lambda f: rewrite(f, num_hidden_layers=3), "lack model.layers.2"),
        (
            lambda f: min(f.glob("*.safetensors")).write_text("version https://"),
            "cannot read model-",
        ),
        (lambda f: rewrite(f, num_hidden_layers=1), "holds model.layers.1"),
        (lambda f: rewrite(f, intermediate_size=96), r"is \[80, 48\], but config.json gives"),
        (lambda f: rewrite(f, model_type="olmo2"), "loads llama, .* not olmo2"),
        (lambda f: rewrite(f, rms_norm_eps="small"), "transformers rejects its config.json"),
        (lambda f: rewrite(f, head_dim=100), "layers of 4/2x100; .* multiples of 8"),
        (lambda f: rewrite(f, hidden_act="gelu"), "activation is 'gelu'"),
        (lambda f: rewrite(f, quantization_config={"bits": 4}), "quantised"),
        (lambda f: rewrite(f, rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "RoPE"),
    ],
)
def test_a_checkpoint_that_would_be_misread_is_refused(checkpoint, damage, cause):
    folder, _ = checkpoint(shard="40KB")
    damage(folder)
    with pytest.raises(InputError, match=cause):
        find(str(folder), "cpu").load()


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{")])
def test_a_lost_tokenizer_is_named(checkpoint, damage):
    folder, _ = checkpoint()
    damage(folder / "tokenizer.json")
    with pytest.raises(InputError, match="tokenizer"):
        text_of(find(str(folder), "cpu"))


def test_shards_that_the_index_does_not_list_are_left_alone(checkpoint):
    from safetensors.torch import save_file

    folder, model = checkpoint(shard="40KB")
    save_file({"model.norm.weight": torch.zeros(48)}, folder / "model-00099-of-00099.safetensors")
    assert torch.equal(find(str(folder), "cpu").load().norm, model.model.norm.weight)


def test_a_tied_embedding_may_be_saved_under_the_name_of_the_head(checkpoint):
    from safetensors.torch import save_model

    folder, model = checkpoint(tie_word_embeddings=True)
    save_model(model, folder / "model.safetensors")  # keeps lm_head.weight alone
    weights = find(str(folder), "cpu").load()
    assert weights.head is weights.embedding
    assert torch.equal(weights.embedding, model.lm_head.weight)


def test_a_folder_with_a_config_alone_runs_on_seeded_weights(tmp_path, checkpoint):
    (tmp_path / "config.json").write_text((checkpoint()[0] / "config.json").read_text())
    assert "geometry only" in find(str(tmp_path), "cpu").label


def test_a_broken_chat_template_is_named(checkpoint):
    folder, _ = checkpoint()
    (folder / "chat_template.jinja").write_text("{% for message in")
    with pytest.raises(InputError, match="its chat template fails"):
        text_of(find(str(folder), "cpu")).encode("a", chat=True)


def test_a_tokenizer_larger_than_the_model_is_named(checkpoint):
    folder, _ = checkpoint(vocab_size=64)
    with pytest.raises(InputError, match="token id 89, and the model's vocabulary is 64"):
        generate("z", model=str(folder), device="cpu")


def test_a_config_saved_with_a_bom_gives_the_same_ids(checkpoint, generated_ids):
    folder, _ = checkpoint()
    clean = generated_ids(20, 4, folder)
    for name in ("config.json", "generation_config.json"):
        (folder / name).write_text((folder / name).read_text(), "utf-8-sig", newline="\r\n")
    assert generated_ids(20, 4, folder) == clean


def test_streamed_text_holds_back_half_a_character(checkpoint):
    text = text_of(find(str(checkpoint()[0]), "cpu"))
    spell = text.stream(text.encode("a"))
    assert [spell(token) for token in text.encode(" é한")] == [" ", "", "é", "", "", "한"]
