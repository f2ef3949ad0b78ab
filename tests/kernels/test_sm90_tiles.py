"""How the prefill kernel's producers hand tiles to its consumers."""

import pytest
import torch

import fp8linear as fl
from fp8linear import ops
from fp8linear.kernels.problem import Signature
from fp8linear.kernels.sm90.configs import Prefill
from fp8linear.kernels.sm90.dense import sm90_gemm

from ..support.chips import on_each_machine, use_path
from ..support.oracle import assert_gemm, uneven
from ..support.simulator import Simulator


@on_each_machine
@pytest.mark.parametrize("k", [128, 384])
@pytest.mark.parametrize("config", [Prefill(2, 64, 2), Prefill(2, 192)], ids=["two producers", "one"])
def test_producers_that_run_many_short_tiles_ahead_overwrite_none(monkeypatch, device, config, k):
    """Each block takes more tiles than it has room to post, and in every other one a consumer has no tokens."""
    use_path(monkeypatch, device, "hopper")
    if device == "cpu":
        Simulator(monkeypatch, (9, 0), sms=2)
    weight = fl.quantize(uneven(2120 if device == "cpu" else 140_008, k, device), "fp8-block")
    codes, scales, layout = ops.pack(weight)
    gemm = sm90_gemm(layout, Signature(torch.bfloat16, torch.bfloat16), codes.device.index, config)
    assert_gemm(gemm, uneven(140, k, device, torch.bfloat16), weight, (codes, scales), None, "hopper", config)
