"""What can be known of the Blackwell paths from their machine code. test_sm100_build.py has `tcgen05`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fp8linear as fl
from fp8linear import ops
from fp8linear.cuda import compiler
from fp8linear.kernels import mx_quantizer
from fp8linear.kernels.layout import Layout
from fp8linear.kernels.mma.configs import Chip, configs_of
from fp8linear.kernels.mma.dense import mma_gemm
from fp8linear.kernels.problem import Signature
from fp8linear.paths import PATHS
from fp8linear.quant.schemes import FLOAT_DTYPES, FP8_BLOCK, INT8_BLOCK, MXFP8

from ..support import twins
from ..support.oracle import assert_same, uneven
from ..support.sass import disassemble, disassemble_all, disassemble_with, needs_compiler, needs_nvrtc

BF16, F16, F32 = FLOAT_DTYPES
BLOCKS, ROWS, MX = (FP8_BLOCK, (128, 128)), (FP8_BLOCK, (1, 128)), (MXFP8, (1, 32))
PLAIN, ODD = (Signature(BF16, BF16), 4096), (Signature(F32, F32, F32, True), 333)


def rtx_gemm(target, weights, use=PLAIN, block_scaled=True):
    chip = Chip.described((12, 0), 170, target)._replace(block_scaled=block_scaled)
    gemm = mma_gemm(Layout("blackwell-rtx", weights[0], use[1], 4096, weights[1]), use[0], False, chip, 0)
    return gemm, configs_of(chip, gemm.routes[0].operands)


def machines_of(sources):
    return disassemble_all(sources).items()


def check_block_scaled_kernel(source, machine):
    assert machine.count(r"QMMA\.SF\.16832\.F32\.E4M3\.E4M3\.E8") == machine.count("[A-Z]MMA") >= 4, source
    assert (machine.stack_bytes, machine.count("CALL.ABS")) == (0, 0), source
    assert int(dict(source.defines)["SHARED_BYTES"]) <= 101_376, source


@needs_compiler
@pytest.mark.parametrize(
    ("target", "weights", "use"), [("sm_120a", BLOCKS, PLAIN), ("sm_120a", MX, PLAIN), ("sm_121a", ROWS, ODD)]
)
def test_every_rtx_config_holds_the_block_scaled_instruction_without_spilling(sample, target, weights, use):
    gemm, configs = rtx_gemm(target, weights, use)
    for source, machine in machines_of([gemm.routes[0].kernel(config).source for config in sample(configs)]):
        check_block_scaled_kernel(source, machine)


@needs_compiler
@pytest.mark.parametrize("target", ["sm_103a", "sm_120a"])
def test_int8_keeps_its_own_instruction(target):
    gemm, configs = rtx_gemm(target, (INT8_BLOCK, (128, 128)))
    for source, machine in machines_of([gemm.routes[0].kernel(config).source for config in (configs[0], configs[8])]):
        assert machine.count(r"IMMA\.16832") == machine.count("[A-Z]MMA") > 0, source
        assert machine.stack_bytes == 0, source


@needs_compiler
def test_an_unknown_chip_gets_ptx():
    gemm, configs = rtx_gemm("compute_90", BLOCKS, block_scaled=False)
    text = compiler.build(gemm.routes[0].kernel(configs[0]).source)
    assert b".target sm_90\n" in text
    assert text.endswith(b"\0")  # the driver takes it as a C string


@needs_compiler
def test_the_twins_compile_for_hopper(monkeypatch):
    twins.compile_with_twins(monkeypatch)
    gemm, configs = rtx_gemm("sm_90", MX)
    assert disassemble(gemm.routes[0].kernel(configs[0]).source).count("HMMA") > 0


@needs_compiler
@needs_nvrtc("12.8")
def test_nvrtc_12_8_compiles_what_it_is_chosen_for(sample):
    def target(capability):
        return fl.select_path("fp8-block", capability=capability, nvrtc=(12, 8)).target

    scaled = [rtx_gemm(target((12, 0)), weights) for weights in (BLOCKS, MX)]
    scaled = [
        gemm.routes[0].kernel(config).source
        for gemm, configs in scaled
        for config in (configs[0], configs[5], configs[8])
    ]
    older = [rtx_gemm(target(chip), BLOCKS, block_scaled=False) for chip in ((10, 1), (10, 3), (12, 1))]
    others = [gemm.routes[0].kernel(configs[0]).source for gemm, configs in older]
    others += [mx_quantizer.source_for(target(chip), BF16, *6 * [True]) for chip in ((8, 9), (10, 3))]
    for source, machine in disassemble_with("12.8", sample(scaled) + others).items():
        assert machine.stack_bytes == 0, source
        if source in scaled:
            check_block_scaled_kernel(source, machine)


@given(st.sampled_from(["blackwell", "cublaslt"]), st.integers(1, 300), st.integers(1, 400), st.integers(0, 31))
def test_mxfp8_packs_as_stored(path, n, k, offset):
    weight = fl.quantize(uneven(n, k, "cpu"), MXFP8, offset=offset)
    packed = PATHS[path].pack(PATHS[path].adapt(weight))
    assert_same(ops.unpack(*packed, Layout(path, MXFP8, n, k, MXFP8.block, offset)), weight)
