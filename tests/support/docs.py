"""The manual's pages, and the examples in them."""

import json
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

from fp8linear.serving.options import read_options

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
_BLOCK = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```")


def prose(page):
    return _BLOCK.sub("", page.read_text(encoding="utf-8"))


def examples(page):
    """In order: each block of Python as its text, and each shell command as a list of words."""
    for language, code in _BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            yield code
        elif language == "sh":
            yield from filter(None, (shlex.split(line, comments=True) for line in code.replace("\\\n", "").split("\n")))


def commands(*start):
    """What follows these words, in every command of the manual that begins with them."""
    found = [each[len(start) :] for page in PAGES for each in examples(page) if each[: len(start)] == list(start)]
    assert found
    return found


def check_options(overrides, engine):
    """For the JSON that an engine lays over a model's config, as text or parsed."""
    overrides = json.loads(overrides) if isinstance(overrides, str) else overrides
    assert not overrides or read_options(SimpleNamespace(**overrides), engine) is not None
