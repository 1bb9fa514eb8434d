"""Numbers as spreadsheets write them, with either decimal mark."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Literal, TypeAlias

Mark: TypeAlias = Literal[".", ","]

_LONGEST = 400  # characters; the largest float has 309 digits
# A space or an apostrophe between digits can only group thousands.
_GROUPING = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")


def _form(mark: str, other: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{other}]\d{{2,3}})*[{other}]\d{{3}}"
    digits = rf"(?:\d+|{grouped})(?:[{mark}]\d*)?|[{mark}]\d+"
    return re.compile(rf"[-+]?(?:{digits})(?:[eE][-+]?\d+)?")


_FORMS = {".": _form(".", ","), ",": _form(",", ".")}


def number_in(text: str, mark: Mark) -> float | None:
    """The finite number that the text is under this decimal mark. "12.5 ± 0.1" is 12.5."""
    if len(text) > _LONGEST:
        return None
    text = text if text.isascii() else unicodedata.normalize("NFKC", text)
    bare = _GROUPING.sub("", text.partition("±")[0].strip().lstrip("'").replace("−", "-"))
    if not _FORMS[mark].fullmatch(bare):
        return None
    number = float(bare.replace("," if mark == "." else ".", "").replace(",", "."))
    return number if math.isfinite(number) else None


def is_number(text: str) -> bool:
    return number_in(text, ".") is not None or number_in(text, ",") is not None


def marks_shown(texts: Iterable[str]) -> set[Mark]:
    """The marks without which some of the texts are no numbers. 1,5 shows one, and 1,500 none."""
    found: set[Mark] = set()
    for text in texts:
        if "," in text or "." in text:
            point, comma = number_in(text, "."), number_in(text, ",")
            if (point is None) != (comma is None):
                found.add("." if comma is None else ",")
    return found
