"""Load several suites in turn in one worker, for `list` and `doctor`."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

from attnbench._arms.protocol import Limits, Stage
from attnbench._arms.python import PythonStage
from attnbench._cli.suites import find_python, installed
from attnbench._model.cell import Cell
from attnbench._model.errors import InputError
from attnbench._watch.device import Device

_LIMITS = Limits(timeout=300.0)


@dataclass(frozen=True)
class Surveyed:
    name: str
    stage: Stage
    question: str = ""
    cells: Sequence[Cell] = ()
    problem: str = ""  # why it does not load


def surveyed(suites: Sequence[str] | None, device: Device) -> Iterator[Surveyed]:
    """These suites, or all that are installed. Each stage is good until the next is asked for."""
    sources = [find_python(name) for name in suites or installed()]
    if not sources:
        return
    with closing(PythonStage(sources[0].target, device, _LIMITS)) as stage:
        for source in sources:
            stage.retarget(source.target)
            try:
                outline = stage.outline({})
            except InputError as error:
                yield Surveyed(source.name, stage, problem=str(error))
            else:
                yield Surveyed(source.name, stage, outline.question, outline.cells)
