"""The oldest and the newest NVRTC must compile each kind of kernel that each chip runs.

CUDA 12.6 is the only CUDA 12 that current PyTorch is built with.
"""

import random
from collections import defaultdict

import pytest
import torch

from fp8linear.kernels.layout import Layout
from fp8linear.kernels.moe.problem import ExpertsLayout, ExpertsSignature
from fp8linear.kernels.problem import Signature
from fp8linear.paths import PATHS
from fp8linear.quant.activation import Activation
from fp8linear.quant.grid import Grid
from fp8linear.quant.schemes import SCHEMES

from ..support.sass import disassemble_with, needs_compiler, needs_nvrtc
from ..support.simulator import CHIPS, Simulator, needs_simulator

BF16, CPU = torch.bfloat16, torch.device("cpu")
BEFORE_BLACKWELL = ("ampere", "ada", "weight-only", "hopper")


def kernels_of(name):
    """Those of a dense layer and a layer of experts, in every scheme and block, plain and fused."""
    path = PATHS[name]
    for scheme, block in dict.fromkeys(path.held(each, block) for each in SCHEMES.values() for block in each.blocks):
        layout = Layout(name, scheme, 4096, 4096, block)
        for fused in (None, "norm", "gate") if path.fuses(layout) else (None,):
            yield from path.bind(layout, Signature(BF16, BF16, fused=fused), CPU).sources()
        experts = ExpertsLayout(name, scheme, 128, Grid(1536, 2048, block, 1 + (block[0] > 1)), Grid(2048, 768, block))
        yield from path.experts(experts).bind(ExpertsSignature(BF16, 8, 128, activation=Activation()), CPU).sources()


@needs_compiler
@needs_simulator
@pytest.mark.parametrize(
    ("version", "paths", "spill"),
    [
        pytest.param("12.6", BEFORE_BLACKWELL, 0, marks=needs_nvrtc("12.6"), id="12.6"),
        # A release that we have not seen may spill a few registers, which costs little.
        pytest.param(
            "newest", (*BEFORE_BLACKWELL, "blackwell", "blackwell-rtx"), 32, marks=needs_nvrtc("newest"), id="newest"
        ),
    ],
)
def test_each_kind_of_kernel_compiles(request, version, paths, spill):
    """One of each GEMM for each target and one of each other file; with --thorough, up to twenty."""
    kinds = defaultdict(dict)
    for name in paths:
        with pytest.MonkeyPatch.context() as patch:
            Simulator(patch, CHIPS[name], sms=108)
            for source in kernels_of(name):
                kinds[source.name, source.name.endswith("gemm") and source.target][source] = None
    count, chance = (
        20 if request.config.getoption("--thorough") else 1,
        random.Random(f"{version} {request.config.option.sample}"),
    )
    sources = [source for kind in kinds.values() for source in chance.sample(list(kind), min(count, len(kind)))]
    for source, machine in disassemble_with(version, sources).items():
        assert machine.stack_bytes <= spill, source
        assert (machine.count(r"(?:UTC)?[HIQ]G?MMA\S*") > 0) == source.name.endswith("gemm"), source
