"""The requests that a worker answers: load a suite, build a run, and drive its arms."""

import gc
import importlib
import inspect
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from attnbench._api.arms import Call, Comparison, Lazy, Workload
from attnbench._api.loading import load_file, load_function
from attnbench._api.seeding import seed_all
from attnbench._api.suite import Suite
from attnbench._model.errors import InputError, NoCuda, unknown
from attnbench._model.metric import Metric
from attnbench._model.outcome import WHOLE_CELL, Identity, Peers
from attnbench._model.plan import Job
from attnbench._model.protocol import (
    ArmFailure,
    ArmSet,
    Array,
    Capabilities,
    Evidence,
    Outline,
    Provenance,
)
from attnbench._model.search import Search
from attnbench._worker.arms.call import OpenCall
from attnbench._worker.arms.run import CellNotes, RunState
from attnbench._worker.arms.workload import OpenWorkload
from attnbench._worker.candidates import TypedGrid, candidates, over_grid, search_of
from attnbench._worker.checks.settings import ArmSettings, instruments_guarded, require_real_timers
from attnbench._worker.failures import failure_of
from attnbench._worker.interpreter import interpret_triton
from attnbench._worker.sources import Imports
from attnbench._worker.suite_edits import edited_line
from attnbench._worker.trees import Redirect


@dataclass(frozen=True)
class Target:
    """A suite, and the users' kernels to add to it."""

    location: str  # a module's name, or the path of a .py file
    function: str | None = None  # which of several suites there
    kernels: tuple[tuple[str, str], ...] = ()  # (arm, FILE.py:FUNCTION)
    redirect: Redirect | None = None
    suite: Suite | None = None  # one that is already in memory, in a test's own process
    grid: TypedGrid | None = None  # the parameters of a search; None: it is no search


