"""The errors that users see, and the exit statuses."""

import difflib
from collections.abc import Iterable
from enum import IntEnum


class InputError(ValueError):
    """A user's mistake. Its message is shown without a traceback, and the exit status is 2."""


class NoCuda(InputError):
    """A GPU is present, but the installed torch cannot use it."""


class Unsupported(NotImplementedError):
    """This arm or cell cannot run here. The message says why; it is not a failure."""


class Exit(IntEnum):
    FINE = 0
    WRONG = 1  # outputs wrong or differing, or a gate that failed
    USAGE = 2
    UNDECIDED = 3
    BROKEN = 4  # an arm gave no measurement, or nothing could be compared
    BUG = 70
    INTERRUPTED = 130

    @classmethod
    def first_of(cls, statuses: Iterable["Exit"]) -> "Exit":
        """The status that wins where several apply."""
        found = set(statuses)
        ranked = (cls.USAGE, cls.WRONG, cls.BROKEN, cls.UNDECIDED)
        return next((status for status in ranked if status in found), cls.FINE)


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among the known ones, with the nearest of them."""
    names = list(known)
    near = difflib.get_close_matches(name, names, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    return InputError(f"unknown {kind} {name!r}.{hint} Known: {', '.join(names) or 'none'}")
