"""The host's argument structs, against the C++ structs that the kernels read."""

import ctypes
import subprocess
from pathlib import Path

import pytest
import torch

from fp8linear.cuda import rates
from fp8linear.cuda.targets import Target
from fp8linear.kernels import arguments, dequantize, head, lora, mx_quantizer, packer, small
from fp8linear.kernels.layout import Layout
from fp8linear.kernels.mma.configs import Chip
from fp8linear.kernels.mma.dense import mma_gemm
from fp8linear.kernels.moe.router import Router
from fp8linear.kernels.moe.steps import Steps
from fp8linear.kernels.problem import Signature
from fp8linear.kernels.quantizer import Quantizer
from fp8linear.kernels.sm90.configs import Decode, Prefill, Swapped
from fp8linear.kernels.sm90.kernel import WidenedKernel, kernel_of
from fp8linear.kernels.sm100.dense import sm100_gemm
from fp8linear.quant.schemes import FP8_BLOCK

from ..support.oracle import FP8
from ..support.simulator import needs_simulator
from ..support.simulator.translate import translate

pytestmark = needs_simulator

ROOT = Path(__file__).parents[2]
BF16 = torch.bfloat16
DENSE = Layout("", FP8_BLOCK, 256, 256, (128, 128)), Signature(BF16, BF16, BF16)
CHIP = Chip.described((10, 0), 148, "sm_100a")
STEPS = Steps(Target("sm_90a", 0), BF16, FP8_BLOCK, False)
ROUTE, SCATTER, COMBINE = STEPS.sources()
SHRINK, EXPAND = lora.sources_for("sm_90", BF16, 16, 3)
KERNELS = {
    arguments.DecodeArguments: kernel_of(Decode(8, 1, 1), *DENSE, 0).source,
    arguments.PrefillArguments: kernel_of(Prefill(1, 64), *DENSE, 0).source,
    arguments.SwappedArguments: WidenedKernel(Swapped(32), *DENSE, 0).source,
    arguments.MmaArguments: mma_gemm(*DENSE, False, CHIP, 0).sources()[0],
    arguments.Sm100Arguments: sm100_gemm(*DENSE, CHIP, 0).sources()[0],
    arguments.TokenArguments: Quantizer(Target("sm_90a", 0), BF16, FP8, 256, 0).source,
    arguments.RowArguments: Quantizer(Target("sm_90a", 0), BF16, FP8, 256, 0, fused="norm").source,
    arguments.Routing: STEPS.choosers(Router(BF16), 128)[0],
    arguments.Stream: small.source_for("sm_90", BF16, 256, None),
    arguments.SmallArguments: small.source_for("sm_90", BF16, 256, BF16, True),
    arguments.ShrinkArguments: SHRINK,
    arguments.ExpandArguments: EXPAND,
    arguments.RouteArguments: ROUTE,
    arguments.ScatterArguments: SCATTER,
    arguments.CombineArguments: COMBINE,
    arguments.MxArguments: mx_quantizer.source_for("sm_90a", BF16, *6 * [True]),
    arguments.DequantizeArguments: dequantize.source_for("sm_90", FP8_BLOCK, BF16, True),
    arguments.PackArguments: packer.source_for("sm_90"),
    rates.ProbeArguments: rates.probe_source("sm_90"),
    head.RefineArguments: head.source_for("sm_90", BF16, True),
}
KINDS = {ctypes.c_void_p: "pointer", ctypes.c_int32: "signed", ctypes.c_int64: "signed", ctypes.c_float: "floating"}
PRELUDE = """
template <class T> T argument_of(void (*)(T));
template <class T> constexpr bool is_pointer = false;
template <class T> constexpr bool is_pointer<T*> = true;
template <class T> constexpr bool is_signed = same<T, int> || same<T, i64>;
template <class T> constexpr bool is_floating = same<T, float>;
"""


def structs_in(struct):
    """The struct, and all those inside it."""
    inner = (kind for _, kind in struct._fields_ if issubclass(kind, ctypes.Structure))
    return {struct}.union(*map(structs_in, inner))


def claims(struct, cpp):
    """What must be true of the C++ type `cpp`. A structured binding also shows that it has no further field."""
    fields = [(name, kind) for name, kind in struct._fields_ if name != "padding"]
    yield f"sizeof({cpp}) == {ctypes.sizeof(struct)}"
    yield f"[] {{ {cpp} s{{}}; auto& [{', '.join(name for name, _ in fields)}] = s; return true; }}()"
    for name, kind in fields:
        member = f"decltype({cpp}::{name})"
        yield f"__builtin_offsetof({cpp}, {name}) == {getattr(struct, name).offset}"
        if issubclass(kind, ctypes.Structure):
            yield from claims(kind, member)
        else:
            yield f"sizeof({member}) == {ctypes.sizeof(kind)}"
        if kind in KINDS:
            yield f"is_{KINDS[kind]}<{member}>"


def complaints(struct, source):
    defines = [f"-D{name}={value}" for name, value in (*source.defines, ("__CUDA_ARCH__", 900))]
    includes = [f"-I{ROOT / folder}" for folder in ("tests/support/twins", "csrc", "tests/support/simulator")]
    gxx = ["g++", "-std=c++20", "-w", "-xc++"]
    text = subprocess.check_output(
        [*gxx, "-E", "-P", "-include", "cuda.h", *includes, *defines, ROOT / "csrc" / source.file], text=True
    )
    text = f"{translate(text)}{PRELUDE}using Packed = decltype(argument_of({source.name}));\n"
    text += "".join(f'static_assert({claim}, "{claim}");\n' for claim in claims(struct, "Packed"))
    return subprocess.run([*gxx, "-fsyntax-only", "-"], input=text, capture_output=True, text=True, check=False).stderr


@pytest.mark.parametrize("struct", KERNELS, ids=lambda struct: struct.__name__)
def test_every_field_matches(struct):
    assert complaints(struct, KERNELS[struct]) == ""


def test_every_struct_and_every_kernel_is_checked():
    defined = {kind for kind in vars(arguments).values() if hasattr(kind, "_fields_")}
    assert defined | {rates.ProbeArguments, head.RefineArguments} == set().union(*map(structs_in, KERNELS))
    files = {file.relative_to(ROOT / "csrc").as_posix() for file in ROOT.glob("csrc/*/*.cu")}
    assert {source.file for source in KERNELS.values()} == files


def test_two_swapped_fields_are_noticed():
    class Swapped(ctypes.Structure):
        _fields_ = [*arguments.CombineArguments._fields_[:-2], *arguments.CombineArguments._fields_[:-3:-1]]

    assert "offsetof(Packed, width)" in complaints(Swapped, COMBINE)
