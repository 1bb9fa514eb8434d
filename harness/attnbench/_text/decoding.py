"""From a file's bytes to its text."""

import codecs
import re
from pathlib import Path

from attnbench._model.errors import InputError

MEBIBYTE = 1 << 20
MAX_BYTES = 64 * MEBIBYTE

# UTF-32 comes first, since its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive; save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"\x1f\x8b": "compressed with gzip; unpack it",
    b"{\\rtf": "rich text; save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer; fetch the file with git lfs pull",
}
_END_OF_FILE = "\x1a"  # left by DOS tools
_FENCE = re.compile(r"```\w*(?=\n)")  # around text copied from a page or a chat


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """UTF-8, -16, -32 or Windows-1252, without a byte order mark and with "\\n" line endings."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except IsADirectoryError:
        raise InputError(f"{path} is a folder; name a file") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limit:
        raise InputError(f"{path} is larger than the limit of {limit / MEBIBYTE:g} MiB; split it")
    for start, what in _NOT_TEXT.items():
        if data.startswith(start):
            raise InputError(f"{path} is {what}")
    try:
        text = _decode(data)
    except UnicodeDecodeError:
        raise InputError(
            f"{path} is cut short or in an unknown encoding; save it as UTF-8"
        ) from None
    if "\0" in text:
        raise InputError(f"{path} is not text: it holds zero bytes. Save it as UTF-8 text")
    text = text.lstrip("\ufeff").rstrip(_END_OF_FILE).replace("\r\n", "\n").replace("\r", "\n")
    if (fence := _FENCE.match(text)) and text.rstrip().endswith("\n```"):
        return text[fence.end() :].rstrip().removesuffix("```")
    return text


def _decode(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding)
    # Without a mark, UTF-16 shows in the zero half of each ASCII character.
    for zeros, encoding in ((data[1:8:2], "utf-16-le"), (data[0:8:2], "utf-16-be")):
        if zeros == bytes(4):
            return data.decode(encoding)
    try:
        return data.decode()
    except UnicodeDecodeError:
        if data.startswith(codecs.BOM_UTF8):
            raise
        return data.decode("cp1252")  # what Excel means by "CSV"
