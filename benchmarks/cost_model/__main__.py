"""The command line: python -m benchmarks.cost_model --help"""

import inspect
import math
import sys
from pathlib import Path
from typing import Annotated

import typer

from fp8linear.errors import Error

from . import timings
from .models import MODELS
from .regret import table
from .sweep import sweep_this_gpu

app = typer.Typer(help="Time the kernels' configs, and fit the cost models.", pretty_exceptions_enable=False)

NewFile = Annotated[Path, typer.Argument(dir_okay=False, help="Where to write the timings.")]
File = Annotated[Path | None, typer.Argument(exists=True, dir_okay=False, help="The timings that a sweep wrote.")]
Seconds = Annotated[float, typer.Option(min=0, help="Stop timing after this long, compilation included.")]
Only = Annotated[str | None, typer.Option(help=f"Time only this model's kernels: {' or '.join(MODELS)}.")]
Within = Annotated[float, typer.Option(min=1, help="Skip configs estimated at over this many times the best.")]


@app.command()
def sweep(file: NewFile, seconds: Seconds = math.inf, within: Within = math.inf, model: Only = None) -> None:
    """Time the configs on this GPU."""
    sweep_this_gpu(file, seconds, within, model)


@app.command()
def regret(file: File = None) -> None:
    """Show how much slower than the fastest config the cost models' choices are."""
    for name, rows in timings.read(file).items():
        print(f"{name}\n\n{table(rows, {'shipped': MODELS[name].cost.SHIPPED})}\n")


@app.command()
def fit(
    file: File = None,
    write: Annotated[bool, typer.Option(help="Put the new constants into the package's source.")] = False,
) -> None:
    """Fit the constants, and compare their choices with those of the shipped ones."""
    from . import fit as fitting  # needs SciPy, which a machine that only sweeps can do without

    for name, rows in timings.read(file).items():
        cost = MODELS[name].cost
        fitted = fitting.fit(rows, cost.SHIPPED)
        print(f"{name}: {fitted}\n\n{table(rows, {'shipped': cost.SHIPPED, 'refit': fitted})}\n")
        if write:
            fitting.write(fitted, Path(inspect.getfile(cost)))
            print(f"Wrote {inspect.getfile(cost)}\n")


@app.command()
def refit(file: NewFile, seconds: Seconds = math.inf, within: Within = math.inf) -> None:
    """Run sweep, and then fit --write."""
    sweep(file, seconds, within)
    fit(file, write=True)


if __name__ == "__main__":
    try:
        app()
    except (Error, OSError) as error:
        sys.exit(f"error: {error}")
