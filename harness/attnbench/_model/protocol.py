"""What the loop needs of any kind of arm.

A `Runner` gives an `ArmSpec` per arm of a job. It opens into a `Session`, which is prepared with a
timer, gives samples, gives evidence, and closes. Any step may raise `ArmFailure`.
"""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from attnbench._model.cell import Cell, Value
from attnbench._model.device import Device
from attnbench._model.metric import Metric
from attnbench._model.outcome import Identity, Peers, Status
from attnbench._model.plan import Job
from attnbench._model.sampling import Sampling
from attnbench._model.search import Search
from attnbench._model.warnings import RunWarning

_LONGEST_WAIT = 2e6  # seconds; poll() counts milliseconds in 31 bits


class ArmFailure(Exception):
    """An arm gave no measurement. `fatal` says that the cell's other arms were lost with it."""

    def __init__(self, status: Status, reason: str, fatal: bool = False) -> None:
        super().__init__(status, reason, fatal)
        self.status, self.reason, self.fatal = status, reason, fatal


class BudgetSpent(Exception):
    """The sweep's time ran out. The job in progress is dropped, and no arm is blamed."""


@dataclass(frozen=True)
class Limits:
    timeout: float  # seconds for one step of one arm
    deadline: float = math.inf  # time.time() at which the budget is spent

    def seconds(self, at_least: float = 0.0) -> float:
        """How long the next step may take. After a time-out, ask again: it may be the budget's."""
        left = self.deadline - time.time()
        if left <= 0:
            raise BudgetSpent
        return min(max(self.timeout, at_least), left, _LONGEST_WAIT)


@dataclass(frozen=True)
class Capabilities:
    """What an open arm can do."""

    timers: tuple[str, ...]  # best first; a cell uses the best that all of its arms have
    laps: tuple[int, int] = (1, 1)  # the fewest and the most samples in a run
    warnings: tuple[RunWarning, ...] = ()


@dataclass(frozen=True)
class Evidence:
    """What an arm produced, and what really ran."""

    path: str = ""
    digest: str | None = None  # of the output's bits; None where it has no output
    ids: tuple[int, ...] | None = None
    output_checked: bool = False  # against a reference
    ids_checked: bool = False  # against the known right ones
    wrong: str | None = None  # how it missed either
    unsteady: str | None = None  # how it disagreed with itself
    varies: str | None = None  # how its calls differ; no fault if the baseline's do too
    draws: bool = False  # it uses random numbers
    responsive: bool | None = None  # whether its output followed a change of an input
    stale: str | None = None  # why its output seems not to be worked out from its inputs
    written: bool = False  # it returned nothing, so its output is the arrays that it wrote
    # By other arm: how it fails to leave in a shared input what that arm leaves there.
    unwritten: Mapping[str, str] = field(default_factory=dict)
    # By position among a `Call`'s arrays, other than its outputs: whether it changes that one.
    writes_input: Mapping[int, bool] = field(default_factory=dict)
    error: float | None = None  # its relative L2 distance from the reference
    reference_digest: str | None = None  # of the reference's exact values
    # Set where the output's own type chose the tolerance: which reference, and that type's epsilon.
    own_tolerance: tuple[int, float] | None = None
    lossy: bool = False
    counters: Mapping[Metric, float] = field(default_factory=dict)
    bytes: float | None = None
    flops: float | None = None


@dataclass(frozen=True)
class Array:
    """Part of an output, as a numpy array, and the epsilon of the dtype that it had."""

    values: Any
    epsilon: float  # 0 where values must be equal
    place: tuple[int, int] | None = None  # process and address, of an array that an arm wrote


class Session:
    """An open arm. `output` and `tie` may be asked after `close`, until the job ends."""

    capabilities: Capabilities

    def prepare(self, timer: str) -> str:
        """Get ready to be timed so, warm up, and say which cache state the samples will have."""
        return ""

    def sample(self) -> Mapping[Metric, float]:
        """One sample of each metric, the main one first."""
        raise NotImplementedError

    def evidence(self) -> Evidence:
        return Evidence()

    def output(self) -> Sequence[Array]:
        """Asked only where digests differ and no reference settles the matter."""
        return ()

    def tie(self, baseline_ids: Sequence[int]) -> tuple[bool, str]:
        """Whether rounding explains why its ids differ from these, and the evidence."""
        return False, ""

    def close(self) -> None:
        """Release what it holds. This never raises."""


class ArmSpec(Protocol):
    @property
    def name(self) -> str: ...

    def open(self) -> Session: ...


@dataclass(frozen=True)
class ArmSet:
    """The arms of one job, baseline first."""

    specs: Sequence[ArmSpec]
    base_arms: Mapping[str, str] = field(default_factory=dict)  # each arm's base revision
    exclusive: bool = False  # they cannot coexist, so they open and close in turn
    same_path: bool = False  # they are meant to take one path
    require: Identity | None = None
    user_kernels: frozenset[str] = frozenset()  # they always run, and `require` does not bind them
    seeded: bool = True  # inputs follow the run's seed; if not, every run must give the same ids
    peers: Peers = field(default_factory=Peers)
    revision: str = ""  # the one that the base arms come from


@dataclass(frozen=True)
class Provenance:
    """The code and the device that a runner has measured so far."""

    files: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # path: (label, digest)
    versions: Mapping[str, str] = field(default_factory=dict)
    switches: Mapping[str, str] = field(default_factory=dict)
    details: Mapping[str, Value] = field(default_factory=dict)  # of the device
    read_rate: float | None = None  # GB/s
    scratch: str = ""  # holds the copies of trees, which each invocation makes afresh
    suite_edit: str = ""  # FILE:LINE of timed code in the suite's file that the other tree lacks


@dataclass(frozen=True)
class Outline:
    """A suite's question and sweep on one device."""

    question: str
    cells: Sequence[Cell]
    separate: bool = False  # each cell is to be run and judged as a sweep of its own
    user_kernels: tuple[str, ...] = ()  # the arms that --kernel added
    # Its variables by name, and its commands under no name. Any secret in them is kept private.
    declared: tuple[tuple[str, str], ...] = ()
    sampling: Sampling | None = None
    search: Search | None = None


class Runner(Protocol):
    """A suite at work on one device."""

    def outline(self, given: Mapping[str, Sequence[str]]) -> Outline:
        """The sweep, with the axis values typed on the command line put in."""

    def arm_set(self, job: Job) -> ArmSet:
        """Begin a job, which ends the one before. A failure here is the whole cell's."""

    def provenance(self) -> Provenance: ...

    def close(self) -> None:
        """End every process that it started. Another thread may call this during a job."""


class SuiteSpec(Protocol):
    """Where arms come from. It holds no process, so it can be pickled and sent to a cluster."""

    @property
    def name(self) -> str: ...

    @property
    def time_budget(self) -> float:
        """Seconds that a sweep may spend on undecided cells, without --budget or --runs."""

    def start(self, device: Device, limits: Limits) -> Runner: ...
