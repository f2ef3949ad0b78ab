"""What the engines' fork server does once, so that an engine need not import vLLM or repeat another's compiling."""

import ctypes
import hashlib
import importlib
import os
from contextlib import suppress
from functools import wraps
from pathlib import Path
from unittest import mock

import vllm.entrypoints.cli.serve
import vllm.v1.engine.async_llm  # noqa: F401
from filelock import FileLock
from vllm.model_executor.models import registry
from vllm.triton_utils import HAS_TRITON
from vllm.v1.sample.ops import topk_topp_triton

from fp8linear.cuda import compiler
from fp8linear.cuda import driver as our_driver
from fp8linear.paths import self_check

FOR_WORKERS = (
    "torch._inductor.compile_fx",
    "transformers.modeling_utils",
    "vllm.v1.engine.core",
    "vllm.model_executor.model_loader",
    "vllm.v1.worker.gpu_worker",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.model_executor.models.transformers",
    "vllm.model_executor.warmup.kernel_warmup",
)
NOT_INITIALIZED = 3  # the driver's status


def has_started_cuda():
    with suppress(OSError):  # no driver
        return ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p())) != NOT_INITIALIZED


def safe_to_import(modules):
    """Those before the first that starts CUDA, after which no fork could use it. A child finds out."""
    if (child := os.fork()) == 0:
        count = 0
        with suppress(Exception):
            while count < len(modules) and importlib.import_module(modules[count]) and not has_started_cuda():
                count += 1
        os._exit(count)
    return modules[: max(0, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))]


def shared_file(key):
    return Path(os.environ["FP8LINEAR_TEST_SHARED"], hashlib.sha256(key.encode()).hexdigest())


def in_turn(build, key_of):
    """For a function that has a cache on disk: whoever comes second waits, and then finds the result there."""

    @wraps(build)
    def waiting(src, *arguments, **named):
        with FileLock(shared_file(key_of(src)).with_suffix(".lock")):
            return build(src, *arguments, **named)

    return waiting


def compile_once(source, compile_anew=compiler._compile):
    """Each engine still fills a cache of its own, which shows the tests when it asked for a kernel."""
    file = shared_file(repr((source.name, source.options)))
    with FileLock(file.with_suffix(".lock")):
        if not file.exists():
            file.with_suffix(".part").write_bytes(compile_anew(source))
            file.with_suffix(".part").rename(file)
    return file.read_bytes()


def queue_and_note(calls, index, queue=our_driver.queue, noted=set()):  # noqa: B006
    """The first launch of each kernel leaves its name and macros beside the engine's cache."""
    queue(calls := list(calls), index)
    for kernel in {call.launch.kernel for call in calls} - noted:
        noted.add(kernel)
        source = next(source for (source, _), each in list(our_driver._loaded.items()) if each is kernel)
        with Path(os.environ["FP8LINEAR_CACHE_DIR"]).with_suffix(".launched").open("a") as file:
            file.write(f"{source.name} {' '.join(map('='.join, source.defines))}\n")


def passes_unnoted(pose, kernels, passes=self_check.passes, queue=our_driver.queue):
    with mock.patch.object(our_driver, "queue", queue):
        return passes(pose, kernels)


compiler._compile, our_driver.queue, self_check.passes = compile_once, queue_and_note, passes_unnoted
registry._run_in_subprocess = lambda job: job()  # vLLM spawns its workers if inspecting a model starts CUDA
# This kernel takes minutes to compile, and greedy requests never use it.
topk_topp_triton.is_supported, topk_topp_triton.register_warmups = lambda _: False, lambda: None
if HAS_TRITON:
    import triton.compiler
    from triton.backends.nvidia import driver

    triton.compiler.compile = in_turn(triton.compiler.compile, lambda src: src if isinstance(src, str) else src.hash())
    if hasattr(driver, "compile_module_from_src"):  # Triton 3.6 compiles a launcher for each kernel
        driver.compile_module_from_src = in_turn(driver.compile_module_from_src, str)
for module in safe_to_import(FOR_WORKERS):
    importlib.import_module(module)
