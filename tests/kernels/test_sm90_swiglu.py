"""SwiGLU in the epilogue of the Hopper kernels, element by element against FP64."""

import pytest
import torch
from torch.nn.functional import silu

import fp8linear as fl
from fp8linear import ops
from fp8linear.cuda import compiler
from fp8linear.kernels.problem import Signature
from fp8linear.kernels.sm90 import heuristics
from fp8linear.kernels.sm90.configs import SWIGLU_CONFIGS, Decode, Prefill
from fp8linear.kernels.sm90.dense import Sm90Route, sm90_gemm
from fp8linear.quant.schemes import CHANNEL

from ..support.chips import on_each_machine, use_path
from ..support.oracle import FP8, assert_product, uneven
from ..support.rounding import as_multiplied
from ..support.simulator import needs_simulator

BF16 = torch.bfloat16
CASES = [  # with the config that the simulator runs; a GPU runs them all
    ("fp8-block", (128, 128), 130, True, Prefill(2, 256, 2)),
    ("fp8-block", (128, 128), 70, False, Prefill(1, 128)),
    ("fp8-block", (1, 128), 5, True, Decode(8, 2, 2)),
    ("int8-block", CHANNEL, 41, True, Prefill(1, 256)),
    ("int8-rotated", CHANNEL, 130, False, Prefill(2, 256, 2)),
]


def assert_swiglu(result, x, weight, bias, per_token):
    a, b = (
        as_multiplied(x, weight, weight.scheme, per_token),
        weight.scaled_codes(torch.float64),
    )
    gate, up = (a @ b.T + bias).chunk(2, dim=1)
    gate_error, up_error = (2.0 ** (-10 if weight.codes.dtype == FP8 else -19) * (a.abs() @ b.abs().T)).chunk(2, dim=1)
    exact = silu(gate) * up
    bound = 1.1 * gate_error * (up.abs() + up_error) + silu(gate).abs() * up_error + 1e-6  # SiLU's slope is under 1.1
    if isinstance(result, fl.Quantized):
        unit = result.scales.double().repeat_interleave(128, dim=1)
        assert (result.codes.float().abs().unflatten(1, (-1, 128)).amax(2) == weight.scheme.largest_code).all()
        bound += 1.01 * (
            torch.maximum((exact.abs() + bound) / 16, unit / 1024) if weight.codes.dtype == FP8 else unit / 2
        )
        result = result.dequantize(torch.float64)
    else:
        bound += 2.0**-8 * exact.abs()
    assert ((result.double() - exact).abs() <= bound).all()


@on_each_machine
@pytest.mark.parametrize(("scheme", "block", "m", "quantizes", "simulated"), CASES, ids=str)
def test_every_element(monkeypatch, device, scheme, block, m, quantizes, simulated):
    use_path(monkeypatch, device, "hopper")
    configs, (n, k) = ([simulated], (512, 256)) if device == "cpu" else (SWIGLU_CONFIGS, (35 * 1024, 640))
    weight = fl.quantize(uneven(n, k, device), scheme, block=block)
    codes, scales, layout = ops.pack(weight)
    x, bias = uneven(m, k, device), uneven(1, n, device)[0]
    gemms = [sm90_gemm(layout, Signature(BF16, BF16, BF16, codes_out=quantizes), 0, config) for config in configs]
    if device == "cuda":
        compiler.build_all(source for gemm in gemms for source in gemm.with_swiglu.sources())
    for config, gemm in zip(configs, gemms, strict=True):
        result = gemm.swiglu(x, None, codes, scales, bias)
        assert isinstance(result, fl.Quantized) == (quantizes and config.tile[1] == 256), config
        assert_swiglu(result, x, weight, bias, layout.token_block(m) == CHANNEL)


@needs_simulator
def test_the_down_projection_multiplies_the_epilogues_codes(monkeypatch):
    """Only layers far too large to simulate would choose that tile by themselves."""
    use_path(monkeypatch, "cpu", "hopper")
    widest = Prefill(1, 256)
    monkeypatch.setattr(heuristics, "config_for", lambda m, layer: widest if layer.swiglu else Prefill(1, 64))
    monkeypatch.setattr(Sm90Route, "epilogue_pays", lambda self, m: True)
    weights = [fl.quantize(uneven(n, k, "cpu"), "fp8-block", block="channel") for n, k in ((512, 128), (72, 256))]
    up, down = map(ops.pack, weights)
    x = uneven(41, 128, "cpu")
    result = torch.ops.fp8linear.mlp(x, *up[:2], None, up.layout.key, *down[:2], None, down.layout.key)
    inner = sm90_gemm(up.layout, Signature(BF16, BF16, codes_out=True), 0, widest).swiglu(x, None, *up[:2], None)
    assert_product(result, inner, weights[1])
