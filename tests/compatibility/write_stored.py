"""The script with which each released commit wrote its folder in `stored/`. It is the record of what the files hold.

Copy this folder into a checkout of the release, and there run: python -m tests.compatibility.write_stored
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
from .common import CLASSES, RELEASES

COMMIT = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=Path(fl.__file__).parent, text=True)[:7]
STORED = RELEASES[COMMIT]  # only a released commit may write these files
LATER = COMMIT != "8975370"  # which had no scale a row, no quantized head and no experts without a model

facts, outputs = {}, {}


def write_checkpoints(scratch):
    common.llama().save_pretrained(scratch / "llama")
    common.qwen_moe().save_pretrained(scratch / "moe")
    folder = STORED / "checkpoints"
    for name, source, scheme in [*((scheme, "llama", scheme) for scheme in CLASSES), ("experts", "moe", "fp8-block")]:
        app(["convert", str(scratch / source), str(folder / name), "--scheme", scheme], standalone_mode=False)
    fl.save_model(fl.quantize_model(common.llama(), block=(1, 128), ignore="o_proj"), folder / "saved")
    fl.save_model(fl.quantize_model(common.qwen_moe(), "int8-rotated"), folder / "saved-experts")
    if LATER:
        for name, options in {
            "fp8-channel": "--block channel",
            "int8-channel": "--scheme int8-block --block channel",
            "rotated-channel": "--scheme int8-rotated --block channel",
            "mixed": "--include lm_head",
        }.items():
            app(["convert", str(scratch / "llama"), str(folder / name), *options.split()], standalone_mode=False)
        fl.save_model(fl.quantize_model(common.gpt_oss(), "int8-rotated"), folder / "transposed-experts")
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
    if LATER:
        layers["channel"] = fl.BlockFP8Linear.from_linear(nn.Linear(160, 24), block="channel")
        layers["rotated-channel"] = fl.RotatedInt8Linear.from_linear(nn.Linear(160, 24), block="channel")
        layers["cut-rows"] = fl.BlockFP8Linear(fl.quantize(torch.randn(200, 40), "fp8-block").rows(64, 200))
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
    if LATER:
        tensors |= {
            "channel": fl.quantize(x, "fp8-block", block="channel"),
            "run": fl.quantize(x, "fp8-block").rows(8, 40),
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
    plain = fl.quantize_model(common.sequential(), "int8-rotated")
    save(plain, "models/sequential")
    facts["models/sequential"] = {name: common.describe_layer(each) for name, each in common.layers_of(plain).items()}
    outputs["models/sequential"] = plain(common.ramp(3, 160)).detach()


def write_experts():
    def stack(n, k, *scales, dtype=torch.float8_e4m3fn):
        return (torch.randn(3, n, k) * 30).clamp(-127, 127).to(dtype), (torch.rand(3, *scales) + 0.5) / 300

    make, biases = (
        fl.QuantExperts.from_quantized,
        {"gate_up_bias": torch.randn(3, 32), "down_bias": torch.randn(3, 128)},
    )
    clamped = {"activation": fl.Activation("silu", 1.5, 1.702, 1.0), "interleaved": True, "top_k": 2}
    rotated = (*stack(16, 128, 16, dtype=torch.int8), *stack(128, 16, 128, dtype=torch.int8))
    modules = {
        "blocks": make(*stack(32, 128, 2, 1), *stack(128, 16, 1, 1), batch_invariant=True),
        "by-tensor": make(*stack(32, 128, 2), *stack(128, 16)),
        "clamped": make(*stack(32, 128, 1, 1), *stack(128, 16, 1, 1), **biases, **clamped),
        "no-gate": make(*rotated, scheme="int8-rotated", activation=nn.Tanh()),
        "gpt-oss": fl.quantize_model(common.gpt_oss(), "mxfp8").model.layers[0].mlp.experts,
    }
    for name, experts in modules.items():
        save(experts, f"experts/{name}")
        save(experts.state_dict(), f"state_dicts/experts-{name}")
        facts[f"experts/{name}"] = common.describe_experts(experts)
        outputs[f"experts/{name}"] = experts(*common.routed()).detach()
    save(modules["blocks"].up[1], "models/one-expert")


def write_other_models():
    """A model that was quantized in memory holds other records than one that was loaded."""
    model = fl.quantize_model(common.qwen_moe(), "int8-block", ignore="re:.*o_proj", include="lm_head")
    save(model, "models/quantized")
    outputs["models/quantized"] = common.logits(model)
    plain = torch.load(STORED / "models/sequential.pt", weights_only=False)
    fl.save_model(plain, STORED / "models/sequential")
    save_file(plain.state_dict(), STORED / "state_dicts/sequential.safetensors")


def save(value, name):
    (STORED / name).parent.mkdir(exist_ok=True)
    torch.save(value, STORED / f"{name}.pt")


if __name__ == "__main__":
    (STORED / "checkpoints").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoints(Path(scratch))
    torch.manual_seed(0)
    write_layers()
    write_tensors()
    write_models()
    if LATER:
        write_experts()
        write_other_models()
    (STORED / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")
    save_file(outputs, STORED / "outputs.safetensors")
