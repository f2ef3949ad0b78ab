"""Loading cubins, launching them, and describing tensors to TMA."""

import ctypes
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import torch

from ..errors import Error
from . import compiler
from .compiler import Source

_CONFIG = struct.Struct("7IPPI4x")  # CUlaunchConfig
_ATTRIBUTE = struct.Struct("I4x3I52x")  # CUlaunchAttribute
_CLUSTER_DIMENSION, _DEPENDENT_LAUNCH = 4, 6
_OUT_OF_MEMORY = 2  # CUresult
# By size of cluster. Launches hold only the addresses, so these are made once, before any thread can race for them.
_ATTRIBUTES = {
    cluster: ctypes.create_string_buffer(
        _ATTRIBUTE.pack(_DEPENDENT_LAUNCH, 1, 0, 0) + _ATTRIBUTE.pack(_CLUSTER_DIMENSION, cluster, 1, 1)
    )
    for cluster in range(1, 9)
}


@cache
def _api() -> Any:
    from cuda.bindings import driver

    return driver


@cache
def _library() -> ctypes.CDLL:
    """The driver itself, for calls on the warm path: packed bytes cost a tenth of the bindings' objects."""
    return ctypes.CDLL("libcuda.so.1")


class _OutOfMemoryError(Error, torch.OutOfMemoryError):
    pass


def _check(status: int, doing: str) -> None:
    if status == _OUT_OF_MEMORY:
        raise _OutOfMemoryError(f"the GPU has no memory left for {doing}; free some")
    if status:
        name = _api().CUresult(status).name
        raise Error(f"the CUDA driver answered {name} to {doing}; an earlier kernel may have failed, or it is too old")


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_api(), name)(*arguments)
    _check(int(status), name)
    return results[0] if results else None


@cache
def _driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    major, rest = divmod(_call("cuDriverGetVersion"), 1000)
    return major, rest // 10


def check_versions(nvrtc: tuple[int, int] | None, driver: tuple[int, int]) -> None:
    if nvrtc and nvrtc[0] > driver[0]:
        raise Error(
            f"the driver supports CUDA {driver[0]}.{driver[1]}, and cannot load what NVRTC {nvrtc[0]}.{nvrtc[1]} "
            f"compiles; update the driver, or `pip install 'cuda-bindings=={driver[0]}.*'`"
        )


def attribute(index: int, name: str) -> int:
    """CU_DEVICE_ATTRIBUTE_`name` of a device."""
    which = getattr(_api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return _call("cuDeviceGetAttribute", which, _call("cuDeviceGet", index))


@cache
def _primary_context(index: int) -> Any:
    torch.cuda.init()
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index))


