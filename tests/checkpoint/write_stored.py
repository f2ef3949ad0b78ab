"""The script that wrote `stored/`. It is kept as the record of what the files hold; never write them again.

cd tests && PYTHONPATH=CHECKOUT_OF_8244e1a python checkpoint/write_stored.py 0.2.0
cd tests && python checkpoint/write_stored.py version-2
"""

import sys
from pathlib import Path

import torch
from torch import nn

import fp8linear as fl

STORED = Path(__file__).parent / "stored"
N, K = 8, 205


def values(*shape):
    """Whole numbers that E4M3 holds exactly, and that do not depend on PyTorch's random numbers."""
    return (torch.arange(torch.Size(shape).numel()) * 37 % 29 - 14).float().view(shape)


def row_scales(*shape):
    return (torch.arange(torch.Size(shape).numel()).view(*shape, 1) + 1) / 64


def network():
    model = nn.ModuleDict({name: nn.Linear(K, N, bias=False) for name in ("proj", "lm_head")})
    for layer in model.values():
        layer.weight.data = values(N, K) * row_scales(N)
    return model


def experts():
    shapes = (2, 2 * N, K), (2, K, N)
    tensors = (each for shape in shapes for each in (values(*shape).to(torch.float8_e4m3fn), row_scales(*shape[:2])))
    return fl.QuantExperts.from_quantized(*tensors)


def write_old(folder):
    """A row's scale is repeated for each K block, as after loading a checkpoint with a scale a row."""
    model = network()
    model["proj"] = fl.BlockFP8Linear.from_quantized(values(N, K).to(torch.float8_e4m3fn), row_scales(N).repeat(1, 2))
    fl.save_model(fl.quantize_model(model, include="lm_head"), folder / "saved")
    model["experts"] = experts()
    torch.save(model, folder / "pickle.pt")
    torch.save(model.state_dict(), folder / "state_dict.pt")


def write_version_2(folder):
    fl.save_model(fl.quantize_model(network(), "int8-rotated", block="channel"), folder / "rotated")
    fl.save_model(fl.quantize_model(network(), block="channel", include="lm_head"), folder / "mixed")


if __name__ == "__main__":
    (STORED / sys.argv[1]).mkdir(parents=True)
    {"0.2.0": write_old, "version-2": write_version_2}[sys.argv[1]](STORED / sys.argv[1])
