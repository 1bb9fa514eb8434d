"""The project's tasks. `nox` runs the checks; `nox -s bench` and `nox -s gate` measure."""

import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "tests", "records"]
nox.options.reuse_venv = "yes"

_CRITERIA = sorted(Path("criteria").glob("*.toml"))
_REPORT = ["attnbench", "report", "results", "--out=reports", "--lead=steps-h100"]
_REPORT += [f"--criteria={file}" for file in _CRITERIA]
_RESULTS = ["python", "docs/_results/render.py"]


def _install(session: nox.Session) -> None:
    if session.venv_backend != "none":
        session.install("--editable", ".[dev]")


@nox.session
def lint(session: nox.Session) -> None:
    """Style, formatting, and which package may import which."""
    _install(session)
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", "--no-cache")


@nox.session
def types(session: nox.Session) -> None:
    """mypy on the source."""
    _install(session)
    session.run("mypy")


@nox.session
def tests(session: nox.Session) -> None:
    """The tests. Arguments go to pytest."""
    _install(session)
    session.run("pytest", "-n", "2", *session.posargs)


@nox.session
@nox.parametrize("tool", ["memcheck", "racecheck"])
def sanitize(session: nox.Session, tool: str) -> None:
    """The paged and sparse kernels under compute-sanitizer. It needs a GPU."""
    _install(session)
    hopper = "test_hopper and not (before or any_number or any_order or other_streams)"
    chosen = ["-n", "auto", "-m", "gpu", "-k", f"{hopper} or native_kernel and triton"]
    # Each tensor gets an allocation of its own, so an overrun shows. No graph can be captured then.
    session.env["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    session.run(
        *("compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"),
        "--report-api-errors=no",  # cuda-bindings asks the driver for functions that it lacks
        *("--kernel-name", "kns=paged_", "--kernel-name", "kns=sparse_"),
        *("python", "-m", "pytest", "kernels/tests/paged", "kernels/tests/sparse"),
        *(session.posargs or chosen),
        external=True,
    )


@nox.session
def records(session: nox.Session) -> None:
    """Hold ids, counters, criteria and reports to the committed records. No clock counts."""
    _install(session)
    with tempfile.TemporaryDirectory() as scratch:
        for suite in ("paged", "plan-cache"):
            fresh, committed = f"{scratch}/{suite}", f"results/{suite}-cpu"
            session.run("attnbench", "run", suite, "--device=cpu", "--runs=3", f"--out={fresh}")
            session.run("attnbench", "gate", fresh, f"--previous={committed}", "--untimed")
    for criteria in _CRITERIA:  # Each opens with a comment that gives the command for it.
        command, *_ = criteria.read_text(encoding="utf-8").splitlines()
        session.run(*command.removeprefix("#").split())
    session.run(*_REPORT, "--check")
    session.run(*_RESULTS, "--check")


@nox.session
def reports(session: nox.Session) -> None:
    """Make reports/, docs/results.md and the README's table again from results/."""
    _install(session)
    session.run(*_RESULTS)
    session.run(*_REPORT)


@nox.session
def release(session: nox.Session) -> None:
    """The last release's records, examples and documented code, those that measure included."""
    _install(session)
    session.run("pytest", "suites/tests/release", env={"RELEASE_CHECK": "1"})


@nox.session
def bench(session: nox.Session) -> None:
    """Measure a suite, `paged` by default. Arguments go to `attnbench run`."""
    _install(session)
    session.run("attnbench", "run", *(session.posargs or ["paged"]))


@nox.session
def gate(session: nox.Session) -> None:
    """The pull request's timed gate, against main. Arguments go to `attnbench compare`."""
    _install(session)
    default = ["paged", "--rev=main", "--arms=native", "--context=2k", "--width=1,4", "--margin=5%"]
    session.run("attnbench", "compare", *(session.posargs or default), "--gate")
