"""A decoder's tensors, and the seeded ones that stand in for a model known only by its geometry."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from attnbench_suites._models import Layer, Model, Shape

# A matrix [out, in] and its bias.
Linear = tuple[Tensor, Tensor | None]

# Scores of this deviation make the output depend on a few dozen keys of thousands, as in a
# trained model. Flatter attention would average the cache away, and hide a faulty kernel.
_SCORE_DEVIATION = 2.0
_SINK_LOGIT = 6.0  # about the log-sum-exp of a hundred such scores, so that a sink matters
_ROPE_BASE = 10_000.0
_SMALL = {"hidden": 256, "mlp": 512, "vocabulary": 1024}


@dataclass(frozen=True, eq=False)
class Heads:
    """The attention half of a block."""

    shape: Shape
    norm: Tensor
    qkv: Linear  # the rows of Q, then K, then V unless K's row holds it
    out: Linear
    qk_norm: Tensor | None = None  # [2, qk_dim], for Q and for K
    sinks: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Block:
    heads: Heads | None  # None in a linear-attention layer, of which only the MLP is run
    norm: Tensor
    gate_up: Linear
    down: Linear


@dataclass(frozen=True, eq=False)
class Weights:
    model: Model
    embedding: Tensor  # [vocabulary, hidden]
    blocks: tuple[Block, ...]
    norm: Tensor
    head: Tensor  # [vocabulary, hidden]
    frequencies: dict[int, Tensor]  # by head dim: [dim / 2] f32 radians per position
    rotary_gain: float = 1.0  # YaRN's factor on cos and sin
    epsilon: float = 1e-5

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def dtype(self) -> torch.dtype:
        return self.embedding.dtype


def qkv_sizes(shape: Shape) -> list[int]:
    """How a row of the merged product divides into Q, K and, unless K's row holds it, V."""
    return [shape.q_heads * shape.qk_dim, *(shape.kv_heads * dim for dim in shape.row_dims)]


def parameter_count(model: Model) -> int:
    """With an untied head, and without the norms."""
    shapes = [layer.shape for layer in model.layers if layer.shape]
    attention = sum(sum(qkv_sizes(shape)) + shape.q_heads * shape.value_dim for shape in shapes)
    return model.hidden * (attention + 3 * model.mlp * len(model.layers) + 2 * model.vocabulary)


def rotary_frequencies(dim: int, base: float) -> Tensor:
    return 1.0 / base ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)


def small(model: Model) -> Model:
    """A narrow model of a few layers that keeps every attention shape of the given one."""
    shapes = list(dict.fromkeys(layer.shape for layer in model.layers if layer.shape))
    layers = tuple(Layer(shape) for shape in (shapes * 2 if len(shapes) == 1 else shapes))
    return replace(model, layers=layers, **_SMALL)  # type: ignore[arg-type]


def seeded(model: Model, dtype: torch.dtype, device: torch.device | str) -> Weights:
    """Random weights, made on the device. The same model and kind of device give the same ones."""
    generator = torch.Generator(device).manual_seed(0)

    def normal(*size: int, deviation: float = 1.0) -> Tensor:
        empty = torch.empty(size, dtype=dtype, device=device)
        return empty.normal_(0, deviation, generator=generator)

    def linear(rows: int, columns: int) -> Linear:
        return normal(rows, columns, deviation=columns**-0.5), None

    ones = torch.ones(model.hidden, dtype=dtype, device=device)

    def heads(shape: Shape) -> Heads:
        sizes = qkv_sizes(shape)
        qkv = linear(sum(sizes), model.hidden)
        qkv[0][: sizes[0]] *= _SCORE_DEVIATION / (shape.score_scale * shape.qk_dim**0.5)
        out = linear(model.hidden, shape.q_heads * shape.value_dim)
        sinks = normal(shape.q_heads).float() + _SINK_LOGIT if shape.sinks else None
        return Heads(shape, ones, qkv, out, sinks=sinks)

    blocks = tuple(
        Block(
            heads(layer.shape) if layer.shape else None,
            ones,
            linear(2 * model.mlp, model.hidden),
            linear(model.hidden, model.mlp),
        )
        for layer in model.layers
    )
    dims = {shape.qk_dim for shape in model.shapes}
    return Weights(
        model,
        normal(model.vocabulary, model.hidden),
        blocks,
        ones,
        linear(model.vocabulary, model.hidden)[0],
        {dim: rotary_frequencies(dim, _ROPE_BASE).to(device) for dim in dims},
    )
