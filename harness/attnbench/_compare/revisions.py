"""One suite in two trees: each arm is held against the same arm of the base revision."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from attnbench._model.device import Device
from attnbench._model.errors import InputError
from attnbench._model.outcome import Status
from attnbench._model.plan import Job
from attnbench._model.protocol import (
    ArmFailure,
    ArmSet,
    ArmSpec,
    Limits,
    Outline,
    Provenance,
    Runner,
    Session,
)
from attnbench._worker.host import Target
from attnbench._worker.link import Link, WorkerLink
from attnbench._worker.runner import PythonArmSpec, PythonRunner, PythonSuite
from attnbench._worker.trees import Redirect, kept_packages


@dataclass(frozen=True)
class TwoTrees:
    name: str
    target: Target
    ours: Redirect
    theirs: Redirect
    label: str  # what the other tree is called in its arms' names
    commit: str  # of the other tree, where it has one
    scratch: Path  # holds the trees that are copies
    time_budget: float = 600.0  # a gate should rather take minutes than stay undecided

    def start(self, device: Device, limits: Limits) -> "TwoTreeRunner":
        return TwoTreeRunner(self, device, limits)


@dataclass(frozen=True)
class _Absent:
    """An arm that only the other side has. Leaving it out would let its loss pass a gate."""

    name: str
    reason: str

    def open(self) -> Session:
        raise ArmFailure(Status.UNSUPPORTED, self.reason)


class TwoTreeRunner:
    """A pair of fresh workers for each run, which serves all of that run's cells."""

    def __init__(
        self,
        trees: TwoTrees,
        device: Device,
        limits: Limits,
        connect: Callable[[], Link] | None = None,
    ) -> None:
        self._trees = trees
        pauses = device.kind == "cpu"
        connect = connect or partial(WorkerLink, device.environment, limits, pauses=pauses)
        self._ours, self._theirs = (
            PythonRunner(replace(trees.target, redirect=redirect), device, limits, connect)
            for redirect in (trees.ours, trees.theirs)
        )
        self._run: int | None = None
        self._measured = False

    def outline(self, given: Mapping[str, Sequence[str]]) -> Outline:
        self._theirs.spawn()
        outline = self._ours.outline(given)
        try:
            # A sample is drawn once, from files that only this tree may hold.
            theirs = self._theirs.outline({} if outline.sampling else given)
        except InputError as error:
            raise InputError(
                f"the suite does not load against {self._trees.label}: {error}"
            ) from None
        if outline.sampling:
            return outline
        # Axes may come from the code under test, and a cell that this tree dropped must show.
        return replace(outline, cells=list(dict.fromkeys([*outline.cells, *theirs.cells])))

    def arm_set(self, job: Job) -> ArmSet:
        # Whichever process comes first can differ for it, so they take turns at that too.
        runners = (self._ours, self._theirs)[:: 1 if job.run % 2 else -1]
        for runner in runners:
            if self._run not in (None, job.run):
                runner.restart()
            runner.spawn()
        self._run = job.run
        arm_sets = {runner: self._arm_set(runner, job) for runner in runners}
        ours, theirs = arm_sets[self._ours], arm_sets[self._theirs]
        if isinstance(ours, str):
            if isinstance(theirs, str):
                raise ArmFailure(Status.UNSUPPORTED, ours)
            ours = replace(theirs, specs=[_Absent(r.name, ours) for r in theirs.specs])
        self._measured = True
        if isinstance(theirs, str):
            theirs = ArmSet([_Absent(spec.name, theirs) for spec in ours.specs])
        return self._paired(ours, theirs)

    def provenance(self) -> Provenance:
        ours, theirs = self._ours.provenance(), self._theirs.provenance()
        own = {
            file: (self._base_name(label), digest)
            for file, (label, digest) in theirs.files.items()
            if file not in ours.files and _within(file, self._trees.theirs.tree)
        }
        if self._measured:
            self._refuse_same_code(ours, theirs, own)
        commit = {f"tree {self._trees.label}": self._trees.commit} if self._trees.commit else {}
        files, versions = {**ours.files, **own}, {**ours.versions, **commit}
        return replace(ours, files=files, versions=versions, scratch=f"{self._trees.scratch}/")

    def close(self) -> None:
        self._ours.close()
        self._theirs.close()

    def _arm_set(self, runner: PythonRunner, job: Job) -> ArmSet | str:
        """One tree's arms, or why that tree does not support the cell."""
        try:
            return runner.arm_set(job)
        except ArmFailure as failure:
            where = "this tree" if runner is self._ours else self._trees.label
            reason = f"in {where}: {failure.reason}"
            if failure.status is Status.UNSUPPORTED:
                return reason
            raise ArmFailure(failure.status, reason) from None

    def _paired(self, ours: ArmSet, theirs: ArmSet) -> ArmSet:
        base_arms = {spec.name: self._base_name(spec.name) for spec in theirs.specs}
        renamed: list[ArmSpec] = [
            replace(spec, name=base_arms[spec.name])
            for spec in theirs.specs
            if isinstance(spec, PythonArmSpec | _Absent)
        ]
        kept = {spec.name for spec in ours.specs}
        gone = [
            _Absent(name, "this tree has no such arm") for name in base_arms if name not in kept
        ]
        specs = [*renamed, *ours.specs, *gone]
        return replace(ours, specs=specs, base_arms=base_arms, revision=self._trees.label)

    def _base_name(self, name: str) -> str:
        return f"{name}@{self._trees.label}"

    def _refuse_same_code(
        self, ours: Provenance, theirs: Provenance, own: Mapping[str, tuple[str, str]]
    ) -> None:
        """`own` holds the files that the base's worker imported from the base."""
        trees = self._trees
        if not own:
            raise InputError(
                f"the suite imported nothing from {trees.label}, so both sides ran the same code. "
                "Name your function with --kernel, or your backend with --arms. A suite's own "
                "file always comes from this tree: keep the code under test in a module that it "
                "imports, and name that module's folder with --path if an installed copy shadows it"
            )
        digests = {digest for _, digest in ours.files.values()}
        unchanged = all(digest in digests for _, digest in own.values())
        if unchanged and ours.suite_edit:
            raise InputError(
                f"both sides ran the same code: the change at {ours.suite_edit} is in the suite's "
                "own file, which always comes from this tree. Move the code under test to a "
                "module that the suite imports. If only the suite was meant to change, say so "
                f"with --share {ours.suite_edit.rpartition(':')[0]}"
            )
        if unchanged and (borrowed := self._borrowed(theirs)):
            raise InputError(
                f"both sides ran the same code: {trees.label} has no version of {borrowed[0]} to "
                "import, and nothing else that the suite imports has changed. If that file is "
                f"part of the suite, say so with --share {borrowed[0]}. If it is built, use --build"
            )
        if not trees.ours.tree.is_relative_to(trees.theirs.tree):
            for file in ours.files:
                if _within(file, trees.theirs.tree):
                    raise InputError(f"this tree's worker imported {file} from {trees.label}")

    def _borrowed(self, theirs: Provenance) -> list[Path]:
        """The new or generated Python files that the base's worker took from the work tree."""
        redirect, suite = self._trees.theirs, self._trees.target.location
        changes, kept = redirect.changes, kept_packages(suite)
        paths = (
            redirect.relative(Path(file))
            for file, (label, _) in theirs.files.items()
            if label not in kept and file.endswith(".py") and file != os.path.realpath(suite)
        )
        return sorted(
            path
            for path in filter(None, paths)
            # Packaging tools write the version into a file that git ignores.
            if not (changes.base / path).exists() and path.stem.strip("_") != "version"
        )


def start_python(
    suite: PythonSuite | TwoTrees, device: Device, limits: Limits, connect: Callable[[], Link]
) -> Runner:
    """A runner of one tree or two, in the workers that `connect` makes."""
    if isinstance(suite, TwoTrees):
        return TwoTreeRunner(suite, device, limits, connect)
    return PythonRunner(suite.target, device, limits, connect)


def ask_arm(arms: ArmSet, name: str, request: str, *arguments: Any) -> Any:
    """Make a request about an arm to the worker that holds it."""
    spec = next((spec for spec in arms.specs if spec.name == name), None)
    if isinstance(spec, PythonArmSpec):
        return spec.link.ask(request, spec.arm, *arguments)
    reason = spec.reason if isinstance(spec, _Absent) else "the suite no longer offers it"
    raise ArmFailure(Status.UNSUPPORTED, reason)


def _within(file: str, tree: Path) -> bool:
    return Path(os.path.realpath(os.path.dirname(file))).is_relative_to(tree)
