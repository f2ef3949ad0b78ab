"""Compare the speed of this tree's layers with another checkout's, on one GPU and on the same shapes.

python benchmarks/against_checkout.py OTHER [--rounds N] [--out FILE] [FLAGS FOR fp8linear bench]

The trees take turns, and each case counts with its median over the rounds. The status is 1 if, for some number of
tokens, the geometric mean of this tree's time over the other's is above 1.02.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from fp8linear.bench.shapes import SHAPES

SLOWEST = 1.02

# Trees differ in how many copies of a weight they time, which matters by more than that margin.
_MAIN = """
from fp8linear import cli
from fp8linear.bench import timing
timing.copies_needed = lambda weight_bytes, *_: max(8, 2**29 // max(weight_bytes, 2**22))
cli.main()
"""

Times = dict[tuple[int, int, int], float]
"""Microseconds by N, K and M."""


def bench(tree: Path, flags: list[str]) -> Times:
    """`python -c` looks in its working folder first, so each tree runs its own package."""
    command = [sys.executable, "-c", _MAIN, "bench", "--no-rivals", "--json", *flags]
    report = json.loads(subprocess.check_output(command, cwd=tree, env=os.environ | {"PYTHONSAFEPATH": ""}))
    print(f"{tree}: path {report['path']} on {report['device']}", flush=True)
    return {(case["n"], case["k"], case["m"]): case["microseconds"] for case in report["cases"]}


def medians(rounds: list[Times]) -> Times:
    return {case: statistics.median(times[case] for times in rounds) for case in rounds[0]}


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--out", type=Path, help="write every case's times to this JSON file")
    options, flags = parser.parse_known_args()
    if not (options.other / "fp8linear/__init__.py").is_file():
        parser.error(f"{options.other} is no checkout of fp8linear")
    if not any(flag.startswith(("--shape", "--model")) for flag in flags):  # the other tree may have other defaults
        flags += [f"--shape={n}x{k}" for n, k, _ in SHAPES]

    trees = {"this": Path(__file__).parents[1], "other": options.other}
    rounds = defaultdict(list)
    for turn in range(options.rounds):
        for name in sorted(trees, reverse=turn % 2 == 1):  # so that a card that warms up favours neither
            rounds[name].append(bench(trees[name], flags))
    this, other = medians(rounds["this"]), medians(rounds["other"])
    if options.out:
        rows = [{"n": n, "k": k, "m": m, "this": this[n, k, m], "other": other[n, k, m]} for n, k, m in this]
        options.out.write_text(json.dumps(rows, indent=1))

    means = []
    for tokens in dict.fromkeys(m for _, _, m in this):
        ratios = {f"{n}x{k}": this[n, k, m] / other[n, k, m] for n, k, m in this if m == tokens}
        means.append(statistics.geometric_mean(ratios.values()))
        worst = max(ratios, key=ratios.__getitem__)
        print(f"M={tokens}: {means[-1]:.3f}× the other tree's time; at worst {ratios[worst]:.3f}×, for {worst}")
    sys.exit(max(means) > SLOWEST)


if __name__ == "__main__":
    main()
