"""Whether the flag can serve on the installed vLLM.

vLLM releases every few weeks, so a version newer than those that we have tested is judged by the names and signatures
in `engine.USED`. Importing this module does not import vLLM.
"""

import importlib
import importlib.util
import inspect
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...version import __version__
from .engine import ENTRY, USED
from .identity import DROP_FLAG

OLDEST, NEWEST = (0, 34), (0, 36)
_TESTED = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
_CHANGES_SHOWN = 4
_ANY_NUMBER = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Verdict(NamedTuple):
    version: str
    serves: bool
    message: str  # one line
    is_tested: bool = False


def verdict() -> Verdict | None:
    """None if vLLM is not installed."""
    if importlib.util.find_spec("vllm") is None:
        return None
    version = str(importlib.import_module("vllm").__version__)
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if OLDEST <= release <= NEWEST:
        return Verdict(version, True, f"vLLM {version} is supported", is_tested=True)
    is_old = release < OLDEST and "dev" not in version  # a build from an untagged source calls itself 0.1.dev1
    found = ["it is too old"] if is_old else list(dict.fromkeys(changes()))
    if not found:
        said = f"vLLM {version} is untested, but has every name and signature that fp8linear {__version__} uses"
        return Verdict(version, True, f"{said} (tested: {_TESTED})")
    more = len(found) - _CHANGES_SHOWN
    return Verdict(
        version, False, refusal(version, ", ".join(found[:_CHANGES_SHOWN]) + f" and {more} more" * (more > 0))
    )


def refusal(version: str, cause: str) -> str:
    return (
        f"fp8linear {__version__} cannot use vLLM {version}: {' '.join(cause.split())}; "
        f"upgrade fp8linear, install vLLM {_TESTED}, or serve {DROP_FLAG}"
    )


def changes() -> Iterator[str]:
    """Each way in which the installed vLLM differs from the table."""
    for path, entries in USED.items():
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
