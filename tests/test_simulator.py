"""The simulator's own guards."""

import ctypes

import pytest
import torch

import fp8linear as fl
from fp8linear.cuda import compiler, driver

from .support import twins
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


WAITS = b"""
#include "ptx/relaxed.cuh"
struct A { uint4* at; };
extern "C" __global__ void probe_wait(A a) {
  if (blockIdx.x == 0) store_relaxed(a.at, 1, 1);
  for (u64 low = 0, high; !low;) load_relaxed(low, high, a.at);
}
"""


@needs_simulator
def test_a_kernel_that_needs_its_blocks_to_start_in_order_is_a_fault(monkeypatch):
    Simulator(monkeypatch, (9, 0), files={**twins.FILES, "probe/wait.cu": WAITS})
    (kernel,) = driver.load([compiler.Source.of("probe_wait", "sm_90", {})], 0)
    flag = torch.zeros(4)
    with pytest.raises(fl.Error, match="waits for one that has not started"):
        driver.Launch(kernel, (8, 1), 32)(ctypes.c_void_p(flag.data_ptr()))
