"""What can be known of the Blackwell paths from their machine code and their plans."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fp8linear as fl
from fp8linear import ops
from fp8linear.cuda import compiler
from fp8linear.kernels import mx_quantizer
from fp8linear.kernels.mma.configs import Chip, configs_of
from fp8linear.kernels.mma.gemm import MmaGemm
from fp8linear.kernels.problem import Layout, Signature
from fp8linear.kernels.sm100.gemm import SHARED_BYTES, WIDTHS, Sm100Gemm, width_for
from fp8linear.paths import PATHS
from fp8linear.quant.schemes import FLOAT_DTYPES, FP8_BLOCK, INT8_BLOCK, MXFP8, ceil_div

from ..support import twins
from ..support.oracle import FP8, assert_same, uneven
from ..support.sass import disassemble, disassemble_with, needs_compiler, needs_nvrtc

BF16, F16, F32 = FLOAT_DTYPES
BLOCKS, ROWS, MX = (FP8_BLOCK, (128, 128)), (FP8_BLOCK, (1, 128)), (MXFP8, (1, 32))
PLAIN, ODD = (Signature(BF16, BF16), 4096), (Signature(F32, F32, F32, True), 333)


def sm100_gemm(target, weights, use=PLAIN):
    layout = Layout("blackwell", weights[0], use[1], 4096, weights[1])
    return Sm100Gemm(layout, use[0], Chip.described((10, 0), 148, target), 0)


def mma_gemm(target, weights, use=PLAIN, block_scaled=True):
    chip = Chip.described((12, 0), 170, target)._replace(block_scaled=block_scaled)
    gemm = MmaGemm(Layout("blackwell-rtx", weights[0], use[1], 4096, weights[1]), use[0], False, chip, 0)
    return gemm, configs_of(chip, gemm.operands)


def machines_of(sources):
    with ThreadPoolExecutor(4) as pool:
        return list(zip(sources, pool.map(disassemble, sources), strict=True))


def check_tensor_memory_kernel(source, machine):
    width, mx = int(dict(source.defines)["BLOCK_N"]), dict(source.defines)["MX"] == "1"
    assert machine.count(r"UTC\w*MMA") == machine.count("UTCQMMA") == 4, source
    assert machine.count("UTCCP") == mx * (1 + ceil_div(width, 128)), source
    assert (machine.count("LDTM"), machine.count("UTCBAR")) == (width // 16, 2), source
    assert machine.count("FFMA") == (not mx) * width // 2, source
    assert machine.count(r"UTCATOMSWS\.AND") == 1, f"{source} does not free its tensor memory"
    assert (machine.count("[HIQ]MMA"), machine.stack_bytes) == (0, 0), source
    assert machine.registers <= 168, source  # three of its ten warps share a quarter of the register file


def check_block_scaled_kernel(source, machine):
    assert machine.count(r"QMMA\.SF\.16832\.F32\.E4M3\.E4M3\.E8") == machine.count("[A-Z]MMA") >= 4, source
    assert (machine.stack_bytes, machine.count("CALL.ABS")) == (0, 0), source
    assert int(dict(source.defines)["SHARED_BYTES"]) <= 101_376, source


@needs_compiler
@pytest.mark.parametrize(
    ("target", "weights", "use"),
    [
        *(("sm_100a", weights, use) for weights in (BLOCKS, ROWS, MX) for use in (PLAIN, ODD)),
        ("sm_103a", BLOCKS, (Signature(FP8, F16, F16), 4096)),
        ("sm_103a", MX, PLAIN),
        ("sm_110a", ROWS, PLAIN),
        ("sm_100f", MX, PLAIN),
    ],
)
def test_the_tcgen05_kernel_holds_its_instructions_without_spilling(sample, target, weights, use):
    assert SHARED_BYTES <= 232_448  # which the kernel asserts that it keeps within
    sources = sm100_gemm(target, weights, use).sources()
    own = [source for source in sources if source.name == "sm100_gemm"]
    assert len(own) == len(WIDTHS)
    for source, machine in machines_of(sample([*own, *(source for source in sources if source not in own)])):
        assert machine.stack_bytes == 0, source
        if source.name == "sm100_gemm":
            check_tensor_memory_kernel(source, machine)


@needs_compiler
@pytest.mark.parametrize(
    ("target", "weights", "use"), [("sm_120a", BLOCKS, PLAIN), ("sm_120a", MX, PLAIN), ("sm_121a", ROWS, ODD)]
)
def test_every_rtx_config_holds_the_block_scaled_instruction_without_spilling(sample, target, weights, use):
    gemm, configs = mma_gemm(target, weights, use)
    for source, machine in machines_of([gemm.source_of(config) for config in sample(configs)]):
        check_block_scaled_kernel(source, machine)


@needs_compiler
@pytest.mark.parametrize("target", ["sm_100a", "sm_120a"])
def test_int8_keeps_its_own_instruction(target):
    gemm, configs = mma_gemm(target, (INT8_BLOCK, (128, 128)))
    for source, machine in machines_of([gemm.source_of(config) for config in (configs[0], configs[8])]):
        assert machine.count(r"IMMA\.16832") == machine.count("[A-Z]MMA") > 0, source
        assert machine.stack_bytes == 0, source


@needs_compiler
def test_an_unknown_chip_gets_ptx():
    gemm, configs = mma_gemm("compute_90", BLOCKS, block_scaled=False)
    text = compiler.build(gemm.source_of(configs[0]))
    assert b".target sm_90\n" in text
    assert text.endswith(b"\0")  # the driver takes it as a C string


@needs_compiler
def test_the_twins_compile_for_hopper(monkeypatch):
    twins.compile_with_twins(monkeypatch)
    gemm, configs = mma_gemm("sm_90", MX)
    sources = [sm100_gemm("sm_90", weights).source_of_width(256) for weights in (BLOCKS, MX)]
    for source, machine in machines_of([*sources, gemm.source_of(configs[0])]):
        assert machine.count("HMMA") > 0, source


@needs_compiler
@needs_nvrtc("12.8")
def test_nvrtc_12_8_compiles_what_it_is_chosen_for(sample):
    def target(capability):
        return fl.select_path("fp8-block", capability=capability, nvrtc=(12, 8)).target

    native = [source for each in (BLOCKS, ROWS, MX) for source in sm100_gemm(target((10, 0)), each).sources()]
    scaled = [mma_gemm(target((12, 0)), weights) for weights in (BLOCKS, MX)]
    scaled = [gemm.source_of(config) for gemm, configs in scaled for config in (configs[0], configs[5], configs[8])]
    older = [mma_gemm(target(chip), BLOCKS, block_scaled=False) for chip in ((10, 1), (10, 3), (12, 1))]
    others = [gemm.source_of(configs[0]) for gemm, configs in older]
    others += [mx_quantizer.source_for(target(chip), BF16, *6 * [True]) for chip in ((8, 9), (10, 3))]
    for source, machine in disassemble_with("12.8", sample(native) + sample(scaled) + others).items():
        assert machine.stack_bytes == 0, source
        if source.name == "sm100_gemm":
            check_tensor_memory_kernel(source, machine)
        elif source in scaled:
            check_block_scaled_kernel(source, machine)


def test_tiles_are_wide_unless_that_leaves_sms_idle():
    assert width_for(8192, 8192, 148) == 256
    assert width_for(100, 4096, 148) == 64


@given(st.sampled_from(["blackwell", "cublaslt"]), st.integers(1, 300), st.integers(1, 400), st.integers(0, 31))
def test_mxfp8_packs_as_stored(path, n, k, offset):
    weight = fl.quantize(uneven(n, k, "cpu"), MXFP8, offset=offset)
    packed = PATHS[path].pack(PATHS[path].adapt(weight))
    assert_same(ops.unpack(*packed, Layout(path, MXFP8, n, k, MXFP8.block, offset)), weight)
