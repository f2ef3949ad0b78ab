"""Lists of patterns for dotted layer names, in our own syntax and in those of other libraries' checkpoints.

A checkpoint can list 50,000 names and hold 100,000 tensors, so a name is never tried against every pattern. Each
pattern is compiled once into a test and an anchor: a run of whole dotted parts that every name it picks must contain.
A name looks its own runs up in a dictionary of anchors. Only patterns without an anchor are tried on every name.
"""

import operator
import re
from collections.abc import Callable, Iterable, Iterator
from fnmatch import translate
from functools import lru_cache
from math import prod
from time import thread_time
from typing import Any, NamedTuple

import regex

from ..errors import Error

Given = str | Iterable[str] | None


_Test = Callable[[str, str], object]


class Rule(NamedTuple):
    anchor: str  # empty if there is none
    test: _Test  # of a name and the pattern; plain patterns share theirs, so that a long list makes few objects


Syntax = Callable[[str], Rule]

_WILD_PART = re.compile(r"[^.]*[*?][^.]*")
_REPEAT = re.compile(r"\{(\d{1,20})")
_MOST_REPEATS = 10_000  # the compiler writes counted repeats out
_FIRST_SECONDS, _SECONDS_A_NAME = 1.0, 1e-4  # that expressions may take; an ordinary one needs 1 µs for a name
_PLAIN = re.compile(r"[\w.-]*\w")


def whole_parts(pattern: str) -> Rule:
    """Our syntax: a run of whole dotted parts under any prefix, which picks a module and all that it holds.

    `mlp.gate` picks `model.layers.0.mlp.gate` and not `mlp.gate_proj`. A pattern may hold `*` and `?`. After `re:`
    comes a regular expression, anchored at the start.
    """
    if pattern.startswith("re:"):
        return Rule("", Expression(pattern[3:], pattern))
    run = pattern.strip(".")
    if not _is_glob(run):
        return Rule(run, _holds_anchor)
    test = re.compile(translate(f"*.{run}.*")).match
    return Rule(_glob_anchor(run), lambda name, _: test(f".{name}."))


def exact(pattern: str) -> Rule:
    """The syntax of compressed-tensors: a module's full name, or `re:`. A parent does not cover its children."""
    return whole_parts(pattern) if pattern.startswith("re:") else Rule(pattern, operator.eq)


def glob(pattern: str) -> Rule:
    """The syntax of Quark: a shell pattern for the full name, or `re:`."""
    if pattern.startswith("re:") or not _is_glob(pattern):
        return exact(pattern)
    if not _is_glob(pattern[:-1]) and pattern.endswith("*"):  # the common case needs no regular expression
        return Rule(_glob_anchor(pattern), _starts_alike)
    return Rule(_glob_anchor(pattern), _matcher(re.compile(translate(pattern))))


def substring_or_glob(pattern: str) -> Rule:
    """The syntax of ModelOpt's lists in vLLM: any piece of the name, or a shell pattern for all of it."""
    if _is_glob(pattern):
        return glob(pattern)
    return Rule(".".join(pattern.split(".")[1:-1]), operator.contains)


def prefix_or_suffix(pattern: str) -> Rule:
    """The syntax of transformers: a regular expression from the start to the end of some part, or the name's ending."""
    if pattern.startswith("re:"):  # lists copied from llm-compressor's recipes
        return whole_parts(pattern)
    if _PLAIN.fullmatch(pattern):
        return Rule(pattern.partition(".")[2], _starts_or_ends)
    if pattern.startswith("*"):  # no regular expression, so its writer can only have meant a shell pattern
        return whole_parts(pattern)
    test = Expression(rf"(?:{pattern})(?:(?<=\.)|(?=\.|$))", pattern)
    return Rule("", lambda name, _: test(name, pattern) or name.endswith(pattern))


