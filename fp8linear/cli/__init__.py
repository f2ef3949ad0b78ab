"""The `fp8linear` command."""

import os
import sys
import warnings
from typing import Annotated, Any

import typer

from ..errors import Error
from ..version import __version__
from .bench import bench
from .compare import compare
from .convert import convert
from .doctor import doctor
from .generate import generate
from .inspect import inspect
from .output import printable, warn
from .verify import verify
from .warm import warm

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for _command in (convert, generate, inspect, compare, verify, warm, doctor, bench):
    app.command()(_command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fp8linear {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """8-bit linear layers for vLLM and PyTorch."""


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    warn(str(message))


def main(arguments: list[str] | None = None) -> None:
    """Run a command and exit. An `Error` becomes one line and the status 1."""
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(arguments, prog_name="fp8linear")
    except Error as error:
        print("error:", printable(" ".join(str(error).splitlines())), file=sys.stderr)
        sys.exit(1)
