"""What `fp8linear bench --quantization` prints."""

from ..bench.quantization import CONTENDERS, SIDES, QuantizationBenchmark, Square
from .output import print_json, progress_bar

_WIDTH = 18


def bench_quantization(json: bool) -> None:
    benchmark = QuantizationBenchmark()
    with progress_bar("Timing") as advance:
        if not json:
            print(f"Microseconds to quantize a BF16 square to MXFP8, on {benchmark.report.device}")
            print("In brackets is the time over that of a plain cast to FP8.")
            print(f"{'side':>6}" + "".join(name.rjust(_WIDTH) for name in CONTENDERS))
        for done, square in enumerate(benchmark.run(SIDES), 1):
            advance(done, len(SIDES))
            if not json:
                print(_line(square), flush=True)
    if json:
        print_json(benchmark.report)


def _line(square: Square) -> str:
    cells = (f"{time:.1f} ({square.over_cast(name):.2f}×)" for name, time in square.microseconds.items())
    return f"{square.side:>6}" + "".join(cell.rjust(_WIDTH) for cell in cells)