class Host:
    def __init__(self) -> None:
        self._imports = Imports()
        self._device = "cpu"
        self._kernels: dict[str, Callable[..., Any]] = {}
        self._search: Search | None = None
        self._notes: dict[Any, CellNotes] = {}  # by cell
        self._settings = ArmSettings()
        self._read_rate: float | None = None
        self._suite_edit = ""
        self._spacer: object = None  # shifts where a run's allocations fall
        self._drop_run()

    def answer(self, method: str, *arguments: Any) -> Any:
        """Every request comes through here, so that any exception becomes an arm's failure."""
        try:
            reply = getattr(self, method)(*arguments)
            self.synchronize()  # A faulting kernel is blamed on the arm that launched it.
        except (InputError, ArmFailure):
            raise
        except BaseException as error:  # An arm may even call sys.exit().
            raise failure_of(error, fatal=not self._survived()) from error
        return reply

    def load(self, target: Target, device: str, probe: bool) -> None:
        """`probe` checks that torch can use the GPU; a cluster's login node has none to check."""
        self._device, self._notes, self._settings = device, {}, ArmSettings()
        self._target = target
        if target.suite:
            self._suite, self._question = target.suite, target.suite.function.__doc__ or ""
            return
        sys.path.append(str(Path.cwd()))
        if target.redirect:
            target.redirect.install(target.location)
        if target.kernels and device == "cpu":
            interpret_triton()
        locate = target.redirect.function if target.redirect else str
        with instruments_guarded():
            if target.location.endswith(".py"):
                module = load_file(Path(target.location))
            else:
                module = importlib.import_module(target.location)
                self._imports.packages.add(target.location.partition(".")[0])
            self._kernels = {name: load_function(locate(spec)) for name, spec in target.kernels}
        self._suite = _only_suite(vars(module), target)
        self._question = inspect.getdoc(self._suite.function) or inspect.getdoc(module) or ""
        if target.grid is not None:
            self._search = search_of(self._suite, self._kernels, target.grid, device)
            self._kernels = over_grid(self._kernels, self._search)
        torch = sys.modules.get("torch")
        if probe and torch and not torch.cuda.is_available():
            raise NoCuda(
                f"torch {torch.__version__} cannot use this GPU. "
                "Install a CUDA build that suits the driver, or pass --device cpu"
            )
        gc.freeze()  # so that collecting between runs does not walk all of torch

    def outline(self, given: Mapping[str, Sequence[str]]) -> Outline:
        question = " ".join(self._question.split("\n\n")[0].split())
        cells, sampling = self._suite.sweep(self._device, given)
        if self._search:
            if sampling:
                raise InputError("tune takes no sample, since it judges each cell on its own")
            cells = list(dict.fromkeys(cell.without(self._search.axes) for cell in cells))
            return Outline("Which arm is best in each cell?", cells, search=self._search)
        return Outline(question, cells, user_kernels=tuple(self._kernels), sampling=sampling)

    def begin(self, job: Job) -> tuple[list[str], ArmSet]:
        """The names of the run's arms, and an `ArmSet` that lacks only their specs."""
        self._drop_run()
        notes = self._notes.setdefault(job.cell, CellNotes())
        self._run = RunState(job, self._device, notes, self._suite.function.__module__)
        gc.collect()
        if self._run.cuda:
            from attnbench._worker.timers.cuda import fresh_allocations

            self._spacer = fresh_allocations(random.SystemRandom())
        search, kernels = self._search, frozenset(self._kernels)
        comparison = candidates(search, job, self._offered) if search else self._offered(job)
        self._run.comparison = comparison
        if search:
            kernels = frozenset(n for n in comparison.arms if search.split(n)[0] in search.kernels)
        return list(comparison.arms), ArmSet(
            (),
            exclusive=comparison.exclusive,
            same_path=comparison.same_path,
            require=Identity(comparison.require) if comparison.require else None,
            user_kernels=kernels,
            peers=Peers(tuple(comparison.rivals), comparison.limit),
        )

    def open(self, name: str) -> Capabilities:
        with self._settings.of(name):
            arm = self._built(name)
            self._suite_edit = self._suite_edit or self._edit_in(arm)
            if isinstance(arm, Workload):
                self._open[name] = OpenWorkload(name, arm, self._run)
            else:
                self._open[name] = OpenCall(name, arm, self._run)
        return self._open[name].capabilities

    def prepare(self, name: str, timer: str) -> str:
        with self._settings.of(name):
            return self._open[name].prepare(timer)

    def sample(self, name: str) -> Mapping[Metric, float]:
        with self._settings.of(name):
            return self._open[name].sample()

    def evidence(self, name: str) -> Evidence:
        reference = self._open[name].reference()  # No arm's settings may reach it.
        with self._settings.of(name):
            evidence, self._outputs[name] = self._open[name].evidence(reference)
        if evidence.bytes and self._read_rate is None:
            from attnbench._worker.timers.memory import read_rate

            self._read_rate = read_rate(self._run.where)
        return evidence

    def output(self, name: str) -> Sequence[Array]:
        return self._outputs[name]()

    def tie(self, name: str, baseline_ids: Sequence[int]) -> tuple[bool, str]:
        if name not in self._open:
            self.open(name)
        arm = self._open[name]
        with self._settings.of(name):
            verdict = arm.tie(baseline_ids) if isinstance(arm, OpenWorkload) else (False, "")
        del arm
        self.close(name)
        return verdict

    def close(self, name: str) -> None:
        """Arms that can coexist stay until the run ends, in case of a question about a tie."""
        if self._run.comparison.exclusive:
            self._open.pop(name, None)
            self._run.forget()
            gc.collect()

    def provenance(self) -> Provenance:
        found = self._imports.provenance()
        return replace(found, read_rate=self._read_rate, suite_edit=self._suite_edit)

    def synchronize(self) -> None:
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def _survived(self) -> bool:
        """False where the CUDA context is poisoned, so that every later call would fail."""
        try:
            self.synchronize()
        except RuntimeError:
            return False
        return True

    def _drop_run(self) -> None:
        self._open: dict[str, OpenCall | OpenWorkload] = {}
        self._outputs: dict[str, Callable[[], list[Array]]] = {}
        self._spacer = None

    def _offered(self, job: Job) -> Comparison:
        seeded = {"torch", "numpy"} & sys.modules.keys()
        built = self._build(job)
        if seeded != {"torch", "numpy"} & sys.modules.keys():  # it imported one just now, unseeded
            built = self._build(job)
        return self._with_kernels(_comparison(built), job.named)

    def _build(self, job: Job) -> Any:
        seed_all(job.seed)
        with instruments_guarded():
            built = self._suite.build(job.cell, self._device)
        require_real_timers()
        return built

    def _built(self, name: str) -> Call | Workload:
        arm = self._run.comparison.arms[name]
        seed_all(self._run.job.seed)  # What a lazy arm draws must not depend on the build order.
        while isinstance(arm, Lazy):
            arm = arm.build()
        if isinstance(arm, Call | Workload):
            return arm
        if not callable(arm):
            raise InputError(
                f"arm {name!r} is a {type(arm).__name__}. "
                "Return something to call, such as lambda: f(x), not its result"
            )
        return Call(arm)

    def _edit_in(self, arm: Call | Workload) -> str:
        redirect = self._target.redirect
        if not redirect or not (file := redirect.edited(self._target.location)):
            return ""
        timed = arm.run if isinstance(arm, Workload) else (arm.function, arm.inputs)
        versions = redirect.changes.work / file, redirect.changes.base / file
        line = edited_line(timed, self._suite.function.__module__, *versions)
        return f"{file}:{line}" if line else ""

    def _with_kernels(self, comparison: Comparison, named: Sequence[str]) -> Comparison:
        """Adds the users' kernels, and the optional arms that are named. A kernel hides one."""
        arms, adapt = dict(comparison.arms), comparison.adapt
        for name, kernel in self._kernels.items():
            if adapt is None:
                raise InputError("this suite takes no --kernel: its Comparison has no adapt=")
            if name in arms:
                raise InputError(f"--kernel {name}: the suite already has an arm of that name")
            arms[name] = Lazy(lambda kernel=kernel: adapt(kernel))  # type: ignore[misc]
        arms |= {n: arm for n, arm in comparison.optional.items() if n in named and n not in arms}
        rivals = [name for name in comparison.rivals if name in arms and name not in self._kernels]
        return replace(comparison, arms=arms, rivals=rivals)


