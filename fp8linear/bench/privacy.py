"""Takes the details of a person and their machine out of text that is meant for a public report."""

import getpass
import os
import platform
import re
import sys
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ..cuda.cache import cache_folder

_REST_OF_PATH = r"""[^\s'"`,;()\[\]<>]*"""
_PATTERNS = {
    "path": rf"(?:(?<![\w)>])|(?<=-[IL]))(?:\w+:)?(?:~[\w.-]*|\.\.?)?/(?=[\w./]){_REST_OF_PATH}",
    "address": r"[\w.+-]+@[\w.-]+|\b\d{1,3}(?:\.\d{1,3}){3}\b|\b(?:[0-9a-f]{1,4}::?){3,7}[0-9a-f]{1,4}\b",
    "id": r"\b(?:GPU-|MIG-)?[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|\b[0-9a-f]{12,}\b",
}


def scrub(text: str, public: Collection[str] = ()) -> str:
    """Replaces paths, addresses, long identifiers, and the names of the user and the host.

    A name that is one of the `public` words stays. A user called "ada" would otherwise be given away by the gap.
    """
    for folder in sorted(_folders(), key=len, reverse=True):  # first, since their names may have spaces
        text = re.sub(rf"{re.escape(folder)}(?!\w){_REST_OF_PATH}", "<path>", text)
    for kind, pattern in _PATTERNS.items():
        text = re.sub(pattern, f"<{kind}>", text, flags=re.IGNORECASE)
    for name in sorted(_names() - {*public, *_PATTERNS, ""}, key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "<name>", text, flags=re.IGNORECASE)
    return text


def _folders() -> set[str]:
    folders = {sys.prefix, tempfile.gettempdir(), str(Path(__file__).parents[2])}
    for find in (Path.home, Path.cwd, cache_folder):
        with suppress(RuntimeError, OSError, ValueError):
            folders.add(str(find()))
    return {folder for folder in folders if len(folder) > 1 and os.sep in folder}


def _names() -> set[str]:
    names = {platform.node(), platform.node().partition(".")[0]}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.add(getpass.getuser())
    return {name.lower() for name in names}
