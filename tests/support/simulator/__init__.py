"""Runs the kernels' real source on a CPU, in place of the CUDA driver. Blackwell's instructions run as their twins.

It shows mistakes of indexing, layout, alignment and barrier protocol. It says nothing of speed, of the machine code,
of memory ordering or of how tensor cores round, and it believes what we believe about each instruction.
"""

import ctypes
import random
import shutil
import struct
import sys
import threading
from functools import cache
from types import SimpleNamespace

import pytest
import torch

import fp8linear as fl
from fp8linear.cuda import compiler, driver, rates
from fp8linear.kernels.mma.configs import Chip
from fp8linear.ops import chain, dequantize, head, linear, lora, matmul, moe_gradient, packed, packed_experts, small
from fp8linear.paths import self_check

from .. import twins
from . import build

CHIPS = {
    "ampere": (8, 0),
    "ada": (8, 9),
    "weight-only": (8, 6),
    "hopper": (9, 0),
    "blackwell": (10, 0),
    "cublaslt": (10, 0),
    "blackwell-rtx": (12, 0),
}
"""A chip for each path."""

needs_simulator = pytest.mark.skipif(not shutil.which("g++"), reason="the simulator needs g++")

_one_at_a_time = threading.Lock()


class Simulator:
    """A small GPU whose memory is the CPU's: layers and operators on CPU tensors take its paths."""

    def __init__(self, monkeypatch, capability, sms=4, files=twins.FILES):
        self.capability, self.sms, self.launched = capability, sms, []
        self._folder = build.folder_of(tuple(files.items()))
        properties = SimpleNamespace(name="simulator", multi_processor_count=sms, L2_cache_size=2**16)
        stand_ins = {"capability_of": lambda _: capability, "resolve": lambda _: torch.device("cpu"), "identify": str}
        for name, module in list(sys.modules.items()):
            for function in filter(vars(module).__contains__, stand_ins) if name.startswith("fp8linear.") else ():
                monkeypatch.setattr(module, function, stand_ins[function])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        monkeypatch.setattr(torch, "_scaled_mm", twins.scaled_mm)
        monkeypatch.setattr(compiler, "version", lambda: (13, 0))
        monkeypatch.setattr(rates, "of", lambda _: rates.Rates.usual(capability))
        monkeypatch.setattr(self_check, "_verdicts", {})
        monkeypatch.setenv("FP8LINEAR_SELF_CHECK", "off")
        for name in ("load", "queue", "tensor_map"):
            monkeypatch.setattr(driver, name, getattr(self, f"_{name}"))
        for owner, name in (
            (packed, "bind"),
            (linear, "bind_call"),
            (chain, "bind"),
            (packed_experts, "bind"),
            (packed_experts, "backend_of"),
            (dequantize, "bind"),
            (head, "bind"),
            (small, "bind"),
            (lora, "bind"),
            (lora, "_bind_call"),
            (matmul, "bind"),
            (moe_gradient, "bind"),
            (Chip, "of"),
        ):  # they remember the device
            monkeypatch.setattr(owner, name, cache(getattr(owner, name).__wrapped__))

    def order(self, clusters):
        """In which a grid's clusters run, each to its end. CUDA promises none, nor that any two run at once."""
        return random.Random(0).sample(range(clusters), clusters)

    def _load(self, sources, index, wants_l1=False):
        """Builds nothing: a layer loads kernels for every batch size, and a test launches few of them."""
        facts = {"index": index, "resident_clusters": lambda threads, shared, cluster: self.sms // cluster}
        return [SimpleNamespace(source=each, **facts) for each in sources]

    def _queue(self, calls, index):
        for call in calls:
            each = call.launch
            run = self._launch(each.kernel, each.grid, each.threads, each.shared, each.cluster, each.dependent)
            run(call.arguments)

    def _launch(self, kernel, grid, threads, shared=0, cluster=1, dependent=True):
        major, minor = self.capability
        assert shared <= 1024 * (227 if 9 <= major <= 11 else 163 if (major, minor) == (8, 0) else 99)
        assert major >= 9 or not dependent

        def call(arguments):
            library = build.kernel_library(self._folder, kernel.source)
            assert ctypes.sizeof(arguments) == ctypes.c_int.in_dll(library, "argument_bytes").value
            aligned = torch.frombuffer(bytearray(arguments), dtype=torch.uint8).clone()
            order = self.order(grid[0] * grid[1] // cluster)
            order = (ctypes.c_uint32 * len(order))(*order)
            with _one_at_a_time:
                self.launched.append(kernel.source)
                address = ctypes.c_void_p(aligned.data_ptr())
                failure = build.runtime().launch(library.enter, address, *grid, threads, shared, cluster, order)
            if failure:
                raise fl.Error(f"{kernel.source.name}: {failure.decode()}")

        return call

    def _tensor_map(self, index, address, item, rows, columns, stride, box_rows, box_columns, stack=(0, 0)):
        assert (address % 16, stride % 16, stack[1] % 16) == (0, 0, 0)
        assert stride >= columns * item
        assert 0 < box_rows <= 256
        assert box_columns * item in (32, 64, 128)
        return driver.TensorMap.from_buffer_copy(
            struct.pack("P8q56x", address, item, rows, columns, stride, box_rows, box_columns, *stack)
        )