def _only_suite(names: Mapping[str, Any], target: Target) -> Suite:
    suites = {name: value for name, value in names.items() if isinstance(value, Suite)}
    if target.function:
        if target.function not in suites:
            raise unknown(f"suite in {target.location}", target.function, suites)
        return suites[target.function]
    if not suites:
        raise InputError(f"{target.location} has no function decorated with @attnbench.suite")
    own = {n: s for n, s in suites.items() if s.function.__module__ == names.get("__name__")}
    suites = own or suites  # a suite may be built on one that it imports
    if len(suites) > 1:
        choices = ", ".join(f"{target.location}:{name}" for name in suites)
        raise InputError(f"{target.location} holds several suites; name one of {choices}")
    return next(iter(suites.values()))


def _comparison(built: Any) -> Comparison:
    comparison = built if isinstance(built, Comparison) else Comparison(built)
    if not isinstance(comparison.arms, Mapping) or not comparison.arms:
        raise InputError(f"a suite must return a dict from names to arms, not {built!r:.60}")
    for name in comparison.arms:
        if not isinstance(name, str) or name.strip() in ("", WHOLE_CELL):
            raise InputError(f"{name!r} cannot name an arm; use a word")
    for name in filter(None, (*comparison.rivals, comparison.limit)):
        if name not in (*comparison.arms, *comparison.optional):
            raise unknown("rival or limit", name, comparison.arms)
    if comparison.require not in (None, "bitwise", "ids"):
        raise InputError(f"require={comparison.require!r}: write 'bitwise' or 'ids'")
    return comparison
