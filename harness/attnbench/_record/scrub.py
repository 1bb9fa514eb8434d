"""Keep local paths and machines' names out of what gets committed."""

import os
import re
import socket
from functools import cache
from pathlib import Path

# An absolute path: it starts a word, a quotation or an option's value, and is no part of a URL.
_PATH = re.compile(r"""(?<![^\s'"=(\[,;<>])(?:file://)?((?:/[^\s/'":,;()\[\]<>]+)+)/?""")
_REMOTE_HOST = re.compile(r"(https?://)(?!(?:localhost|127\.0\.0\.1)(?![\w.-]))(?:[\w.-]+|\[.*?\])")


def scrub(text: str) -> str:
    """Paths become relative to the working folder, or lose all but their last parts."""
    if "/" in text:
        # Whole prefixes first, since they may hold spaces.
        for folder, short in ((Path.cwd(), ""), (Path.home(), "~/")):
            if folder != folder.parent:
                text = re.sub(rf"(?<![\w./~-]){re.escape(str(folder))}/", short, text)
        text = _REMOTE_HOST.sub(r"\1HOST", _PATH.sub(_shortened, text))
    return _host().sub("HOST", text)


def _shortened(match: re.Match[str]) -> str:
    path = Path(match[1])
    if path == Path.cwd():
        return "."
    if path == Path.home():
        return "~"
    # A URL's route, such as /v1/completions, starts with no folder of this machine.
    if path.parts[1] == "dev" or not os.path.isdir("/" + path.parts[1]):
        return match[0]
    # The folder tells two builds apart, unless it names a user.
    homes = {Path.home().parent, Path("/home"), Path("/Users")}
    parts = [p.name for p in (path.parent, path) if len(p.parts) > 2 and p.parent not in homes]
    if parts[1:] and Path.home().name in re.split(r"\W+", parts[0]):
        del parts[0]
    return "/".join(["...", *parts])


@cache
def _host() -> re.Pattern[str]:
    name = socket.gethostname()
    # A name that is also a plain word cannot be told from one.
    telling = re.search(r"[\d.-]", name) and len(name) > 3 and not name.startswith("localhost")
    return re.compile(rf"(?<![\w-]){re.escape(name)}(?![\w-])" if telling else r"(?!)")
