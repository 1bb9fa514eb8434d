"""A loaded model that takes prompts: what `generate` and `serve` share."""

from collections import Counter
from collections.abc import Collection, Generator
from dataclasses import dataclass

import torch

from attnbench import InputError
from attnbench_kernels.cache import PagedCache, Storage
from attnbench_suites._decoder.attention import open_attention
from attnbench_suites._decoder.drafters import (
    Drafter,
    LookupDrafter,
    ModelDrafter,
    SyntheticDrafter,
    default_drafter,
    draft_source,
    synthetic_acceptance,
)
from attnbench_suites._decoder.model import Decoder
from attnbench_suites._decoder.rounds import Round, Speculation, check_width, rounds
from attnbench_suites._decoder.sequence import PAGE, CachedSequence, default_chunk, new_cache
from attnbench_suites._decoder.source import Source, find
from attnbench_suites._decoder.text import text_of

_DEFAULT_WIDTH = 4


@dataclass(frozen=True)
class Settings:
    """The options as typed; None leaves a choice to the model, the device or the environment."""

    model: str
    weights: str | None = None
    dtype: str | None = None
    device: str | None = None
    attention: str = "paged"
    kv_dtype: str | None = None
    drafter: str | None = None
    width: int | None = None
    chunk: int | None = None


class Engine:
    """Checks the settings and loads the tokenizer. `load` then makes the weights and the cache."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.width = settings.width or (_DEFAULT_WIDTH if settings.drafter else 1)
        check_width(self.width)
        try:  # before a download of gigabytes
            self.attention = open_attention(settings.attention)
            Storage.choose(settings.kv_dtype)
        except ValueError as error:
            raise InputError(str(error)) from None
        self.source = find(
            settings.model, _device(settings.device), settings.weights, settings.dtype
        )
        self.drafter = (
            (settings.drafter or default_drafter(self.source)) if self.width > 1 else None
        )
        self._draft_source = draft_source(self.drafter, self.source) if self.drafter else None
        self.text = text_of(self.source)
        self._targets: list[Decoder] = []
        self._drafts: list[Decoder] = []

    def load(self, blocks: int, slots: int = 1) -> None:
        """Makes room for `slots` sequences that share `blocks` pages, and compiles the kernels."""
        try:
            self._targets = self._decoders(self.source, blocks, slots, {1, self.width})
            if self._draft_source:  # it steps by one token, and by two after a full accept
                self._drafts = self._decoders(self._draft_source, blocks, slots, {1, 2})
        except (MemoryError, NotImplementedError, ValueError) as error:
            # A model too large, an attention that cannot run here, a switch with a bad value.
            raise InputError(str(error).replace("smaller cell", "smaller model")) from None
        self.attention.reset()

    @property
    def cache(self) -> PagedCache:
        return self._targets[0].sequence.cache

    @property
    def description(self) -> str:
        return f"{self.source.label}; KV {self.cache.storage} on {self.source.device}"

    @property
    def prefill_seconds(self) -> float:
        return sum(decoder.prefill_seconds for decoder in self._targets)

    def paths(self) -> Counter[str]:
        """Attention calls by path. Another thread may be generating meanwhile."""
        copies = (Counter(dict(decoder.paths)) for decoder in self._targets + self._drafts)
        return sum(copies, Counter())

    def blocks_for(self, prompt_length: int, count: int) -> int:
        """The last id is never fed, but the last round's drafts are."""
        return -(-(prompt_length + count + self.width - 2) // PAGE)

    def generate(
        self, prompt: list[int], count: int, stop: Collection[int] = (), slot: int = 0
    ) -> Generator[Round | None, None, None]:
        """Yields None after each piece of preparation, then the rounds. Closing frees its pages."""
        target = self._targets[slot]
        decoders = [target, *self._drafts[slot : slot + 1]]
        try:
            for decoder in decoders:
                decoder.sequence.reserve(self.blocks_for(len(prompt), count) * PAGE)
            for start in range(0, len(prompt) - 1, target.chunk):
                target.prefill(prompt[start : min(start + target.chunk, len(prompt) - 1)])
                yield None
            if not self.drafter:
                yield from rounds(target, prompt, count, stop=stop)
                return
            script: list[int] | None = None
            drafter: Drafter = LookupDrafter()
            if acceptance := synthetic_acceptance(self.drafter):
                script = []
                for classic in rounds(target, prompt, count):
                    script += classic.ids
                    yield None
                drafter = SyntheticDrafter(script, acceptance)
            elif self._drafts:
                drafter = ModelDrafter(decoders[1], self.source.model.vocabulary)
            drafter.start(prompt)
            yield None
            speculation = Speculation(drafter, self.width)
            yield from rounds(target, prompt, count, speculation, script=script, stop=stop)
        finally:
            for decoder in decoders:
                decoder.sequence.release()

    def _decoders(self, source: Source, blocks: int, slots: int, widths: set[int]) -> list[Decoder]:
        weights = source.load()
        chunk = self.settings.chunk or default_chunk(weights.device)
        # The synthetic drafter goes back to the prompt's end, so its windows may not be rings.
        synthetic = self.drafter and synthetic_acceptance(self.drafter)
        reach = blocks * PAGE if synthetic else max(chunk, self.width)
        options = {"batch": slots, "pages": blocks, "storage": self.settings.kv_dtype}
        cache = new_cache(weights, blocks * PAGE, reach, **options)
        decoders = [
            Decoder(weights, CachedSequence(cache, row), self.attention, chunk=chunk)
            for row in range(slots)
        ]
        _warm(decoders[0], widths)
        return decoders


def _warm(decoder: Decoder, widths: set[int]) -> None:
    sequence = decoder.sequence
    sequence.reserve(sequence.cache.context)
    if decoder.weights.device.type == "cuda":  # a CPU has no prefill kernels to load
        decoder.prefill([0] * min(decoder.chunk, sequence.capacity))
    for width in widths:
        sequence.length = 0
        decoder.step([0] * width)
    sequence.release()
    decoder.paths.clear()
    decoder.prefill_seconds = 0.0


def _device(name: str | None) -> str:
    known = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name is None:
        return known[1] if known[1:] else "cpu"
    name = name.strip().lower()
    if (chosen := "cuda:0" if name == "cuda" else name) not in known:
        raise InputError(f"there is no device {name!r} here; use one of {', '.join(known)}")
    return chosen
