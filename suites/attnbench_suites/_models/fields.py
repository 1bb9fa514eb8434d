"""Typed access to a config's fields, under every name that models give them."""

import math
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

# GPT-2's and OPT's names for the same things.
_SYNONYMS = {
    "hidden_size": ("n_embd", "n_embed"),
    "intermediate_size": ("n_inner", "ffn_dim", "moe_intermediate_size"),
    "num_attention_heads": ("n_head",),
    "num_hidden_layers": ("n_layer",),
    "dtype": ("torch_dtype",),
    "rope_parameters": ("rope_scaling",),
}
_LARGEST_COUNT = 2**31


class Fields:
    """A stack of JSON objects, the first that has a field winning. Bad values raise ValueError."""

    def __init__(self, *layers: Mapping[str, Any]) -> None:
        self._values = ChainMap(*(dict(layer) for layer in layers))

    def overridden(self, values: Mapping[str, Any]) -> "Fields":
        return Fields(values, *self._values.maps)

    def get(self, name: str) -> Any:
        """The raw value; None where it is absent or null."""
        values = (self._values.get(key) for key in (name, *_SYNONYMS.get(name, ())))
        return next((value for value in values if value is not None), None)

    def count(self, name: str, default: int | None = None, minimum: int = 1) -> int:
        value = self.get(name)
        if value is None:
            if default is None:
                raise ValueError(f"{name} is missing")
            return default
        if not _is_number(value) or value % 1 or not minimum <= value < _LARGEST_COUNT:
            kind = "the text " if isinstance(value, str) else ""
            raise ValueError(
                f"{name} must be a whole number from {minimum} up, not {kind}{value!r:.40}"
            )
        return int(value)

    def number(self, name: str) -> float | None:
        value = self.get(name)
        if value is not None and not (_is_number(value) and 0 <= value < _LARGEST_COUNT):
            raise ValueError(f"{name} must be a number from 0 up, not {value!r:.40}")
        return None if value is None else float(value)

    def flag(self, name: str) -> bool:
        value = self.get(name)
        if value not in (None, True, False):
            raise ValueError(f"{name} must be true or false, not {value!r:.40}")
        return bool(value)

    def table(self, name: str) -> dict[str, Any]:
        value = self.get(name)
        if not isinstance(value, dict | None):
            raise ValueError(f"{name} must be an object, not {value!r:.40}")
        return value or {}

    def per_layer(self, name: str, layers: int) -> list[Any] | None:
        """A list with an entry per layer, less those of extra next-token prediction layers."""
        value = self.get(name)
        if value is None:
            return None
        spare = self.count("num_nextn_predict_layers", 0, minimum=0)
        if not isinstance(value, list) or not layers <= len(value) <= layers + spare:
            raise ValueError(f"{name} must list one entry for each of the {layers} layers")
        return value[:layers]


def _is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))