@contextmanager
def _on_device(index: int) -> Iterator[None]:
    _call("cuCtxPushCurrent", _primary_context(index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent")


class Kernel:
    """A kernel loaded on one device. It takes one struct, and after a dependent launch waits for its predecessor."""

    def __init__(self, source: Source, cubin: bytes, index: int, wants_l1: bool) -> None:
        self.name, self.index = source.name, index
        check_versions(compiler.version(), _driver_version())
        api = _api()
        with _on_device(index):
            self._module = _call("cuModuleLoadData", cubin)
            function = _call("cuModuleGetFunction", self._module, source.name.encode())
            most = attribute(index, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
            attributes = api.CUfunction_attribute
            most -= _call("cuFuncGetAttribute", attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
            _call("cuFuncSetAttribute", function, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most)
            if not wants_l1:  # kernels that divide an SM's memory differently cannot overlap on it
                _call(
                    "cuFuncSetAttribute", function, attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100
                )
        self.handle = ctypes.c_void_p(int(function))

    def resident_clusters(self, threads: int, shared: int, cluster: int) -> int:
        """How many such clusters the device runs at once."""
        config = _CONFIG.pack(
            cluster, 1, 1, threads, 1, 1, shared, 0, ctypes.addressof(_ATTRIBUTES[cluster]) + _ATTRIBUTE.size, 1
        )
        count = ctypes.c_int()
        with _on_device(self.index):
            status = _library().cuOccupancyMaxActiveClusters(ctypes.byref(count), self.handle, config)
        _check(status, "cuOccupancyMaxActiveClusters")
        return count.value


class Launch:
    """A kernel with its grid."""

    def __init__(
        self,
        kernel: Kernel,
        grid: tuple[int, int],
        threads: int,
        shared: int = 0,
        cluster: int = 1,
        dependent: bool = True,
    ) -> None:
        """A `dependent` launch may start before its predecessor ends. It needs sm_90, and only it can have clusters."""
        self.kernel, self.grid, self.threads, self.shared = kernel, grid, threads, shared
        self.cluster, self.dependent = cluster, dependent
        attributes = ctypes.addressof(_ATTRIBUTES[cluster]), (1 if cluster == 1 else 2) if dependent else 0
        self.config_on = cache(lambda stream: _CONFIG.pack(*grid, 1, threads, 1, 1, shared, stream, *attributes))

    def with_arguments(self, arguments: ctypes.Structure) -> "Call":
        return Call(self, arguments, ctypes.byref(ctypes.c_void_p(ctypes.addressof(arguments))))

    def __call__(self, arguments: ctypes.Structure) -> None:
        queue([self.with_arguments(arguments)], self.kernel.index)


@dataclass(slots=True)
class Call:
    """A launch with its arguments. Nothing changes them, so any thread may queue it, any number of times."""

    launch: Launch
    arguments: ctypes.Structure
    pointers: Any  # the list of arguments as the driver takes it


def queue(calls: Iterable[Call], index: int) -> None:
    """Queue kernels on PyTorch's current stream for their device."""
    stream, is_current = torch._C._cuda_getCurrentRawStream(index), torch._C._cuda_getDevice() == index
    start = _library().cuLaunchKernelEx
    for call in calls:
        config, kernel = call.launch.config_on(stream), call.launch.kernel
        # A thread that has not used CUDA yet has no context, although PyTorch names a current device for it.
        if not is_current or start(config, kernel.handle, call.pointers, None):
            with _on_device(index):
                _check(start(config, kernel.handle, call.pointers, None), f"launching {kernel.name}")


_loaded: dict[tuple[Source, int], Kernel] = {}


def load(sources: Iterable[Source], index: int, wants_l1: bool = False) -> list[Kernel]:
    """The kernels on device `index`, compiling side by side those that are neither loaded nor cached.

    Unless they want L1, they ask for an SM's memory to be shared memory, as the GEMMs need it.
    """
    sources = list(sources)
    if missing := [source for source in sources if (source, index) not in _loaded]:
        for source, cubin in compiler.build_all(missing).items():
            _loaded.setdefault((source, index), Kernel(source, cubin, index, wants_l1))
    return [_loaded[source, index] for source in sources]


class TensorMap(ctypes.Structure):
    """CUtensorMap: how TMA finds a tensor's boxes."""

    _fields_ = [("opaque", ctypes.c_uint64 * 16)]


@lru_cache(maxsize=8192)
def tensor_map(
    index: int,
    address: int,
    item: int,
    rows: int,
    columns: int,
    stride: int,
    box_rows: int,
    box_columns: int,
    stack: tuple[int, int] = (0, 0),
) -> TensorMap:
    """Describe a matrix of `item`-byte values with rows `stride` bytes apart, copied in swizzled boxes.

    `stack` makes it the first of that many matrices, that many bytes apart.
    The description is a function of these numbers alone, and PyTorch's allocator repeats addresses.
    """
    buffer = ctypes.create_string_buffer(128 + 64)
    start = -ctypes.addressof(buffer) % 64
    arguments = (
        ctypes.byref(buffer, start),
        {1: 0, 2: 1}[item],  # unsigned integers of that size
        3 if stack[0] else 2,
        ctypes.c_void_p(address),
        struct.pack("3Q", columns, rows, stack[0]),
        struct.pack("2Q", stride, stack[1]),
        struct.pack("3I", box_columns, box_rows, 1),
        struct.pack("3I", 1, 1, 1),
        0,  # not interleaved
        {32: 1, 64: 2, 128: 3}[box_columns * item],  # swizzled over a box's row
        3,  # L2 fetches 256 bytes at a time
        0,  # zeros outside the matrix
    )
    if _library().cuTensorMapEncodeTiled(*arguments):
        with _on_device(index):
            _check(_library().cuTensorMapEncodeTiled(*arguments), "cuTensorMapEncodeTiled")
    extent = max(0, stack[0] - 1) * stack[1] + (rows - 1) * stride + columns * item
    return mend_small_map(TensorMap.from_buffer_copy(buffer, start), extent, _driver_version())


def mend_small_map(tensor_map: TensorMap, extent: int, driver: tuple[int, int]) -> TensorMap:
    """Drivers before CUDA 13.2 may mark a tensor that spans under 128 KiB as large, and Blackwell then reads past it.

    CUTLASS and Triton clear the same bit. Hopper ignores it.
    """
    if driver < (13, 2) and extent < 128 * 1024:
        tensor_map.opaque[1] &= ~(1 << 21)
    return tensor_map
