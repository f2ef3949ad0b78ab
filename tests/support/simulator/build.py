"""Builds with g++, kept on disk by the hash of their input, so that workers and later runs share them."""

import ctypes
import hashlib
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from filelock import FileLock

from fp8linear.cuda.cache import cache_folder

from .translate import translate

_HERE = Path(__file__).parent
_GXX = ["g++", "-std=c++20", "-w", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off", f"-I{_HERE}"]
_QUICK = "-Og", "-fno-exceptions", "-fno-asynchronous-unwind-tables"  # most kernels take longer to build than to run
_ALIGNED = "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"
_BUILDS = cache_folder() / "simulator"
_scratch = tempfile.TemporaryDirectory(prefix="fp8linear-simulator-")


def _gxx(*arguments, text=None):
    done = subprocess.run([*_GXX, *map(str, arguments)], input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[:4000]
    return done.stdout


@cache
def _toolchain():
    """Besides a kernel's text, all that a build depends on. The macros name g++'s version and this CPU's features."""
    own = sorted([Path(__file__), *_HERE.glob("*.cpp"), *_HERE.glob("*.h")])
    return "".join([_gxx("-march=native", "-dM", "-E", "-xc++", "-", text=""), *(file.read_text() for file in own)])


def _library(text, build):
    """Loads the library for `text`. The first process to ask for it calls `build` with the file to write."""
    library = _BUILDS / f"{hashlib.sha256((_toolchain() + text).encode()).hexdigest()[:32]}.so"
    _BUILDS.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            build(draft := library.with_suffix(".part"))
            draft.rename(library)
    return ctypes.CDLL(str(library))


@cache
def runtime():
    """The library that runs threads and instructions."""
    flags = "-O3", "-march=native", "-fno-semantic-interposition", "-fcf-protection=none"
    library = _library("", lambda file: _gxx(*flags, "-shared", *_HERE.glob("*.cpp"), "-o", file))
    library.launch.restype = ctypes.c_char_p
    return library


@cache
def folder_of(files):
    folder = Path(tempfile.mkdtemp(dir=_scratch.name))
    for name, text in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text)
    return folder


@cache
def kernel_library(folder, source):
    """A library that holds the kernel as a function of its packed arguments."""
    architecture = int("".join(filter(str.isdigit, source.target))) * 10
    defines = [f"-D{name}={value}" for name, value in (*source.defines, ("__CUDA_ARCH__", architecture))]
    text = translate(_gxx("-E", "-P", "-xc++", "-include", "cuda.h", f"-I{folder}", *defines, folder / source.file))
    text += f"""
        template <class T> T argument_of(void (*)(T));
        using Packed = decltype(argument_of({source.name}));
        extern "C" const int argument_bytes = sizeof(Packed);
        extern "C" void enter(const void* packed) {{ {source.name}(*static_cast<const Packed*>(packed)); }}
    """

    def build(file):
        code = folder / f"{file.stem}.o"
        _gxx(*_QUICK, *_ALIGNED, "-fno-gnu-unique", "-xc++", "-c", "-", "-o", code, text=text)
        _gxx("-shared", "-nodefaultlibs", "-Wl,-Bsymbolic", code, runtime()._name, "-lgcc", "-o", file)

    return _library(text, build)
