"""Compare the speed of this tree's dense layers and experts with another checkout's, on one GPU.

python benchmarks/against_checkout.py OTHER [--shape NxK|ExTOP_KxHxI]... [--out FILE] [FLAGS FOR fp8linear bench]

Each tree runs its own `fp8linear bench`, and they take turns on each shape. A case in which they differ by over 3%,
either way, is timed twice more, and the medians count. The status is 1 if, for some number of tokens, the geometric
mean of this tree's time over the other's is above 1.02.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from fp8linear.bench.shapes import EXPERTS_SHAPES, EXPERTS_TOKENS, SHAPES, TOKENS

SLOWEST, NOISE, ROUNDS = 1.02, 1.03, 3

# One process for each tree, which answers a line of arguments with a line of JSON. To save time it measures the card's
# ceilings once and has no BF16 contender. It rests while the driver zeroes what it freed, for the other tree's sake.
WORKER = """
import contextlib, functools, io, json, sys, time, torch
from fp8linear import cli
from fp8linear.bench import cases, experts, timing
timing.ceilings, cases._bf16, experts._bf16 = functools.cache(timing.ceilings), None, None
for line in sys.stdin:
    out, err = io.StringIO(), io.StringIO()
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            cli.main(json.loads(line))
    except SystemExit as ending:
        if ending.code:
            sys.exit(err.getvalue())
    sys.stderr.writelines(each for each in err.getvalue().splitlines(True) if each.startswith("warning"))
    freed = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    time.sleep(freed / 1e11)
    print(json.dumps(json.loads(out.getvalue())), flush=True)
"""

Times = dict[int, float]
"""Microseconds by the number of tokens."""


class Tree(subprocess.Popen[str]):
    def __init__(self, folder: Path) -> None:
        self.folder, self.paths = folder.resolve(), set[str]()
        command, pipe = [sys.executable, "-P", "-c", WORKER], subprocess.PIPE
        imports = os.pathsep.join(filter(None, [str(self.folder), os.environ.get("PYTHONPATH")]))
        super().__init__(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | {"PYTHONPATH": imports})

    def bench(self, flags: list[str]) -> Times:
        assert self.stdout
        print(json.dumps(["bench", "--no-rivals", "--json", *flags]), file=self.stdin, flush=True)
        report = json.loads(self.stdout.readline() or sys.exit(f"`fp8linear bench` failed in {self.folder}"))
        self.paths.add(f"path {report['path']} on {report['device']}")
        return {case["m"]: case["microseconds"] for case in report["cases"]}


def time_both(trees: list[Tree], flags: list[str], tokens: list[int], turn: int) -> list[Times]:
    """Each tree goes first every other turn, so that a card that warms up favours neither."""
    this, other = samples = [defaultdict[int, list[float]](list) for _ in trees]
    for done in range(ROUNDS):
        for tree, own in list(zip(trees, samples, strict=True))[:: (-1) ** (turn + done)]:
            for m, time in tree.bench([*flags, f"--tokens={','.join(map(str, tokens))}"]).items():
                own[m].append(time)
        if not (tokens := [m for m in tokens if not 1 / NOISE < this[m][0] / other[m][0] < NOISE]):
            break
    return [{m: statistics.median(times) for m, times in own.items()} for own in samples]


def numbers(text: str) -> list[int]:
    return list(map(int, text.split(",")))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("--shape", action="append", help="by default those of `fp8linear bench`, dense and experts")
    parser.add_argument("--tokens", type=numbers, help="by default the powers of two that `fp8linear bench` takes")
    parser.add_argument("--out", type=Path, help="write every case's times to this JSON file")
    options, flags = parser.parse_known_args()
    if not (options.other / "fp8linear/__init__.py").is_file():
        parser.error(f"{options.other} is no checkout of fp8linear")

    rows, bands = [], defaultdict[str, dict[str, float]](dict)
    with ExitStack() as stack:
        trees = [stack.enter_context(Tree(folder)) for folder in (Path(__file__).parents[1], options.other)]
        for turn, shape in enumerate(options.shape or ["x".join(map(str, s[:-1])) for s in (*SHAPES, *EXPERTS_SHAPES)]):
            kind, usual = ("experts", EXPERTS_TOKENS) if shape.count("x") == 3 else ("dense", TOKENS)
            own = [f"--shape={shape}", *["--experts"] * (kind == "experts"), *flags]
            this, other = time_both(trees, own, options.tokens or list(usual), turn)
            print(f"{shape:>18}", *(f"{this[m] / other[m]:.3f}" for m in this), flush=True)
            for m in this:
                rows.append({"shape": shape, "m": m, "this": this[m], "other": other[m]})
                bands[f"{kind}, M={m}"][shape] = this[m] / other[m]
            if options.out:
                options.out.write_text(json.dumps(rows, indent=1))

    for tree in trees:
        print(f"{tree.folder}: {', '.join(sorted(tree.paths))}")
    means = {band: statistics.geometric_mean(ratios.values()) for band, ratios in bands.items()}
    for band, ratios in bands.items():
        worst = max(ratios, key=ratios.__getitem__)
        print(f"{band}: {means[band]:.3f}× the other tree's time; at worst {ratios[worst]:.3f}×, for {worst}")
    sys.exit(max(means.values()) > SLOWEST)


if __name__ == "__main__":
    main()
