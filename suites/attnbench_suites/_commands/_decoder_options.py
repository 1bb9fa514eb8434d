"""The options that `generate` and `serve` share, so that their defaults cannot drift apart."""

from typing import Annotated

import typer

DEFAULT_MODEL = "smollm2-135m"
DEFAULT_ATTENTION = "paged"

Model = Annotated[
    str,
    typer.Option(
        help="A Llama-family checkpoint (folder or Hub id), or a preset or config.json to run on "
        "seeded weights."
    ),
]
Weights = Annotated[
    str | None,
    typer.Option(
        help="checkpoint, seeded or seeded-small (a few narrow layers).",
        show_default="checkpoint if there is one; else seeded, or seeded-small on a CPU",
    ),
]
Dtype = Annotated[
    str | None, typer.Option(help="f32, f16 or bf16.", show_default="the model's; f32 on a CPU")
]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="a GPU if there is one")
]
Attention = Annotated[
    str,
    typer.Option(
        help="paged (obeys ATTNBENCH_NATIVE) or planned (obeys ATTNBENCH_PLAN_BUCKET and its "
        "kin); or by name: native, fallback, materialized, reference, exact, bucketed, ops."
    ),
]
KvDtype = Annotated[
    str | None,
    typer.Option(
        help="f32, f16, bf16, fp8 or fp8-b64.", show_default="ATTNBENCH_KV_CACHE_TYPE, else --dtype"
    ),
]
Drafter = Annotated[
    str | None,
    typer.Option(
        help="Decode speculatively with lookup, a smaller checkpoint, or on seeded weights "
        "synthetic[:ACCEPTANCE]."
    ),
]
Width = Annotated[
    int | None,
    typer.Option(min=1, help="Tokens per verify step.", show_default="4 with a drafter, else 1"),
]
Chunk = Annotated[
    int | None,
    typer.Option(min=1, help="Tokens per prefill step.", show_default="2048; 256 on a CPU"),
]
