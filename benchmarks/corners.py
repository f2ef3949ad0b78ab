"""Look for slow corners: our speed over that of the 16-bit call that a user would otherwise make, the worst first.

    python -m benchmarks.corners [GROUP]... [--scheme S] [--block channel] [--kernels] [--out FILE]

corner_cases.py has the groups. Each compiles in a process of its own, side by side, and they are then timed in turn.
`GPU` is the time in a CUDA graph, by the method of `fp8linear bench`. `Eager` includes the host's time. The difference
is the norm of ours less the 16-bit result, over that result's. The status is 1 if a case failed.
"""

import argparse
import copy
import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fp8linear as fl
from fp8linear.bench import timing
from fp8linear.bench.cases import reason_for
from fp8linear.cli.tables import print_table, ratio
from fp8linear.quant.schemes import SCHEMES

from .corner_cases import GROUPS, VIEWS, Subject
from .gpu_time import Kernel, Trace, print_kernels
from .turns import Job, in_turn

DEVICE = "cuda"
_MOST_COPIES, _ENOUGH_OPERATIONS = 48, 2e11  # a large batch is bound by arithmetic, and needs no cold weights
_EAGER_RUNS, _EAGER_MICROSECONDS, _MOST_EAGER_CALLS = 3, 2000, 20
_CASE_SECONDS = 20


@dataclass
class Corner:
    """Each pair is the 16-bit call's microseconds, and ours."""

    name: str
    input: str
    gpu: list[float] = field(default_factory=list)
    eager: list[float] = field(default_factory=list)
    difference: float = 0
    kernels: list[Kernel] = field(default_factory=list)
    failure: str = ""

    @property
    def speed(self) -> float:
        return 0 if self.failure else min(plain / ours for plain, ours in (self.gpu, self.eager))


Sides = tuple[list[timing.Call], list[timing.Call]]
"""Copies of the 16-bit call, and of ours."""


def copies_for(plain: nn.Module, batch: Sequence[int]) -> int:
    weights, tokens = sum(each.numel() for each in plain.parameters()), math.prod(batch)
    enough = max(2, int(_ENOUGH_OPERATIONS / (2 * weights * tokens)))
    return min(timing.copies_needed(weights, tokens), _MOST_COPIES, enough)


def sides_of(subject: Subject, plain: Any, scheme: str, block: str | None) -> Sides:
    copies = max(copies_for(plain, batch) for batch in subject.batches)
    plains = [copy.deepcopy(plain) for _ in range(copies)]
    if subject.interface.startswith("matmul"):
        weights = [fl.quantize(each.weight, scheme, block=block) for each in plains]
        if subject.interface == "matmul of a transpose":
            weights = [replace(each, codes=each.codes.T.contiguous().T) for each in weights]
        return plains, [partial(fl.matmul, b=weight) for weight in weights]
    ours = fl.quantize_model(nn.Sequential(copy.deepcopy(plain)), scheme, block=block)[0]
    wrap: Callable[[Any], Any] = (
        partial(torch.compile, dynamic=False) if subject.interface == "compile" else lambda m: m
    )
    return [*map(wrap, plains)], [wrap(copy.deepcopy(ours)) for _ in range(copies)]


@contextmanager
def recording(corner: Corner) -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except Exception as failure:  # the other cases go on
        corner.failure = reason_for(failure)


def eager_microseconds(calls: Sequence[timing.Call], x: Any, on_gpu: float) -> float:
    count, runs = min(_MOST_EAGER_CALLS, math.ceil(_EAGER_MICROSECONDS / on_gpu)), []
    for _ in range(_EAGER_RUNS):
        started = time.perf_counter()
        for call in islice(cycle(calls), count):
            call(x)
        torch.cuda.synchronize()
        runs.append(time.perf_counter() - started)
    return 1e6 * min(runs) / count


