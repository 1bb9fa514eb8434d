"""Make a worker import from its own tree what it would have imported from the work tree."""

import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

from attnbench._worker.changes import Changes
from attnbench._worker.sources import is_measured


@dataclass(frozen=True)
class Redirect:
    tree: Path  # the root to import from: the base, the work tree, or a built copy of that
    changes: Changes
    roots: tuple[Path, ...]  # folders of the work tree to search before any installed copy
    extensions: Path  # torch builds extensions by name, so two trees must not share a folder

    def install(self, suite: str) -> None:
        """`suite` is the suite's file or module. It and the harness stay the work tree's."""
        sys.dont_write_bytecode = True
        if self.tree != self.changes.work:
            os.environ["TORCH_EXTENSIONS_DIR"] = str(self.extensions)
        sys.path[:0] = map(str, self.roots)
        sys.meta_path.insert(0, _TreeFinder(self, kept_packages(suite)))
        if (folder := self.relative(Path.cwd())) and (self.tree / folder).is_dir():
            os.chdir(self.tree / folder)  # for data and libraries that are opened by relative path

    def relative(self, path: Path) -> Path | None:
        """Where a path lies within this tree or the work tree. None for an installed one."""
        path = Path(os.path.realpath(path))
        # Either tree may lie inside the other, so the inner one is tried first.
        for root in sorted((self.tree, self.changes.work), reverse=True):
            if path.is_relative_to(root) and is_measured(f"{path}/"):
                return path.relative_to(root)
        return None

    def edited(self, suite: str) -> Path | None:
        """The suite's path within the trees, if the other tree has another version of its file."""
        path = self.relative(Path(suite)) if suite.endswith(".py") else None
        return path if path in self.changes.paths and self.changes.in_base(path) else None

    def function(self, target: str) -> str:
        """This tree's version of FILE.py:FUNCTION."""
        file, _, name = target.rpartition(":")
        if (path := self.relative(Path(file))) and not (self.tree / path).is_file():
            path = self.changes.moved_from(path)
        return f"{self.tree / path}:{name}" if path else target


def kept_packages(suite: str) -> set[str]:
    return {"attnbench"} if suite.endswith(".py") else {"attnbench", suite.partition(".")[0]}


class _TreeFinder:
    """Asks the usual finders first, so that editable installs of any kind are followed."""

    def __init__(self, redirect: Redirect, kept: set[str]) -> None:
        self._redirect, self._changes, self._kept = redirect, redirect.changes, kept

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] in self._kept:
            return None
        specs = (f.find_spec(name, path, target) for f in sys.meta_path if f is not self)
        usual = next(filter(None, specs), None)
        if usual is None:  # The work tree may have deleted it, or this tree may lack it.
            folders = [Path(folder) for folder in (sys.path if path is None else path)]
        elif usual.has_location and usual.origin:
            origin = Path(usual.origin)
            if source := self._unshadowed(name, origin):
                return spec_from_file_location(name, source)
            folders = [origin.parents[1] if origin.stem == "__init__" else origin.parent]
        else:
            return usual
        own = self._search(name, self._redirect.tree, folders)
        if own and (own.has_location or not usual):
            return own
        ours = usual or self._search(name, self._changes.work, folders)
        if not ours or not ours.origin or not (file := self._redirect.relative(Path(ours.origin))):
            return usual
        if file.suffix != ".py" or file not in self._changes.paths:  # a build output
            self._changes.refuse_stale(name, file)
            return ours
        if earlier := self._changes.moved_from(file):
            return spec_from_file_location(name, self._redirect.tree / earlier)
        return usual  # It is new, and so is taken as a part of the suite.

    def _unshadowed(self, name: str, origin: Path) -> Path | None:
        """The changed source that `origin` hides, if that is a copy which both trees would use."""
        changes, tree = self._changes, self._redirect.tree
        file = self._redirect.relative(origin)
        if file and (file in changes.paths or changes.in_base(file)):
            return None
        for source in changes.shadowed(name, origin):
            if (tree / source).is_file():
                return tree / source
        if not file and origin.suffix != ".py" and "." not in name and changes.builds(name):
            changes.refuse_stale(name, origin)
        return None

    def _search(self, name: str, root: Path, folders: Iterable[Path]) -> ModuleSpec | None:
        inside = filter(None, map(self._redirect.relative, folders))
        return PathFinder.find_spec(name, [str(root / folder) for folder in inside])
