"""All that an adapter takes from its engine, as a table, and whether the installed version still has it.

Engines release every few weeks, so a version newer than those that we have tested is judged by the table. It lists
entries for each of the engine's modules. An entry is one of:

    name                  it exists
    name(a, b, c=)        we call it with `a` and `b` in this order, and with `c` by keyword
    Class.member(...)     the same, for a member; attributes that a dataclass declares count too
    def Class.method(a)   the engine calls our version of it, which takes exactly these parameters
"""

import importlib
import importlib.util
import inspect
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import Error
from ..version import __version__

ENTRY = re.compile(r"(?P<is_ours>def )?(?P<name>\w+)(\.(?P<member>\w+))?(\((?P<parameters>.*)\))?")

_CHANGES_SHOWN = 4
_ANY_NUMBER = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Verdict(NamedTuple):
    version: str
    serves: bool
    message: str  # one line
    is_tested: bool = False


class Interface:
    """Making one does not import the engine. `oldest` and `newest` are the releases that we have tested."""

    def __init__(
        self, engine: str, used: Mapping[str, Sequence[str]], oldest: tuple[int, int], newest: tuple[int, int]
    ) -> None:
        self.engine, self.used, self.oldest, self.newest = engine, used, oldest, newest
        self.homes = {ENTRY.split(entry)[2]: module for module, entries in used.items() for entry in entries}
        self._tested = " to ".join("{}.{}".format(*release) for release in dict.fromkeys((oldest, newest)))

    def get(self, name: str) -> Any:
        """A name is imported when it is first asked for, so a process without our flag loads almost nothing."""
        if name not in self.homes:
            raise AttributeError(f"{name} is not in the table of names that the plugin takes from {self.engine}")
        return getattr(importlib.import_module(self.homes[name]), name)

    def verdict(self) -> Verdict | None:
        """None if the engine is not installed."""
        if importlib.util.find_spec(package := self.engine.lower()) is None:
            return None
        version = str(importlib.import_module(package).__version__)
        release = tuple(map(int, re.findall(r"\d+", version)[:2]))
        if self.oldest <= release <= self.newest:
            return Verdict(version, True, f"{self.engine} {version} is supported", is_tested=True)
        is_old = release < self.oldest and "dev" not in version  # a build from an untagged source is 0.1.dev1
        found = ["it is too old"] if is_old else list(dict.fromkeys(self.changes()))
        if not found:
            said = f"{self.engine} {version} is untested, but has every name and signature that fp8linear {__version__}"
            return Verdict(version, True, f"{said} uses (tested: {self._tested})")
        more = len(found) - _CHANGES_SHOWN
        cause = ", ".join(found[:_CHANGES_SHOWN]) + f" and {more} more" * (more > 0)
        return Verdict(version, False, self.refusal(version, cause))

    def demand(self, logger: logging.Logger) -> None:
        """Once the flag is seen: raise unless it can serve."""
        verdict = self.verdict()
        assert verdict is not None
        if not verdict.serves:
            raise Error(verdict.message)
        if not verdict.is_tested:
            logger.warning("fp8linear: %s", verdict.message)

    def refusal(self, version: str, cause: str) -> str:
        return (
            f"fp8linear {__version__} cannot use {self.engine} {version}: {' '.join(cause.split())}; "
            f"upgrade fp8linear, install {self.engine} {self._tested}, or serve without --quantization fp8linear"
        )

    def changes(self) -> Iterator[str]:
        """Each way in which the installed engine differs from the table."""
        for path, entries in self.used.items():
            try:
                module = importlib.import_module(path)
            except ImportError as error:
                yield f"{path} cannot be imported ({error})"
                continue
            uses = [use for entry in entries if (use := ENTRY.fullmatch(entry))]
            for use in uses:
                yield from _changes_of(module, use)
            for name in dict.fromkeys(use["name"] for use in uses if use["is_ours"]):
                known = {use["member"] for use in uses if use["name"] == name}
                for method in sorted(set(getattr(getattr(module, name, None), "__abstractmethods__", ())) - known):
                    yield f"{name} demands a new method, {method}"


def _changes_of(module: Any, use: re.Match[str]) -> Iterator[str]:
    name, member = use["name"], use["member"]
    if not hasattr(module, name):
        yield f"{module.__name__}.{name} is gone"
        return
    used = getattr(module, name)
    if member:
        name = f"{name}.{member}"
        if not hasattr(used, member) and member not in getattr(used, "__dataclass_fields__", ()):
            yield f"{name} is gone"
            return
    if use["parameters"] is None:
        return
    parameters = inspect.signature(getattr(used, member) if member else used).parameters
    theirs = [each for each in parameters.values() if each.name != "self"]
    ours = re.findall(r"\w+=?", use["parameters"])
    if not ([each.name for each in theirs] == ours if use["is_ours"] else _accepts(theirs, ours)):
        yield f"{name} now takes ({', '.join(each.name for each in theirs)})"


def _accepts(theirs: list[inspect.Parameter], ours: list[str]) -> bool:
    """Whether our call still gives each argument to the parameter that it is meant for, and leaves none unfilled."""
    in_order, given = [name for name in ours if not name.endswith("=")], {name.rstrip("=") for name in ours}
    leading = [each.name for each in theirs if each.kind != each.KEYWORD_ONLY][: len(in_order)]
    needed = {each.name for each in theirs if each.default is each.empty and each.kind not in _ANY_NUMBER}
    return leading == in_order and needed <= given <= {each.name for each in theirs}