class Patterns:
    """A list of patterns in one syntax. The time to match a name does not grow with the plain names in the list."""

    def __init__(self, patterns: Given = (), syntax: Syntax = whole_parts) -> None:
        self.entries = tuple(dict.fromkeys(as_patterns(patterns)))
        self.syntax = syntax
        self._tests: dict[str, _Test] = {}
        self._first: dict[str, str] = {}  # by anchor. Few anchors have a second pattern, and so need a list.
        self._further: dict[str, list[str]] = {}
        self._unanchored: list[tuple[str, _Test]] = []
        for pattern in self.entries:
            anchor, self._tests[pattern] = syntax(pattern)
            if not anchor:
                self._unanchored.append((pattern, self._tests[pattern]))
            elif self._first.setdefault(anchor, pattern) != pattern:
                self._further.setdefault(anchor, []).append(pattern)
        self._lengths = sorted({anchor.count(".") + 1 for anchor in self._first})

    def __reduce__(self) -> tuple[Any, ...]:
        return Patterns, (self.entries, self.syntax)

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Patterns) and (self.entries, self.syntax) == (other.entries, other.syntax)

    def __hash__(self) -> int:
        return hash(self.entries)

    def __repr__(self) -> str:
        return f"Patterns({self.entries!r}, {self.syntax.__name__})"

    def matching(self, *names: str) -> Iterator[str]:
        """The patterns that pick one of `names`. A pattern may come more than once."""
        for name in names:
            parts = name.split(".")
            for length in self._lengths:
                for start in range(len(parts) - length + 1):
                    if (anchor := ".".join(parts[start : start + length])) in self._first:
                        for pattern in (self._first[anchor], *self._further.get(anchor, ())):
                            if self._tests[pattern](name, pattern):
                                yield pattern
            for pattern, test in self._unanchored:
                if test(name, pattern):
                    yield pattern

    def picks(self, *names: str) -> bool:
        return bool(self.entries) and next(self.matching(*names), None) is not None

    def unused(self, names: Iterable[str]) -> list[str]:
        """The patterns that pick none of `names`."""
        left = dict.fromkeys(self.entries)
        for name in names:
            if not left:
                break
            for pattern in self.matching(name):
                left.pop(pattern, None)
        return list(left)


def as_patterns(patterns: Given) -> list[str]:
    """A lone pattern need not come in a list, and None is no pattern."""
    if patterns is None:
        return []
    found = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str | bytes) else [patterns]
    for pattern in found:
        if not isinstance(pattern, str):
            raise Error(f"the pattern {pattern!r:.60} is not a string; pass names such as 'layers.0' or 'down_proj'")
    return found


def matches(pattern: str, name: str) -> bool:
    """Whether one pattern in our syntax picks the module `name` or a module that holds it."""
    return matches_any([pattern], name)


def matches_any(patterns: Iterable[str], name: str) -> bool:
    """For a short list. Keep a `Patterns` for a long one."""
    return _compiled(tuple(patterns)).picks(name)


_compiled = lru_cache(maxsize=256)(Patterns)


def _holds_anchor(name: str, pattern: str) -> bool:
    return f".{pattern.strip('.')}." in f".{name}."


def _starts_alike(name: str, pattern: str) -> bool:
    return name.startswith(pattern[:-1])


def _starts_or_ends(name: str, pattern: str) -> bool:
    return name.endswith(pattern) or name.startswith(f"{pattern}.")


def _matcher(expression: re.Pattern[str]) -> _Test:
    return lambda name, _: expression.match(name)


def _is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern or "[" in pattern


def _glob_anchor(pattern: str) -> str:
    if "[" in pattern:  # a set of characters can hold a dot
        pattern = pattern.partition("[")[0] + "*"
    return max((run.strip(".") for run in _WILD_PART.split(pattern)), key=len)


class Expression:
    """A regular expression that a user or a checkpoint gave. Such a one can take years to match a short name.

    All expressions draw on one allowance of time, or a long list of fairly slow ones would take as long.
    """

    _overrun = 0.0  # the seconds by which recent matches have exceeded their shares

    def __init__(self, expression: str, pattern: str) -> None:
        if prod(int(count) or 1 for count in _REPEAT.findall(expression)) > _MOST_REPEATS:
            raise Error(f"the pattern {pattern!r:.200} counts over {_MOST_REPEATS:,} repeats; write + or * for them")
        try:
            self._match = regex.compile(expression).match
        except (regex.error, RecursionError, OverflowError) as error:
            raise Error(f"the pattern {pattern!r:.200} is not a regular expression ({error}); correct it") from None

    def __call__(self, name: str, pattern: str) -> object:
        start = thread_time()
        try:
            found = self._match(name, timeout=_FIRST_SECONDS)
            Expression._overrun = max(0.0, Expression._overrun + thread_time() - start - _SECONDS_A_NAME)
            if Expression._overrun > _FIRST_SECONDS:
                raise TimeoutError
        except TimeoutError:
            Expression._overrun = 0.0
            raise Error(
                f"the pattern {pattern!r:.200} takes too long to match {name!r:.200}; "
                "write it with fewer repeats, and none inside another"
            ) from None
        return found
