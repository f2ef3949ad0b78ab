"""Tiny checkpoints in other writers' dialects, each beside a 16-bit twin that holds exactly its codes times scales."""

import re
from dataclasses import replace

import torch

from ..engines.checkpoints import read, write
from .sweep.families import FAMILIES
from .sweep.tiny import write_tiny
from .whole import differences, load

PROJECTIONS = r"_proj(_with_mqa|_qkv|_z)?\.weight$|\.w[123]\.weight$"


def tiny(folder, architecture, **changes):
    family = FAMILIES[architecture]
    return read(write_tiny(folder / "tiny", replace(family, changes=family.changes | changes)))


def encode(weight, cover):
    """Codes, scales and their product, which is exact in BF16. `cover` is "block", "row" or "tensor"."""
    n, k = weight.shape
    height, width = {"block": (128, 128), "row": (1, k), "tensor": (n, k)}[cover]
    scales = torch.randint(-10, -6, (-(-n // height), -(-k // width))).float().exp2()
    spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[:n, :k]
    codes = (weight.float() / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, scales.reshape(()) if cover == "tensor" else scales, (codes.float() * spread).bfloat16()


def encode_all(tensors, cover, scale_name, pattern=PROJECTIONS, static_name=None):
    """The tensors as stored, and as their twin holds them."""
    stored, plain = dict(tensors), dict(tensors)
    names = [name for name, tensor in tensors.items() if re.search(pattern, name) and tensor.dim() == 2]
    assert names
    for name in names:
        layer = name.removesuffix("weight")
        stored[name], stored[layer + scale_name], plain[name] = encode(tensors[name], cover)
        if static_name:
            stored[layer + static_name] = torch.tensor(0.25)
    return stored, plain


def load_like_its_twin(folder, config, dialect, stored, plain, options=None, **settings):
    """Loads the checkpoint under the flag, and demands every weight that stock vLLM gets from the twin."""
    found = load(write(folder / "stored", config | {"quantization_config": dialect}, stored), options, **settings)
    assert differences(found, load(write(folder / "plain", config, plain), flag=None, **settings)) == []
    return found
