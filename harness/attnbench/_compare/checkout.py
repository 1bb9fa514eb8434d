"""Lay out the two trees of a comparison, leaving the work tree and its repository untouched."""

import filecmp
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from attnbench._compare.revisions import TwoTrees
from attnbench._measure.git import describe, git, outside_hook
from attnbench._model.errors import InputError
from attnbench._worker.changes import Changes
from attnbench._worker.runner import PythonSuite
from attnbench._worker.trees import Redirect

# Where projects keep their packages. These come before any installed copy.
_USUAL_ROOTS = (".", "src", "python")


def lay_out(
    suite: PythonSuite,
    rev: str | None,
    tree: str | None,
    build: str | None,
    shared: Sequence[str],
    paths: Sequence[str],
    scratch: Path,
) -> TwoTrees:
    """The arguments are the options of `compare`, and a folder for the copies."""
    ours = work = _work_root()
    for path in paths:
        if not (Path(path).is_dir() and Path(path).resolve().is_relative_to(work)):
            raise InputError(f"--path {path}: no such folder in this tree")
    base = scratch / "base"
    if rev is not None:
        label, commit, other = rev, _check_out(work, rev, base, f"--rev {rev}"), base
        names = _files(base)
    else:
        other = Path(tree or "").resolve()
        if other == work:
            raise InputError(f"--tree {tree}: it is this tree")
        if not other.is_dir():
            raise InputError(f"--tree {tree}: no such folder")
        label, commit, names = other.name, describe(other) or "", _sources(other)
        if build or shared:
            _copy_tree(other, base)
        else:
            base = other
    nested = other.relative_to(work) if other.is_relative_to(work) else None
    names |= {name for name in _sources(work) if nested not in name.parents}
    changed = frozenset(name for name in names if _differs(work / name, other / name))
    matching = _matching(work, shared)
    copied = _share(work, matching, base)
    # Both trees run this tree's suite in any case. Sharing it says that this is meant.
    suite_file = Path(suite.target.location).resolve()
    changed -= {name for name in matching if work / name == suite_file}
    if build:
        _copy_tree(work, ours := scratch / "ours")
        _share(work, matching, ours)
        _build(build, ours, "this tree")
        _build(build, base, label)
    changes = Changes(work, base, changed - copied, copied)
    roots = (*(Path(path).resolve() for path in paths), *(work / root for root in _USUAL_ROOTS))
    here = Redirect(ours, changes, roots, scratch / "our-extensions")
    there = Redirect(base, changes, roots, scratch / "base-extensions")
    return TwoTrees(suite.name, suite.target, here, there, label, commit, scratch)


def _work_root() -> Path:
    """The root of the repository that holds the working folder; without one, that folder."""
    try:
        return Path(git(Path.cwd(), "rev-parse", "--show-toplevel")).resolve()
    except InputError:
        return Path.cwd().resolve()


def _check_out(work: Path, revision: str, into: Path, named: str) -> str:
    """Write a revision's files, by way of an index of its own, and give its commit.

    `named` is what an error calls the revision.
    """
    try:
        git(work, "rev-parse", "--git-dir")
    except InputError as error:
        raise InputError(f"--rev needs a git repository; else use --tree DIR. {error}") from None
    try:
        commit = git(work, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    except InputError:
        raise InputError(f"{named}: no such commit. In a shallow clone, fetch it first") from None
    into.mkdir()
    index = {"GIT_INDEX_FILE": f"{into}.index"}
    git(work, "-c", "core.splitIndex=false", "read-tree", commit, environment=index)
    everything = ("--all", "--ignore-skip-worktree-bits")
    git(work, "checkout-index", *everything, f"--prefix={into}/", environment=index)
    for path, pinned in _submodules(work, commit):
        if (work / path / ".git").exists():
            (into / path).rmdir()
            _check_out(work / path, pinned, into / path, f"{named}, submodule {path} at {pinned}")
    Path(index["GIT_INDEX_FILE"]).unlink(missing_ok=True)
    return commit


def _sources(tree: Path) -> set[Path]:
    """A tree's files, with its uncommitted ones and submodules, and without what git ignores."""
    try:
        listed = git(tree, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    except InputError:
        listed = ""
    names = {Path(name) for name in listed.split("\0") if name}
    inner = {name for name in names if (tree / name / ".git").exists()}
    names |= {folder / name for folder in inner for name in _sources(tree / folder)}
    return names - inner or _files(tree)


def _files(tree: Path) -> set[Path]:
    return {path.relative_to(tree) for path in tree.rglob("*") if _is_file(path)}


def _is_file(path: Path) -> bool:
    return path.is_file() or path.is_symlink()


def _differs(ours: Path, base: Path) -> bool:
    if ours.is_file() and base.is_file():
        return not filecmp.cmp(ours, base, shallow=False)
    return ours.is_file() or base.is_file()


def _copy(source: Path, copy: Path, follow_symlinks: bool) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(source, copy, follow_symlinks=follow_symlinks)


def _copy_tree(tree: Path, into: Path) -> None:
    into.mkdir()
    for name in _sources(tree):
        if _is_file(tree / name):  # git also lists a file that has been deleted
            _copy(tree / name, into / name, follow_symlinks=False)


def _matching(work: Path, patterns: Sequence[str]) -> set[Path]:
    names = set()
    for pattern in patterns:
        inside = pattern and not Path(pattern).is_absolute() and ".." not in Path(pattern).parts
        if not (found := list(work.glob(pattern)) if inside else []):
            raise InputError(f"--share {pattern}: nothing under the tree's root matches")
        files = (file for path in found for file in (path, *path.rglob("*")) if file.is_file())
        names |= {file.relative_to(work) for file in files}
    return names


def _share(work: Path, names: set[Path], into: Path) -> frozenset[Path]:
    """Copy files of the work tree into another that lacks them, and give their names."""
    lacking = frozenset(name for name in names if not (into / name).exists())
    for name in lacking:
        _copy(work / name, into / name, follow_symlinks=True)
    return lacking


def _build(command: str, tree: Path, label: str) -> None:
    print(f"building {label}", file=sys.stderr)
    # The user wrote a shell command; its output goes where progress does.
    status = subprocess.run(
        command, shell=True, cwd=tree, env=outside_hook(), stdin=subprocess.DEVNULL, stdout=2
    )
    if status.returncode:
        raise InputError(f"--build failed in {label}, with status {status.returncode}")


def _submodules(work: Path, commit: str) -> list[tuple[str, str]]:
    entries = (entry.partition("\t") for entry in git(work, "ls-tree", "-rz", commit).split("\0"))
    return [(path, head.split()[2]) for head, _, path in entries if head.startswith("160000")]
