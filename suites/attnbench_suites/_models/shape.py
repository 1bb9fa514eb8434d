"""One attention layer as a kernel sees it, and the short text that stands for it on an axis."""

import math
import re
from dataclasses import dataclass
from typing import Any

from attnbench import InputError

_HEADS_AND_DIMS = re.compile(r"(\d{1,6})/(\d{1,6})[x×](\d{1,6})(?:/(\d{1,6}))?")
_OPTION = re.compile(
    r"(window)(\d{1,10})|(softcap|scale)((?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)|(sinks|shared)"
)


@dataclass(frozen=True)
class Shape:
    """Heads, dims and options of one attention layer."""

    q_heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int | None = None  # None: as qk_dim; read `value_dim`
    window: int | None = None  # visible keys, the query's own included
    softcap: float | None = None
    sinks: bool = False
    scale: float | None = None  # None: qk_dim ** -0.5; read `score_scale`
    shared_kv: bool = False  # V is a view of the first values of K's row

    def __post_init__(self) -> None:
        if self.v_dim == self.qk_dim:
            object.__setattr__(self, "v_dim", None)  # so that equal shapes compare equal
        for name in ("q_heads", "kv_heads", "qk_dim", "v_dim", "window", "softcap", "scale"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"{name} must be above 0, not {value}")
        if self.q_heads % self.kv_heads:
            raise InputError(f"{self.q_heads} query heads cannot share {self.kv_heads} KV heads")
        if self.shared_kv and self.value_dim > self.qk_dim:
            raise InputError(f"a V of {self.v_dim} cannot be a view of a K of {self.qk_dim}")

    @property
    def value_dim(self) -> int:
        return self.v_dim or self.qk_dim

    @property
    def score_scale(self) -> float:
        return self.scale or self.qk_dim**-0.5

    @property
    def row_dims(self) -> tuple[int, ...]:
        """The rows cached per token and KV head: K and V, or the one that they share."""
        return (self.qk_dim,) if self.shared_kv else (self.qk_dim, self.value_dim)

    @property
    def label(self) -> str:
        """Such as `32/8x128` or `16/8x256+window4096+softcap50`; `parse_shape` reads it back."""
        parts = [f"{self.q_heads}/{self.kv_heads}x{self.qk_dim}"]
        if self.v_dim:
            parts[0] += f"/{self.v_dim}"
        if self.shared_kv:
            parts.append("shared")
        if self.window:
            parts.append(f"window{self.window}")
        if self.sinks:
            parts.append("sinks")
        for name, number in (("softcap", self.softcap), ("scale", self.scale)):
            if number:
                parts.append(f"{name}{number:g}".replace("e+", "e"))
        return "+".join(parts)


def is_shape(text: str) -> bool:
    """Whether the text opens like a label, and so is not a model's name."""
    return bool(_HEADS_AND_DIMS.fullmatch(text.lower().partition("+")[0].strip()))


def parse_shape(label: str) -> Shape:
    """The shape that a label stands for; an error says how to write one."""
    first, *rest = (part.strip() for part in label.lower().split("+"))
    sizes = _HEADS_AND_DIMS.fullmatch(first)
    matches = [_OPTION.fullmatch(part) for part in rest]
    if not sizes or not all(matches):
        raise InputError(
            f"{label!r:.80} is no shape; write Q_HEADS/KV_HEADSxDIM[/V_DIM], then any of "
            "+windowN +softcapC +scaleS +sinks +shared"
        )
    options: dict[str, Any] = {}
    for window, keys, name, number, flag in (match.groups() for match in matches if match):
        if flag:
            options["sinks" if flag == "sinks" else "shared_kv"] = True
        else:
            options[window or name] = int(keys) if window else float(number)
    q_heads, kv_heads, qk_dim, v_dim = sizes.groups()
    return Shape(int(q_heads), int(kv_heads), int(qk_dim), int(v_dim or qk_dim), **options)
