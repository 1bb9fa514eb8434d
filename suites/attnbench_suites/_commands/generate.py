"""`attnbench generate`: one greedy generation, with the path that it took and where time went."""

import sys
from time import perf_counter
from typing import TYPE_CHECKING, Annotated

import typer

from attnbench import InputError, parse_count
from attnbench_suites._commands import _decoder_options as options

if TYPE_CHECKING:
    from attnbench_suites._decoder.engine import Engine
    from attnbench_suites._decoder.rounds import Tally

_DEFAULT_CONTEXT = "128"


def generate(
    prompt: Annotated[
        str | None, typer.Argument(help="The text to continue.", show_default=False)
    ] = None,
    model: options.Model = options.DEFAULT_MODEL,
    context: Annotated[
        str | None,
        typer.Option(
            help="Use a fixed prompt of this many tokens, such as 8k.",
            show_default=f"{_DEFAULT_CONTEXT} without a prompt",
        ),
    ] = None,
    tokens: Annotated[
        int, typer.Option("--tokens", "-n", min=1, help="The most to generate.")
    ] = 64,
    chat: Annotated[bool, typer.Option("--chat", help="Apply the chat template.")] = False,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Never stop early.")] = False,
    ids: Annotated[bool, typer.Option("--ids", help="Print the token ids too.")] = False,
    weights: options.Weights = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    attention: options.Attention = options.DEFAULT_ATTENTION,
    kv_dtype: options.KvDtype = None,
    drafter: options.Drafter = None,
    width: options.Width = None,
    chunk: options.Chunk = None,
) -> None:
    """Stream a greedy generation to stdout, and its path and timings to stderr."""
    if prompt is not None and context is not None:
        raise InputError("give either a prompt or --context, which makes one up")
    length = parse_count(context or _DEFAULT_CONTEXT)

    from attnbench_suites._decoder.engine import Engine, Settings
    from attnbench_suites._decoder.rounds import Tally

    engine = Engine(
        Settings(model, weights, dtype, device, attention, kv_dtype, drafter, width, chunk)
    )
    given = None if prompt is None else engine.text.encode(prompt, chat)
    if not length or given == []:
        raise InputError("the prompt is empty; give some text, or --context N")
    engine.load(engine.blocks_for(len(given) if given else length, tokens))
    given = given or engine.text.filler(length)  # only once the cache is known to fit
    if max(given) >= (vocabulary := engine.source.model.vocabulary):
        raise InputError(
            f"the prompt has token id {max(given)}, and the model's vocabulary is {vocabulary}; "
            "use the tokenizer that it was trained with"
        )
    _note(f"model: {engine.description}")

    spell, tally = engine.text.stream(given), Tally()
    prepared = perf_counter()
    for step in engine.generate(given, tokens, () if ignore_eos else engine.text.stop):
        if step is None:
            prepared = perf_counter()
            continue
        tally.add([step])
        print("".join(map(spell, step.ids)), end="", flush=True)
    decode_seconds = perf_counter() - prepared
    print(flush=True)

    _note(
        f"path: {', '.join(f'{name} x{calls}' for name, calls in sorted(engine.paths().items()))}"
    )
    _note(_rate("prefill", len(given) - 1, engine.prefill_seconds))
    _note(_rate("decode", len(tally.ids), decode_seconds))
    _note(_split(tally, engine))
    if stats := engine.attention.plan_stats():
        _note(
            f"plans: {stats.builds} builds, {stats.hits} hits, {stats.distinct_keys} distinct "
            f"keys, {stats.resident} resident, headroom {stats.headroom}"
        )
    if ids:
        _note(f"token ids ({len(tally.ids)}): {' '.join(map(str, tally.ids))}")


def _rate(name: str, tokens: int, seconds: float) -> str:
    return f"{name}: {tokens} tokens in {seconds:.3f} s = {tokens and tokens / seconds:.1f} tok/s"


def _split(tally: "Tally", engine: "Engine") -> str:
    draft, verify = (1e3 * s / tally.rounds for s in (tally.draft_seconds, tally.verify_seconds))
    if not engine.drafter:
        return f"rounds: {tally.rounds} of width 1, {verify:.2f} ms each"
    return (
        f"rounds: {tally.rounds} of width {engine.width}, draft {draft:.2f} ms + verify "
        f"{verify:.2f} ms each; {tally.accepted} of {tally.drafted} drafts accepted "
        f"({engine.drafter})"
    )


def _note(line: str) -> None:
    print(f"[{line}]", file=sys.stderr)
