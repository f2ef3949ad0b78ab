"""Sweeps every family, or those named, and prints a table. Faults go to standard error.

Has       what the tiny model holds beyond attention and MLPs
Tensors   vLLM's parameters; Ours counts those on our kernels in fp8-block
Runs      the parts whose forward passes are compared too, which are those that stock vLLM can run on a CPU
Stock     what stock vLLM makes of our converter's output; "refuses" is an error at the start, never a wrong weight
"""

import argparse
import json
import logging
import os
import sys
import tempfile
import warnings
from dataclasses import asdict
from pathlib import Path

os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")

import transformers

from ..harness import process_group
from .families import FAMILIES
from .run import STOCK_READS, Outcome, sweep


def outcome_of(name, scratch, results):
    kept = results / f"{name}.json"
    if not kept.exists() or json.loads(kept.read_text())["faults"]:
        kept.write_text(json.dumps(asdict(sweep(FAMILIES[name], scratch / name))))
    return Outcome(**json.loads(kept.read_text()))


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.integrations.vllm.sweep", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("architectures", nargs="*", default=sorted(FAMILIES, key=str.lower))
    parser.add_argument("--results", type=Path, help="a folder that keeps each outcome, so that a rerun skips passes")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.architectures if name not in FAMILIES]:
        parser.error(f"families.py has no {', '.join(unknown)}")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    print("| Architecture | Has | Tensors | Ours | Runs | With the flag | Stock, fp8-block | Stock, mxfp8 |")
    print("|---|---|--:|--:|---|---|---|---|")
    is_sound = True
    with tempfile.TemporaryDirectory() as scratch, process_group(Path(scratch, "store")):
        results = arguments.results or Path(scratch)
        results.mkdir(parents=True, exist_ok=True)
        for name in arguments.architectures:
            outcome = outcome_of(name, Path(scratch), results)
            stock = ["refuses" if scheme in outcome.stock_refuses else "right" for scheme in STOCK_READS]
            cells = [name, ", ".join(outcome.features), outcome.tensors, outcome.ours, ", ".join(outcome.runs)]
            refused = FAMILIES[name].refused
            verdict = "WRONG" if outcome.faults else f"refuses {', '.join(refused)}" if refused else "right"
            print("|", " | ".join(map(str, [*cells, verdict, *stock])), "|", flush=True)
            limits = outcome.stock_refuses | outcome.cannot_run
            for line in (*outcome.faults, *(f"stock, {key}: {why}" for key, why in limits.items())):
                print(f"    {name}: {line}", file=sys.stderr)
            is_sound &= not outcome.faults
    sys.exit(not is_sound)


if __name__ == "__main__":
    main()
