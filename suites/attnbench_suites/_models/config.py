"""Turns a parsed config.json into a geometry, or raises a ValueError that says why it cannot."""

import re
from typing import Any

from attnbench_suites._models.families import FAMILIES, NESTED_SIZES, Family, Pattern
from attnbench_suites._models.fields import Fields
from attnbench_suites._models.geometry import Indexer, Layer, Model, latent_layer, yarn_factor
from attnbench_suites._models.shape import Shape

MOST_LAYERS = 4096
_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_INDEXED, _COMPRESSED = "compressed_sparse_attention", "heavily_compressed_attention"
_DTYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
# Fields that, when set, mean attention of a kind that a Shape cannot describe.
_FOREIGN = (
    "is_encoder_decoder",
    "add_cross_attention",
    "cross_attention_layers",
    "attention_chunk_size",
    "dual_chunk_attention_config",
    "alibi",
)


def read_config(name: str, config: Any) -> Model:
    if not isinstance(config, dict):
        raise ValueError("it holds no JSON object, so it is not a model's config")
    outer = Fields(config)
    nested = outer.table("text_config") or outer.table("llm_config")
    model_type = _model_type(nested or config, config)
    family = FAMILIES[model_type]
    fields = Fields(
        nested or config, family.defaults, NESTED_SIZES.get(model_type, {}) if nested else {}
    )
    _refuse_foreign(fields, family)

    layers = tuple(
        _layer(_layer_fields(fields, index, kind), family, index, kind)
        for index, kind in enumerate(_kinds(fields, family))
    )
    if not any(layer.shape for layer in layers):
        raise ValueError("none of its layers has a KV cache")
    hidden = fields.count("hidden_size")
    return Model(
        name,
        hidden,
        fields.count("intermediate_size", 4 * hidden if fields.get("n_embd") else None),
        fields.count("vocab_size"),
        layers,
        _DTYPES.get(str(fields.get("dtype") or outer.get("dtype")), "bf16"),
    )


def _model_type(text: dict[str, Any], whole: dict[str, Any]) -> str:
    stated = text.get("model_type") or whole.get("model_type")
    if not stated and isinstance(classes := text.get("architectures"), list) and classes:
        stem = re.sub("(ForCausalLM|LMHeadModel)$", "", str(classes[0])).lower()
        stated = next((name for name in FAMILIES if name.replace("_", "") == stem), classes[0])
    if not stated:
        raise ValueError("it has no model_type, so its attention is unknown")
    if (model_type := str(stated).removesuffix("_text")) not in FAMILIES:
        raise ValueError(
            f"the attention of model_type {stated!r:.60} is unknown; "
            'if it is the same as Llama\'s, set model_type to "llama" in a copy'
        )
    return model_type


def _refuse_foreign(fields: Fields, family: Family) -> None:
    names = list(_FOREIGN)
    if family.pattern is not Pattern.LATENT:
        names.append("kv_lora_rank")
    if family.pattern is not Pattern.COMPRESSED:
        names.append("index_topk")
    if fields.get("use_bidirectional_attention") != "vision":
        names.append("use_bidirectional_attention")
    for name in names:
        if fields.get(name):
            raise ValueError(f"it sets {name}, which is not understood for this model_type")


def _has_window(fields: Fields) -> bool:
    switched_off = fields.get("use_sliding_window") is not None and not fields.flag(
        "use_sliding_window"
    )
    return not switched_off and fields.count("sliding_window", 0, minimum=0) > 0


def _kinds(fields: Fields, family: Family) -> list[str]:
    """Each layer's kind, under the names that `layer_types` uses."""
    count = fields.count("num_hidden_layers")
    if count > MOST_LAYERS:
        raise ValueError(f"{count} layers are past the limit of {MOST_LAYERS}")
    if listed := fields.per_layer("layer_types", count):
        return [str(kind) for kind in listed]

    def periodic(kind: str, name: str) -> list[str]:
        return [kind if (index + 1) % fields.count(name) else _FULL for index in range(count)]

    match family.pattern:
        case Pattern.COMPRESSED:
            ratios = fields.per_layer("compress_ratios", count)
            if not ratios:
                raise ValueError("it has neither layer_types nor compress_ratios")
            kinds = {"0": _SLIDING, "4": _INDEXED, "128": _COMPRESSED}
            return [kinds.get(str(ratio), f"compression by {ratio}") for ratio in ratios]
        case Pattern.LINEAR_PERIOD:
            return periodic(_LINEAR, "full_attention_interval")
        case _ if not _has_window(fields):
            return [_FULL] * count
        case Pattern.SLIDING:
            return [_SLIDING] * count
        case Pattern.SLIDING_TAIL:
            first = fields.count("max_window_layers", minimum=0)
            return [_SLIDING if index >= first else _FULL for index in range(count)]
        case Pattern.SLIDING_PERIOD:
            return periodic(_SLIDING, "sliding_window_pattern")
    raise ValueError("it has a sliding_window but no layer_types to say which layers use it")