def prepare(subjects: Sequence[Subject], scheme: str, block: str | None, kernels: bool) -> Iterator[Corner]:
    """Builds every case and calls it, so that all is compiled. The result times them."""
    cases = []
    for subject in subjects:
        name = f"{subject.name}, {subject.interface}".removesuffix(", module")
        sides = None
        for batch, view in product(subject.batches, subject.views):
            words = "×".join(map(str, batch)), "FP16" * (subject.dtype == torch.float16), view
            corner, contenders = Corner(name, ", ".join(filter(None, words))), []
            with recording(corner):
                if sides is None:
                    with torch.device(DEVICE):
                        plain = subject.build().to(subject.dtype).eval()
                    sides = sides_of(subject, plain, scheme, block)
                x = VIEWS[view](torch.randn(*batch, subject.width, dtype=subject.dtype, device=DEVICE))
                contenders = _warmed(corner, subject, sides, x, copies_for(plain, batch), scheme)
            cases.append((corner, contenders))
    return (_measured(corner, contenders, kernels) for corner, contenders in cases)


Contender = tuple[list[timing.Call], Any]
"""Copies of a call, and their input."""


def _warmed(corner: Corner, subject: Subject, sides: Sides, x: Tensor, copies: int, scheme: str) -> list[Contender]:
    is_quantized = subject.interface == "matmul of codes"
    own = fl.quantize(x, SCHEMES[scheme].activations, block=(1, 128)) if is_quantized else x
    contenders: list[Contender] = [(sides[0][:copies], x), (sides[1][:copies], own)]
    results: list[Any] = []
    for calls, given in contenders:
        results.append(calls[0](given))
        for call in calls[1:]:
            call(given)
    expected, found = (each.float() for each in results)
    corner.difference = ((found - expected).norm() / expected.norm()).item()
    return contenders


def _measured(corner: Corner, contenders: list[Contender], kernels: bool) -> Corner:
    with recording(corner):
        for calls, x in contenders:
            corner.gpu.append(timing.microseconds(calls, x))
            corner.eager.append(eager_microseconds(calls, x, corner.gpu[-1]))
        if kernels and contenders and corner.gpu[0] < corner.gpu[1]:
            trace = Trace()
            calls[0](x)
            corner.kernels = trace.stop()
    return corner


def report(corners: Sequence[Corner]) -> None:
    timed = sorted((corner for corner in corners if not corner.failure), key=lambda corner: corner.speed)
    for corner in (corner for corner in corners if corner.failure):
        print(f"FAILED {corner.name} on {corner.input}: {corner.failure}")
    rows = (
        (
            *(corner.name, corner.input),
            *(cell for plain, ours in (corner.gpu, corner.eager) for cell in (ratio(plain / ours), f"{ours:.1f}")),
            f"{corner.difference:.1%}",
        )
        for corner in timed
    )
    print_table(("Case", "Tokens", "GPU", "Our µs", "Eager", "Our µs", "Difference"), rows, words=2)
    for corner in (corner for corner in timed if corner.kernels):
        print_kernels(f"{corner.name} on {corner.input}", corner.kernels, most=4)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"default: {' '.join(GROUPS)}")
    parser.add_argument("--scheme", choices=SCHEMES, default="fp8-block")
    parser.add_argument("--block", choices=["channel"])
    parser.add_argument(
        "--kernels", action="store_true", help="list our longest kernels where the GPU's time is longer"
    )
    parser.add_argument("--start-seconds", type=float, default=300, help="give up on a group that compiles for longer")
    parser.add_argument("--out", type=Path, help="write each case to this file as it is timed, as a line of JSON")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"there is no group {', '.join(sorted(unknown))}; choose among {', '.join(GROUPS)}")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # its pool takes longer to start than these to compile
    logs, settings = Path(tempfile.mkdtemp(prefix="corners-")), (options.scheme, options.block, options.kernels)
    jobs = {name: Job(partial(prepare, GROUPS[name], *settings), logs / name) for name in options.groups or GROUPS}
    corners: list[Corner] = []
    failed: list[str] = []
    with (options.out or Path(os.devnull)).open("w") as out:
        for _, corner in in_turn(jobs, failed, options.start_seconds, _CASE_SECONDS):
            corners.append(corner)
            print(json.dumps(asdict(corner)), file=out, flush=True)
    report(corners)
    return int(bool(failed) or any(corner.failure for corner in corners))


if __name__ == "__main__":
    sys.exit(main())
