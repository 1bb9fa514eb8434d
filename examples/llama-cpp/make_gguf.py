"""Write SmolLM2 as an f16 GGUF, for builds of llama.cpp that come without its converter.

pip install gguf transformers
python make_gguf.py smollm2-135m.gguf
"""

import json
from pathlib import Path

import gguf
import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer


def add_geometry(writer, config):
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def add_vocabulary(writer, tokenizer):
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    added = tokenizer.get_added_vocab()
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in added else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)


def add_weights(writer, model):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, weight in model.named_parameters():  # a tied output matrix is not repeated
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates a head's two halves against each other; llama.cpp, neighbours.
            halves = weight.unflatten(0, (-1, 2, model.config.head_dim // 2))
            weight = halves.transpose(1, 2).flatten(0, 2)
        dtype = torch.float32 if weight.ndim == 1 else torch.float16
        stored = names.get_name(name, try_suffixes=(".weight",))
        writer.add_tensor(stored, weight.detach().to(dtype).numpy())


def main(out: Path, checkpoint: str = "HuggingFaceTB/SmolLM2-135M-Instruct"):
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    writer = gguf.GGUFWriter(out, "llama")
    add_geometry(writer, model.config)
    add_vocabulary(writer, AutoTokenizer.from_pretrained(checkpoint))
    add_weights(writer, model)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    typer.run(main)