def _layer_fields(fields: Fields, index: int, kind: str) -> Fields:
    """The config as one layer sees it."""
    own: dict[str, Any] = {}
    count = fields.count("num_hidden_layers")
    if heads := fields.per_layer("num_attention_heads_per_layer", count):
        own["num_attention_heads"] = heads[index]
    if fields.get("per_layer_config") is not None:
        by_index = Fields(fields.table("per_layer_config"))
        for digits in range(1, len(str(count)) + 1):  # the keys are padded with zeros
            own |= by_index.table(f"{index:0{digits}}")
    elif kind == _FULL and fields.get("global_head_dim"):
        own["head_dim"] = fields.count("global_head_dim")
        if fields.flag("attention_k_eq_v") and fields.get("num_global_key_value_heads"):
            own["num_key_value_heads"] = fields.count("num_global_key_value_heads")
    return fields.overridden(own)


def _layer(fields: Fields, family: Family, index: int, kind: str) -> Layer:
    if family.pattern is Pattern.LATENT and kind == _FULL:
        return _latent(fields)
    if family.pattern is Pattern.COMPRESSED and kind in (_SLIDING, _INDEXED, _COMPRESSED):
        return _compressed(fields, kind)
    if kind == _LINEAR:
        return Layer(None, owns_cache=False)
    if kind not in (_FULL, _SLIDING) or family.pattern in (Pattern.LATENT, Pattern.COMPRESSED):
        raise ValueError(f"layer {index} is {kind!r:.60}, which is not understood here")
    sliding = kind == _SLIDING
    if sliding and not _has_window(fields):
        raise ValueError(
            f"layer {index} is {_SLIDING}, but sliding_window is unset or switched off"
        )
    heads = fields.count("num_attention_heads")
    dim = _head_dim(fields, heads)
    shape = Shape(
        heads,
        1 if fields.flag("multi_query") else fields.count("num_key_value_heads", heads),
        dim,
        window=fields.count("sliding_window") if sliding else None,
        softcap=fields.number("attn_logit_softcapping") or None,
        sinks=family.sinks or (sliding and fields.flag("swa_attention_sink_enabled")),
        scale=family.scale or _scale(fields, dim, index),
    )
    borrowers = fields.count("num_kv_shared_layers", 0, minimum=0)
    return Layer(shape, owns_cache=index < fields.count("num_hidden_layers") - borrowers)


def _head_dim(fields: Fields, heads: int) -> int:
    if fields.get("head_dim") is not None:
        return fields.count("head_dim")
    hidden = fields.count("hidden_size")
    if hidden % heads:
        raise ValueError(f"head_dim is missing, and {heads} heads do not divide {hidden}")
    return hidden // heads


def _scale(fields: Fields, dim: int, index: int) -> float | None:
    """The factor on q·k, or None where it is the usual one."""
    divisor = fields.number("query_pre_attn_scalar") or dim
    scale = fields.number("attention_multiplier") or divisor**-0.5
    if fields.get("scale_attn_weights") is False:
        scale = 1.0
    if fields.flag("scale_attn_by_inverse_layer_idx"):
        scale /= index + 1
    return None if scale == dim**-0.5 else scale


def _latent(fields: Fields) -> Layer:
    rope = Fields(fields.table("rope_parameters"))
    return latent_layer(
        fields.count("num_attention_heads"),
        fields.count("kv_lora_rank"),
        fields.count("qk_nope_head_dim"),
        fields.count("qk_rope_head_dim"),
        fields.count("v_head_dim"),
        yarn_factor(rope.number("factor") or 1.0, rope.number("mscale_all_dim") or 0.0),
    )


def _compressed(fields: Fields, kind: str) -> Layer:
    raw = Shape(
        fields.count("num_attention_heads"),
        fields.count("num_key_value_heads", 1),
        fields.count("head_dim"),
        window=fields.count("sliding_window"),
        sinks=True,
        shared_kv=True,
    )
    if kind == _SLIDING:
        return Layer(raw)
    ratio = Fields(fields.table("compress_rates"), {_INDEXED: 4, _COMPRESSED: 128}).count(kind)
    if kind == _COMPRESSED:
        return Layer(raw, compress_ratio=ratio)
    sizes = (fields.count(name) for name in ("index_n_heads", "index_head_dim", "index_topk"))
    return Layer(raw, compress_ratio=ratio, indexer=Indexer(*sizes))
