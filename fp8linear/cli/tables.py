"""Tables that read well in a terminal, and as Markdown in a bug report."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from .output import printable

_UNWRAPPED = 100_000  # columns; a wrapped row would break the Markdown


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], words: int | None = None) -> None:
    """The first `words` columns, by default all, are set to the left. The others hold numbers."""
    words = len(headings) if words is None else words
    columns = (Column(heading, justify="left" if place < words else "right") for place, heading in enumerate(headings))
    table, console = Table(*columns, box=box.MARKDOWN), Console(width=_UNWRAPPED, color_system=None)
    for row in rows:
        table.add_row(*(Text(literal(str(cell))) for cell in row))
    with console.capture() as captured:
        console.print(table)
    print(f"\n{captured.get().strip()}\n")


def literal(text: str) -> str:
    """Markdown would hide `<path>` as a tag, and end a cell at a bar."""
    return printable(text).replace("<", "\\<").replace("|", "\\|")


def ratio(value: float | None) -> str:
    return f"{value:.2f}×" if value else "-"
