"""Find timed code that was edited in a suite's own file, of which both trees run one version."""

import ast
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from attnbench._worker.checks.find_arrays import held_functions, used_names


class _Definition(NamedTuple):
    """A function, a lambda, or an assignment at the top level."""

    first_line: int
    assigns: frozenset[str]
    syntax: str  # without layout or comments


def edited_line(timed: Any, module: str, ours: Path, theirs: Path) -> int | None:
    """The first line of something that `timed` uses, and that their file does not have."""
    functions = [f for f in held_functions(timed, module) if f.__module__ == module]
    lines = {function.__code__.co_firstlineno for function in functions}
    names = {name for function in functions for name in used_names(function.__code__)}
    known = {definition.syntax for definition in _definitions(theirs)}
    edited = (
        line
        for line, assigns, syntax in _definitions(ours)
        if syntax not in known and (assigns & names if assigns else line in lines)
    )
    return min(edited, default=None)


@cache
def _definitions(file: Path) -> list[_Definition]:
    try:
        return list(_in_module(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):
        return []


def _in_module(module: ast.Module) -> Iterator[_Definition]:
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            yield _Definition(first, frozenset(), ast.dump(node))
    for node in module.body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            names = (part for part in ast.walk(node) if isinstance(part, ast.Name))
            assigns = frozenset(name.id for name in names if isinstance(name.ctx, ast.Store))
            yield _Definition(node.lineno, assigns, ast.dump(node))
