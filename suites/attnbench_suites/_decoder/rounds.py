"""Greedy generation as rounds of draft and verify. Classic decoding is the case with no drafts."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from time import perf_counter

from torch import Tensor

import attnbench
from attnbench_suites._decoder.drafters import Drafter, agreeing
from attnbench_suites._decoder.model import Decoder

_MAX_WIDTH = 64  # wider calls are prefill to the kernels


@dataclass(frozen=True)
class Round:
    ids: list[int]  # the target's picks: one for each accepted draft, and one more
    logits: Tensor  # [len(ids), vocabulary], overwritten by the next round
    drafted: int
    accepted: int
    draft_seconds: float
    verify_seconds: float


@dataclass
class Tally:
    """The sum of some rounds, without their logits."""

    ids: list[int] = field(default_factory=list)
    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0

    def add(self, steps: Iterable[Round]) -> "Tally":
        for step in steps:
            self.ids += step.ids
            self.rounds += 1
            self.drafted += step.drafted
            self.accepted += step.accepted
            self.draft_seconds += step.draft_seconds
            self.verify_seconds += step.verify_seconds
        return self


@dataclass(frozen=True)
class Speculation:
    drafter: Drafter
    width: int  # tokens per verify step: the last settled one, and the drafts


def check_width(width: int) -> None:
    if not 1 <= width <= _MAX_WIDTH:
        raise attnbench.InputError(f"width is {width}; it must be from 1 to {_MAX_WIDTH}")


def rounds(
    decoder: Decoder,
    prompt: Sequence[int],
    count: int,
    speculation: Speculation | None = None,
    *,
    script: Sequence[int] | None = None,
    stop: Collection[int] = (),
) -> Iterator[Round]:
    """Generates up to `count` ids, the last of which may be one of `stop`.

    The cache must hold all of the prompt but its last token, which the first round feeds, and any
    drafter must have been started. With a `script`, the text goes on with those ids whatever the
    model picks. Its picks are still what is yielded: up to the first that leaves the script they
    are those of a free run, and the rounds after it stay the same for every arm.
    """
    sequence = decoder.sequence
    sequence.length = len(prompt) - 1
    text = list(prompt)
    while (left := count + len(prompt) - len(text)) > 0:
        with attnbench.span("round"):
            began = perf_counter()
            drafts, fed = [], text[-1:]
            if speculation and speculation.width > 1:
                drafts = speculation.drafter.draft(text, speculation.width - 1)
                if drafts:  # short drafts are padded, so that one graph and one plan serve all
                    fed += drafts + drafts[-1:] * (speculation.width - 1 - len(drafts))
            drafted = perf_counter()
            picks, logits = decoder.step(fed)
            verified = perf_counter()

        settled = picks if script is None else script[count - left :]
        accepted = min(agreeing(drafts, settled), left - 1)
        ends = [index for index in range(accepted + 1) if settled[index] in stop]
        accepted = min([accepted, *ends])
        text += settled[: accepted + 1]
        sequence.length = len(text) - 1  # rolls the rejected drafts back
        yield Round(
            picks[: accepted + 1],
            logits[: accepted + 1],
            min(len(drafts), left - 1),
            accepted,
            drafted - began,
            verified - drafted,
        )
        if ends:
            return
