"""Find the arrays that an arm holds, by following references from its function.

Nothing is run or intercepted, so this works as well for kernels that are launched through raw
pointers as for torch's operators.
"""

import dataclasses
import functools
import gc
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from attnbench._worker.checks.arrays import is_array, is_tensor, span
from attnbench._worker.sources import is_users

_MOST_OBJECTS = 2000  # in each of the two walks; this keeps a walk to a few milliseconds
_MOST_ITEMS = 512  # of one container
_ATOMS = (int, float, complex, bool, str, bytes, type(None), CodeType)


@dataclass(frozen=True)
class HeldArrays:
    """An arm's arrays, nearest first.

    direct: those that the suite's own code names: arguments, closures, globals and attributes.
    indirect: those inside other modules and objects, which may keep other state in step with them.
    variables: the direct ones that are a variable's own value. Of those in a list or an object,
        the arm may use only some.
    """

    direct: list[Any]
    indirect: list[Any]
    variables: list[Any]

    @property
    def arrays(self) -> list[Any]:
        return self.direct + self.indirect


def held_arrays(roots: Iterable[Any], modules: Collection[str], attributes: bool) -> HeldArrays:
    """`modules` hold the suite's own code. Without `attributes`, no object's arrays are direct."""
    walk = _Walk(modules)
    direct = walk.arrays(roots, direct=True)
    while attributes and (named := walk.named_attributes()):
        direct += walk.arrays(named, direct=True)
    walk.names |= walk.indirect_names
    variables = list(filter(is_array, walk.variables))
    return HeldArrays(direct, walk.arrays(walk.set_aside, direct=False), variables)


def held_functions(root: Any, module: str) -> list[FunctionType]:
    """The functions that the same walk meets. `module` holds the suite's own code."""
    walk = _Walk([module])
    walk.arrays([root], direct=False)
    return [value for value in walk.seen.values() if type(value) is FunctionType]


class _Walk:
    def __init__(self, modules: Collection[str]) -> None:
        self._modules = modules
        self.seen: dict[int, Any] = {}  # The values keep their ids from being used again.
        self._views: set[tuple[Any, ...]] = set()
        self.names: set[str] = set()  # the globals and attributes that the code met so far uses
        self._objects: list[Any] = []
        self.variables: list[Any] = []
        # These wait for the indirect walk.
        self.set_aside: list[Any] = []
        self.indirect_names: set[str] = set()

    def arrays(self, roots: Iterable[Any], direct: bool) -> list[Any]:
        found, queue, most = [], deque(roots), len(self.seen) + _MOST_OBJECTS
        while queue and len(self.seen) < most:
            value = queue.popleft()
            if type(value) in _ATOMS or id(value) in self.seen:
                continue
            self.seen[id(value)] = value
            if is_array(value):
                view = (span(value), tuple(value.shape), str(value.dtype))
                if view not in self._views:
                    self._views.add(view)
                    found.append(value)
                if is_tensor(value):  # Anything can be stored on a tensor.
                    (self.set_aside if direct else queue).extend(vars(value).values())
            elif not is_tensor(value):
                queue.extend(islice(self._children(value, direct), _MOST_ITEMS))
        return found

    def named_attributes(self) -> list[Any]:
        """What the suite's code reaches through the objects met so far, and is not yet seen."""
        values = [
            value
            for owner in self._objects
            for name, value in _attributes(owner).items()
            if name in self.names or _is_record(owner)
        ]
        return [v for v in values if type(v) not in _ATOMS and id(v) not in self.seen]

    def _children(self, value: Any, direct: bool) -> Iterable[Any]:
        kind = type(value)
        if kind is FunctionType:
            children = list(self._of_function(value, direct))
            self.variables += [*children, *(value.__defaults__ or ())]
            return children
        if kind is MethodType:
            return value.__func__, value.__self__
        if issubclass(kind, functools.partial):
            self.variables += [*value.args, *value.keywords.values()]
            return value.func, *value.args, *value.keywords.values()
        for container in (tuple, list, deque):
            if issubclass(kind, container):
                return container.__iter__(value)
        if issubclass(kind, dict):
            return dict.values(value)
        if kind is SimpleNamespace:
            return vars(value).values()
        if issubclass(kind, type):
            module = sys.modules.get(value.__module__)
            return vars(value).values() if module and _is_users(module) else ()
        if issubclass(kind, ModuleType):
            if not _is_users(value):
                return ()
            inner = [item for name, item in vars(value).items() if name in self.names]
        else:
            inner = gc.get_referents(value)
        if not direct:
            return inner
        self._objects.append(value)
        self.set_aside += inner
        return [kind]

    def _of_function(self, function: FunctionType, direct: bool) -> Iterator[Any]:
        for cell in function.__closure__ or ():
            yield from gc.get_referents(cell)  # nothing, where the variable is not yet bound
        yield from (function.__defaults__, function.__kwdefaults__, vars(function))
        own = function.__module__ in self._modules
        if not own and not is_users(function.__code__.co_filename):
            return
        names = list(used_names(function.__code__))
        used = [function.__globals__[name] for name in names if name in function.__globals__]
        if direct and not own:
            self.set_aside += used
            self.indirect_names.update(names)
        else:
            self.names.update(names)
            yield from used


def used_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from used_names(constant)


def _attributes(owner: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return {name: getattr(owner, name, None) for name in getattr(type(owner), "__slots__", ())}


def _is_record(owner: Any) -> bool:
    """Whether it only holds values for its user, and has no bookkeeping of its own."""
    torch = sys.modules.get("torch")
    is_module = torch is not None and issubclass(type(owner), torch.nn.Module)
    return is_module or dataclasses.is_dataclass(type(owner))


def _is_users(module: ModuleType) -> bool:
    return is_users(vars(module).get("__file__") or "")
