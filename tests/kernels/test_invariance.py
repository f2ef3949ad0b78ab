"""`batch_invariant`: every config that a layer could choose gives the same bits. FP32 outputs show the last of them."""

import pytest
import torch

import fp8linear as fl
from fp8linear import ops
from fp8linear.cuda import compiler
from fp8linear.kernels.problem import Signature
from fp8linear.paths import PATHS
from fp8linear.quant.schemes import SCHEMES

from ..support.oracle import uneven

WEIGHTS = [(name, block, 0) for name, scheme in SCHEMES.items() for block in scheme.blocks]
CUT = ("fp8-block", (128, 128), 32)


@pytest.mark.simulated
@pytest.mark.parametrize(("scheme", "block", "first_row"), [*WEIGHTS, CUT], ids=str)
def test_a_token_has_the_same_bits_in_any_batch_and_config(request, device, scheme, block, first_row):
    weight = fl.quantize(uneven(first_row + 136, 384, device), scheme, block=block).rows(first_row, first_row + 136)
    codes, scales, layout = ops.pack(weight, batch_invariant=True)
    x, bias = uneven(70, 384, device, torch.float32), uneven(1, 136, device, torch.float32)[0]
    gemm = PATHS[layout.path].bind(layout, Signature(x.dtype, x.dtype, x.dtype), codes.device)
    runs = []
    for m in (3, 70):
        variants = list(gemm.variants(m).items())
        if device == "cpu" and not request.config.getoption("--thorough"):
            variants = [variants[request.config.option.sample % len(variants)]]
        runs += [(name, each, m) for name, each in variants]
    if device == "cuda":
        compiler.build_all(source for _, each, _ in runs for source in each.sources())
    gemm.linear(x[:1], codes, scales, bias, alone := x.new_empty(1, 136))
    for name, each, m in runs:
        each.linear(x[:m].flip(0), codes, scales, bias, out := x.new_empty(m, 136))
        assert torch.equal(out[-1], alone[0]), f"{name} with {m} tokens"
