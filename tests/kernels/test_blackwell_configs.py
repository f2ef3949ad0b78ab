"""Each config of `blackwell-rtx`, whatever the heuristics would pick. test_sm100_configs.py has `tcgen05`'s."""

import pytest
import torch

import fp8linear as fl
from fp8linear import ops
from fp8linear.kernels.mma.configs import configs_of
from fp8linear.kernels.mma.dense import mma_gemm
from fp8linear.kernels.problem import Signature
from fp8linear.paths import PATHS

from ..support.chips import on_each_machine, use_path
from ..support.oracle import FP8, Guarded, assert_product, uneven

WEIGHTS = [("fp8-block", (128, 128)), ("fp8-block", (1, 128)), ("mxfp8", (1, 32))]


def check_gemm(bind, device, scheme, block, m, n, k, dtype=torch.bfloat16):
    weight, bias = fl.quantize(uneven(n, k, device), scheme, block=block), torch.randn(n, device=device, dtype=dtype)
    codes, scales, layout = ops.pack(weight)
    x, guarded = uneven(m, k, device, dtype), Guarded(m, n, dtype, device)
    bind(layout, Signature(dtype, dtype, dtype), codes.device.index).linear(x, codes, scales, bias, guarded.out)
    assert_product(guarded.out, x, weight, bias)
    guarded.assert_intact()


@on_each_machine
@pytest.mark.parametrize(("scheme", "block"), WEIGHTS[1:])
def test_every_rtx_config_on_ragged_edges(monkeypatch, sample, device, scheme, block):
    use_path(monkeypatch, device, "blackwell-rtx")
    index = None if device == "cpu" else torch.cuda.current_device()
    chip = PATHS["blackwell-rtx"].chip(index)
    layout = ops.pack(fl.quantize(uneven(1, 1, device), scheme, block=block)).layout
    configs = configs_of(
        chip, mma_gemm(layout, Signature(torch.bfloat16, torch.bfloat16), False, chip, 0).routes[0].operands
    )
    for config in sample(configs) if device == "cpu" else configs:

        def bind(layout, signature, index, config=config):
            return mma_gemm(layout, signature, False, chip, index, config)

        check_gemm(bind, device, scheme, block, config.block_m + 5, 136, 1101)


@on_each_machine
@pytest.mark.parametrize("name", ["blackwell", "blackwell-rtx"])
@pytest.mark.parametrize("m", [1, 40])
def test_fp32_scales_are_never_rounded(monkeypatch, device, name, m):
    use_path(monkeypatch, device, name)
    codes = torch.full((128, 128), 448.0, device=device).to(FP8)
    layer = fl.BlockFP8Linear.from_quantized(codes, torch.tensor([[0.75]], device=device))
    assert layer.path == name
    assert (layer(torch.ones(m, 128, device=device, dtype=torch.bfloat16)) == 43008).all()
