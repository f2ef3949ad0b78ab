"""The script with which the released commit wrote `stored/`. It is kept as the record of what the files hold.

cd tests && PYTHONPATH=CHECKOUT_OF_8975370 python -m compatibility.write_stored
"""

import contextlib
import json
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file
from torch import nn

import fp8linear as fl
from fp8linear import reencoding
from fp8linear.cli import app
from fp8linear.paths import PATHS

from . import common
from .common import CLASSES, STORED

facts, outputs = {}, {}


def write_checkpoints(scratch):
    common.llama().save_pretrained(scratch / "llama")
    common.qwen_moe().save_pretrained(scratch / "moe")
    folder = STORED / "checkpoints"
    for name, source, scheme in [*((scheme, "llama", scheme) for scheme in CLASSES), ("experts", "moe", "fp8-block")]:
        app(["convert", str(scratch / source), str(folder / name), "--scheme", scheme], standalone_mode=False)
    fl.save_model(fl.quantize_model(common.llama(), block=(1, 128), ignore="o_proj"), folder / "saved")
    fl.save_model(fl.quantize_model(common.qwen_moe(), "int8-rotated"), folder / "saved-experts")
    for checkpoint in sorted(folder.iterdir()):
        outputs[f"checkpoints/{checkpoint.name}"] = common.logits(fl.load_model(checkpoint, device="cpu"))
        facts[f"checkpoints/{checkpoint.name}"] = common.digests(common.read_tensors(checkpoint))


def write_layers():
    layers = {scheme: cls.from_linear(nn.Linear(160, 24)) for scheme, cls in CLASSES.items()}
    layers["two-block-rows"] = fl.BlockFP8Linear.from_linear(nn.Linear(40, 136, dtype=torch.bfloat16))
    half = nn.Linear(160, 24, bias=False, dtype=torch.float16)
    layers["per-row"] = fl.BlockFP8Linear.from_linear(half, block=(1, 128), batch_invariant=True)
    layers["offset"] = fl.BlockFP8Linear(fl.quantize(torch.randn(24, 300), "fp8-block").columns(100, 260))
    layers["margins"] = fl.RotatedInt8Linear(fl.quantize(torch.randn(8, 300), "int8-rotated").columns(100, 200))
    with mock.patch.object(PATHS["reference"], "adapt", reencoding.as_int8):  # as on Ampere
        layers["reencoded"] = fl.BlockFP8Linear.from_linear(nn.Linear(160, 24))
    for name, layer in layers.items():
        save(layer, f"layers/{name}")
        save(layer.state_dict(), f"state_dicts/{name}")
        facts[f"layers/{name}"] = common.describe_layer(layer)
        outputs[f"layers/{name}"] = layer(common.ramp(3, layer.in_features)).detach()


def write_tensors():
    x = torch.randn(40, 72)
    by_rows, by_columns = fl.quantize_mxfp8(x, columns=True, swizzled=True)
    tensors = {
        "transposed": fl.quantize(x, "fp8-block").T,
        "offset": fl.quantize(x, "int8-block", block=(1, 128), offset=100),
        "margins": fl.quantize(x, "int8-rotated").columns(8, 40),
        "swizzled-rows": by_rows,
        "swizzled-columns": by_columns,
    }
    for name, tensor in tensors.items():
        save(tensor, f"tensors/{name}")
        facts[f"tensors/{name}"] = common.describe_weight(tensor.plain() if "swizzled" in name else tensor)
        outputs[f"tensors/{name}"] = tensor.dequantize()


def write_models():
    with contextlib.chdir(STORED / "checkpoints"):  # the config remembers the name of its folder
        moe = fl.load_model("experts", device="cpu")
    experts = moe.model.layers[0].mlp.experts
    save(experts, "models/experts")
    save(moe, "models/transformers")
    save(moe.state_dict(), "state_dicts/experts")
    outputs["models/experts"] = experts(*common.routed()).detach()
    plain = fl.quantize_model(nn.Sequential(nn.Linear(160, 24), nn.ReLU(), nn.Linear(24, 8)), "int8-rotated")
    save(plain, "models/sequential")
    facts["models/sequential"] = {name: common.describe_layer(each) for name, each in common.layers_of(plain).items()}
    outputs["models/sequential"] = plain(common.ramp(3, 160)).detach()


def save(value, name):
    (STORED / name).parent.mkdir(exist_ok=True)
    torch.save(value, STORED / f"{name}.pt")


if __name__ == "__main__":
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=Path(fl.__file__).parent, text=True)
    assert head.startswith("8975370"), "only the released commit may write these files"
    (STORED / "checkpoints").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoints(Path(scratch))
    torch.manual_seed(0)
    write_layers()
    write_tensors()
    write_models()
    (STORED / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")
    save_file(outputs, STORED / "outputs.safetensors")
