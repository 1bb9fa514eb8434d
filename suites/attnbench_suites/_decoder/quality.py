"""What a storage type costs a real checkpoint: its predictions of prose, and its recall."""

import random
from dataclasses import dataclass

import torch
from torch import Tensor

from attnbench_suites._decoder.model import Decoder
from attnbench_suites._decoder.rounds import rounds
from attnbench_suites._decoder.text import Bytes

SCORED = 512  # tokens at the end of the prompt whose predictions are compared
_STEP = 16  # of them at a time, which is narrow enough for the decode kernel
_ANSWER_TOKENS = 6  # a space, four digits and a full stop, at worst
_OWNERS = (
    "Alice", "Bruno", "Clara", "David", "Elena", "Frank", "Grace", "Henry", "Irene", "James",
    "Karen", "Louis", "Maria", "Oscar", "Paula", "Robert", "Susan", "Thomas", "Victor", "Wendy",
)  # fmt: skip
SPARE_TOKENS = 32  # past the prompt, for a question and its answer


@dataclass(frozen=True)
class Quality:
    kl_divergence: float  # from the f32 cache's predictions, in nats per token
    top1_agreement: float  # the share of positions with the same likeliest token as f32's
    perplexity: float
    retrieval: float  # the share of questions answered right


def predictions(decoder: Decoder, prose: list[int]) -> Tensor:
    """Log-probabilities [scored, vocabulary] of the last tokens, each given all before it."""
    start = max(0, len(prose) - 1 - SCORED)
    decoder.sequence.length = 0
    decoder.prefill(prose[:start])
    fed = prose[start:-1]
    steps = (decoder.step(fed[at : at + _STEP])[1] for at in range(0, len(fed), _STEP))
    return torch.cat([logits.float().log_softmax(-1) for logits in steps])


def quality(decoder: Decoder, text: Bytes, prose: list[int], f32: Tensor) -> Quality:
    """`f32` is `predictions` of the same prose over an f32 cache."""
    own = predictions(decoder, prose)
    following = torch.tensor(prose[-len(own) :], device=own.device)
    return Quality(
        (f32.exp() * (f32 - own)).sum(-1).mean().item(),
        (own.argmax(-1) == f32.argmax(-1)).float().mean().item(),
        torch.nn.functional.nll_loss(own, following).exp().item(),
        _retrieval(decoder, text, prose),
    )


def _retrieval(decoder: Decoder, text: Bytes, prose: list[int]) -> float:
    """Overwrites the prose at even depths with a fact each, then asks for every one."""
    chance = random.Random(0)
    owners = _OWNERS[: max(1, len(prose) // SPARE_TOKENS)]
    codes = dict(zip(owners, chance.sample(range(1000, 10000), len(owners)), strict=True))
    added = len(text.encode(""))  # a tokenizer may open every text with a token of its own
    document = list(prose)
    for index, (owner, code) in enumerate(codes.items()):
        fact = text.encode(f"\nDoor code of {owner}: {code}.\n")[added:]
        at = added + index * (len(prose) // len(codes))
        document[at : at + len(fact)] = fact
    document = document[: len(prose)]
    decoder.sequence.length = 0
    decoder.prefill(document)

    right = 0
    for owner, code in codes.items():
        question = text.encode(f"\nDoor code of {owner}:")[added:]
        decoder.sequence.length = len(document)
        decoder.prefill(question[:-1])
        spell = text.stream(question)
        steps = rounds(decoder, document + question, _ANSWER_TOKENS)
        right += "".join(spell(step.ids[0]) for step in steps).strip().startswith(str(code))
    return right / len(codes)
