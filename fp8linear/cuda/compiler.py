"""CUDA C++ to machine code through NVRTC, with a cache on disk. Needs neither a GPU nor a CUDA toolkit."""

import hashlib
import logging
import os
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ..errors import Error
from .cache import cache_folder, read_entry, write_entry

INSTALL_HINT = "install a CUDA build of PyTorch and `pip install cuda-bindings` of the same CUDA version"

_log = logging.getLogger("fp8linear")
_building: dict["Source", threading.Lock] = {}

compiled: list["Source"] = []
"""What this process has compiled, as opposed to found in the cache."""


@dataclass(frozen=True)
class Source:
    """One kernel of csrc/, and the macros that specialise it."""

    name: str
    target: str
    defines: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, name: str, target: str, defines: Mapping[str, int | str]) -> "Source":
        texts = ((key, str(int(value)) if isinstance(value, int) else value) for key, value in defines.items())
        return cls(name, target, tuple(sorted(texts)))

    def with_defines(self, defines: Mapping[str, int | str]) -> "Source":
        """The same kernel with these macros added or changed."""
        return self.of(self.name, self.target, {**dict(self.defines), **defines})

    @property
    def file(self) -> str:
        """A kernel is named after its folder and file: `sm90_decode_gemm` is in sm90/decode_gemm.cu."""
        return f"{self.name.replace('_', '/', 1)}.cu"

    @property
    def options(self) -> list[str]:
        # Without contraction, every rounding is one that the source spells out.
        fixed = [f"--gpu-architecture={self.target}", "--std=c++20", "--fmad=false", "-default-device"]
        return fixed + [f"-D{key}={value}" for key, value in self.defines]


@cache
def version() -> tuple[int, int] | None:
    """NVRTC's version, or None if it is not installed."""
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        _log.debug("NVRTC did not load: %s", error)
        return None
    return major, minor


def build(source: Source) -> bytes:
    """The cubin of `source`, or for a virtual target its PTX, from the cache if it is there and whole."""
    if version() is None:
        raise Error(f"the CUDA compiler NVRTC was not found; {INSTALL_HINT}")
    key = hashlib.sha256(repr((files_digest(), source.name, source.options, version())).encode()).hexdigest()
    entry = cache_folder() / f"{source.name}-{key[:32]}.bin"
    with _building.setdefault(source, threading.Lock()):  # threads that need one kernel wait for the first of them
        cubin = read_entry(entry)
        if cubin is None:
            cubin = _compile(source)
            write_entry(entry, cubin)
    return cubin


def build_all(sources: Iterable[Source]) -> dict[Source, bytes]:
    """Build side by side: NVRTC runs outside the interpreter's lock."""
    distinct = list(dict.fromkeys(sources))
    with ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0)))) as pool:
        return dict(zip(distinct, pool.map(build, distinct), strict=True))


@cache
def _files() -> dict[str, bytes]:
    package = Path(__file__).resolve().parents[1]
    root = package / "csrc" if (package / "csrc").is_dir() else package.parent / "csrc"  # a wheel, or a checkout
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in sorted(root.rglob("*.cu*"))}


@cache
def files_digest() -> str:
    return hashlib.sha256(repr(_files()).encode()).hexdigest()


def _compile(source: Source) -> bytes:
    from cuda.bindings import nvrtc

    def call(function: Any, *arguments: Any) -> Any:
        status, *results = function(*arguments)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise Error(f"{function.__name__} failed with {status.name}; {INSTALL_HINT}")
        return results[0] if results else None

    def fetch(get_size: Any, get: Any) -> bytes:
        buffer = bytearray(call(get_size, program))
        call(get, program, buffer)
        return bytes(buffer)

    headers = {name.encode(): text for name, text in _files().items() if name.endswith(".cuh")}
    file = source.file
    program = call(
        nvrtc.nvrtcCreateProgram, _files()[file], file.encode(), len(headers), list(headers.values()), list(headers)
    )
    try:
        options = [option.encode() for option in source.options]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise Error(
                f"NVRTC {version()} could not compile {file} with {' '.join(source.options)}; report this, and "
                f"meanwhile set FP8LINEAR_PATH=reference\n{log}"
            )
        if log:
            _log.debug("%s: %s", file, log)
        compiled.append(source)
        if source.target.startswith("compute_"):
            return fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        return fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
