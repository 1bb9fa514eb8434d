"""Files as people save them. Every failure is an InputError that names the file and the cause."""

from attnbench._text.decoding import read_text
from attnbench._text.documents import read_json, read_toml

__all__ = ["read_json", "read_text", "read_toml"]
