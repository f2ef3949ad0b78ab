"""How the time to inspect, plan and match names grows with a checkpoint's size. The status is 1 past the bound.

    python benchmarks/convert_growth.py [--tensors 100000] [--repeats 3] [--only match]

Each checkpoint is a mixture of experts with tiny matrices. Two thirds of its matrices are 16-bit and listed by name in
the config, so 100,000 tensors come with 50,000 ignored names. Ten times the size may take at most 12 times as long.
A time is the least CPU time of several samples, which take turns between the sizes so that a busy machine slows both
alike. A sample of the small size is the mean of ten runs, and so lasts as long as one of the large size.
"""

import argparse
import gc
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from fp8linear.checkpoint.convert.plan import make_plan
from fp8linear.checkpoint.dialects import parse_dialect
from fp8linear.checkpoint.folder.shards import ShardWriter, Spec
from fp8linear.checkpoint.read.inspection import inspect_checkpoint
from fp8linear.checkpoint.read.reader import open_checkpoint
from fp8linear.checkpoint.write.engines import Target
from fp8linear.policy import Policy
from fp8linear.quant.schemes import MXFP8

BOUND = 12
TARGET = Target(MXFP8, MXFP8.block)
PARTS = ("gate_proj", "up_proj", "down_proj")
EXPERTS = 64


def dialects(ignored: list[str]) -> dict[str, dict]:
    weights = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128]}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    fp8, fp4 = ({"weight": {"dtype": dtype, "qscheme": "per_tensor"}} for dtype in ("fp8_e4m3", "fp4"))
    return {
        "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ignored},
        "compressed-tensors": {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ignored},
        "ModelOpt": {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": [f"{name}*" for name in ignored]},
        "Quark's list of layers": {
            "quant_method": "quark",
            "global_quant_config": fp8,
            "layer_quant_config": dict.fromkeys(ignored, fp4),
        },
    }


def write_checkpoint(folder: Path, tensors: int) -> tuple[list[str], list[str]]:
    """Returns the names of all layers, and of the unquantized ones."""
    layers = [
        f"model.layers.{number // (3 * EXPERTS)}.mlp.experts.{number // 3 % EXPERTS}.{PARTS[number % 3]}"
        for number in range(tensors * 3 // 4)
    ]
    ignored = layers[: tensors // 2]
    specs = {f"{name}.weight": Spec(torch.bfloat16, (2, 2)) for name in ignored}
    for name in layers[len(ignored) :]:
        specs[f"{name}.weight"] = Spec(torch.float8_e4m3fn, (2, 2))
        specs[f"{name}.weight_scale_inv"] = Spec(torch.float32, (1, 1))
    config = {"model_type": "qwen3_moe", "quantization_config": dialects(ignored)["fp8"]}
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        ShardWriter(file, specs)
        file.truncate(file.tell() + sum(spec.size for spec in specs.values()))
    return layers, ignored


def jobs(folder: Path, tensors: int) -> dict[str, Callable[[], object]]:
    layers, ignored = write_checkpoint(folder, tensors)
    checkpoint = open_checkpoint(folder)

    def match(config: dict) -> None:
        dialect = parse_dialect(config, partial=True)
        assert sum(dialect.encoding_of(name) is None for name in layers) == len(ignored)

    return {
        "inspect": lambda: inspect_checkpoint(folder),
        "plan, every name in --ignore": lambda: make_plan(checkpoint, TARGET, Policy(ignored), False, 2 * 10**9),
        **{f"match, {name}": lambda config=config: match(config) for name, config in dialects(ignored).items()},
    }


def mean_time(job: Callable[[], object], runs: int) -> float:
    gc.collect()
    start = time.process_time()
    for _ in range(runs):
        job()
    return (time.process_time() - start) / runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tensors", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", choices=["inspect", "plan", "match"])
    options = parser.parse_args()

    sizes, ratios = (options.tensors // 10, options.tensors), {}
    print(f"{'tensors':32}{sizes[0]:>10,}{sizes[1]:>10,}")
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        small, large = jobs(Path(first), sizes[0]), jobs(Path(second), sizes[1])
        for name in (name for name in small if name.startswith(options.only)):
            samples = [(mean_time(small[name], 10), mean_time(large[name], 1)) for _ in range(options.repeats)]
            short, long = map(min, zip(*samples, strict=True))
            ratios[name] = long / short
            print(f"{name:32}{short:8.2f} s{long:8.2f} s{ratios[name]:7.1f}×", flush=True)
    sys.exit(max(ratios.values()) > BOUND)


if __name__ == "__main__":
    main()
