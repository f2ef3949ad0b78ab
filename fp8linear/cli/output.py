"""How commands print. Results go to standard output; progress and warnings go to standard error."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.progress import Progress

from ..errors import Error
from ..quant.schemes import CHANNEL, SCHEMES, Block, block_name

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N. auto takes a GPU if there is one.")]
Revision = Annotated[str | None, typer.Option(help="The branch, tag or commit of a model on the Hub.")]
Subfolder = Annotated[str | None, typer.Option(help="The folder that holds the model, inside the folder or Hub id.")]
BlockText = Annotated[
    str | None, typer.Option(help="channel gives each weight row one scale. The default is the scheme's own block.")
]

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")  # and bytes that are not UTF-8


def parse_block(text: str | None) -> Block | None:
    """The value of a --block option."""
    if text is None:
        return None
    if text == "channel":
        return CHANNEL
    if not (found := re.fullmatch(r"([1-9]\d{0,5})[xX×]([1-9]\d{0,5})", text)):
        raise Error(f"--block is {text!r}; give channel, or two positive numbers with an x between, such as 128x128")
    return int(found[1]), int(found[2])


def scheme_label(scheme: str, block: Block | None) -> str:
    """A scheme's name, with its block unless that is the scheme's own."""
    return scheme if block is None or block == SCHEMES[scheme].block else f"{scheme} ({block_name(block)})"


def printable(text: str) -> str:
    """Names come from files that anyone may have written, so their control characters are shown and not obeyed."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def warn(message: str) -> None:
    print("warning:", printable(" ".join(message.splitlines())), file=sys.stderr)


def print_json(result: Any, **more: Any) -> None:
    print(json.dumps(asdict(result) | more, indent=2))


def print_rows(rows: Iterable[tuple[str, str]]) -> None:
    """Labels and values in two columns. Lines are never wrapped, so that names and commands can be copied."""
    rows = list(rows)
    width = max(len(label) for label, _ in rows)
    for label, value in rows:
        print(f"{label:{width}}  {printable(value)}")


def listed(label: str, values: Iterable[str]) -> list[tuple[str, str]]:
    """Rows for several values under one label."""
    return [("" if place else label, value) for place, value in enumerate(values)]


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """A function to call with what is done and the total."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def size(count: int) -> str:
    return decimal(count)
