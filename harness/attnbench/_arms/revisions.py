"""One suite in two trees: every arm gains a twin from the other tree as its baseline."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from attnbench._arms.protocol import (
    ArmFailure,
    Limits,
    Lineup,
    Outline,
    Provenance,
    Recipe,
    Session,
)
from attnbench._arms.python import PythonRecipe, PythonStage
from attnbench._model.errors import InputError
from attnbench._model.outcome import Status
from attnbench._model.plan import Job
from attnbench._watch.device import Device
from attnbench._worker.host import Target
from attnbench._worker.trees import Redirect


@dataclass(frozen=True)
class TwoTrees:
    name: str
    target: Target
    ours: Redirect
    theirs: Redirect
    label: str  # what the other tree is called in its arms' names
    commit: str = ""  # of the other tree
    patience: float = 600.0  # a gate should rather take minutes than stay undecided

    def start(self, device: Device, limits: Limits) -> "TwoStages":
        return TwoStages(self, device, limits)


@dataclass(frozen=True)
class _Absent:
    """An arm that only the other side has. Leaving it out would let its loss pass a gate."""

    name: str
    reason: str

    def open(self) -> Session:
        raise ArmFailure(Status.UNSUPPORTED, self.reason)


class TwoStages:
    """A pair of fresh workers for each run, which serves all of that run's cells."""

    def __init__(self, trees: TwoTrees, device: Device, limits: Limits) -> None:
        self._trees = trees
        self._ours, self._theirs = (
            PythonStage(replace(trees.target, redirect=redirect), device, limits)
            for redirect in (trees.ours, trees.theirs)
        )
        self._run: int | None = None
        self._measured = False

    def outline(self, given: Mapping[str, Sequence[str]]) -> Outline:
        self._theirs.spawn()
        outline = self._ours.outline(given)
        try:
            theirs = self._theirs.outline(given)
        except InputError as error:
            raise InputError(
                f"the suite does not load against {self._trees.label}: {error}"
            ) from None
        # Axes may come from the code under test, and a cell that this tree dropped must show.
        return replace(outline, cells=list(dict.fromkeys([*outline.cells, *theirs.cells])))

    def lineup(self, job: Job) -> Lineup:
        # Whichever process comes first can differ for it, so they take turns at that too.
        stages = (self._ours, self._theirs)[:: 1 if job.run % 2 else -1]
        for stage in stages:
            if self._run not in (None, job.run):
                stage.restart()
            stage.spawn()
        self._run = job.run
        lineups = {stage: self._lineup(stage, job) for stage in stages}
        ours, theirs = lineups[self._ours], lineups[self._theirs]
        if isinstance(ours, str):
            if isinstance(theirs, str):
                raise ArmFailure(Status.UNSUPPORTED, ours)
            ours = replace(theirs, recipes=[_Absent(r.name, ours) for r in theirs.recipes])
        self._measured = True
        if isinstance(theirs, str):
            theirs = Lineup([_Absent(recipe.name, theirs) for recipe in ours.recipes])
        return self._paired(ours, theirs)

    def provenance(self) -> Provenance:
        ours, theirs = self._ours.provenance(), self._theirs.provenance()
        own = {
            file: (self._twin(label), digest)
            for file, (label, digest) in theirs.files.items()
            if file not in ours.files and _within(file, self._trees.theirs.tree)
        }
        if self._measured:
            self._prove(ours, own)
        commit = {f"tree {self._trees.label}": self._trees.commit} if self._trees.commit else {}
        return replace(ours, files={**ours.files, **own}, versions={**ours.versions, **commit})

    def close(self) -> None:
        self._ours.close()
        self._theirs.close()

    def _lineup(self, stage: PythonStage, job: Job) -> Lineup | str:
        """One tree's arms, or why that tree does not support the cell."""
        try:
            return stage.lineup(job)
        except ArmFailure as failure:
            where = "this tree" if stage is self._ours else self._trees.label
            reason = f"in {where}: {failure.reason}"
            if failure.status is Status.UNSUPPORTED:
                return reason
            raise ArmFailure(failure.status, reason) from None

    def _paired(self, ours: Lineup, theirs: Lineup) -> Lineup:
        twins = {recipe.name: self._twin(recipe.name) for recipe in theirs.recipes}
        renamed: list[Recipe] = [
            replace(recipe, name=twins[recipe.name])
            for recipe in theirs.recipes
            if isinstance(recipe, PythonRecipe | _Absent)
        ]
        kept = {recipe.name for recipe in ours.recipes}
        gone = [_Absent(name, "this tree has no such arm") for name in twins if name not in kept]
        return replace(ours, recipes=[*renamed, *ours.recipes, *gone], twins=twins)

    def _twin(self, name: str) -> str:
        return f"{name}@{self._trees.label}"

    def _prove(self, ours: Provenance, own: Mapping[str, object]) -> None:
        """Refuse a comparison of some code with itself."""
        trees = self._trees
        if not own:
            raise InputError(
                f"the suite imported nothing from {trees.label}, so both sides ran the same code. "
                "The suite's file always comes from this tree: keep the code under test in a "
                "module that it imports, and name that module's folder with --path if an "
                "installed copy shadows it"
            )
        if not trees.ours.tree.is_relative_to(trees.theirs.tree):
            for file in ours.files:
                if _within(file, trees.theirs.tree):
                    raise InputError(f"this tree's worker imported {file} from {trees.label}")


def _within(file: str, tree: Path) -> bool:
    # Not the file's own link: a shared build output is a link into the work tree.
    return Path(os.path.realpath(os.path.dirname(file))).is_relative_to(tree)
