"""The simulator's own guards."""

import ctypes

import pytest
import torch

import fp8linear as fl
from fp8linear.cuda import compiler, driver

from .support.simulator import Simulator, needs_simulator

KERNEL = b'struct A { float4* at; }; extern "C" __global__ void probe_store(A a) { *a.at = {1, 2, 3, 4}; }'


@needs_simulator
def test_a_misaligned_access_is_a_fault_and_the_next_launch_runs(monkeypatch):
    Simulator(monkeypatch, (9, 0), files={"probe/store.cu": KERNEL})
    (kernel,) = driver.load([compiler.Source.of("probe_store", "sm_90", {})], 0)
    launch, values = driver.Launch(kernel, (1, 1), 32), torch.zeros(8)
    for _ in range(2):
        with pytest.raises(fl.Error, match="a misaligned access"):
            launch(ctypes.c_void_p(values[1:].data_ptr()))
    launch(ctypes.c_void_p(values[4:].data_ptr()))
    assert values.tolist() == [0, 0, 0, 0, 1, 2, 3, 4]
