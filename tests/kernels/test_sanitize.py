"""The edits that racecheck needs must keep up with the kernel that they change."""

import torch

import fp8linear as fl
from fp8linear import ops
from fp8linear.kernels.problem import Signature
from fp8linear.kernels.sm90.configs import Prefill
from fp8linear.kernels.sm90.dense import sm90_gemm

from ..support import sanitize
from ..support.oracle import assert_product, uneven
from ..support.simulator import Simulator, needs_simulator


@needs_simulator
def test_the_prefill_kernel_is_right_without_its_shortcuts(monkeypatch):
    Simulator(monkeypatch, (9, 0), sms=2, files=sanitize.explicit_files())
    weight, x = fl.quantize(uneven(264, 640, "cpu"), "fp8-block"), uneven(130, 640, "cpu")
    codes, scales, layout = ops.pack(weight)
    for config in (Prefill(2, 256, 2), Prefill(2, 192)):
        out = torch.full((130, 264), float("nan"), dtype=x.dtype)
        sm90_gemm(layout, Signature(x.dtype, x.dtype), None, config).linear(x, codes, scales, None, out)
        assert_product(out, x, weight)
