"""What can be known of the paths ampere, ada and weight-only without their GPUs: choice, machine code and plans."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fp8linear as fl
from fp8linear import ops
from fp8linear.cuda.rates import Rates
from fp8linear.kernels.layout import Layout
from fp8linear.kernels.mma import heuristics
from fp8linear.kernels.mma.configs import Chip, Operands, configs_of
from fp8linear.kernels.mma.dense import mma_gemm
from fp8linear.kernels.problem import Signature
from fp8linear.paths import PATHS
from fp8linear.quant.schemes import CHANNEL, FLOAT_DTYPES, FP8_BLOCK, INT8_BLOCK, INT8_ROTATED, MXFP8, SCHEMES, ceil_div

from ..support.oracle import FP8, assert_same, uneven
from ..support.sass import disassemble_all, needs_compiler

BF16, F16, F32 = FLOAT_DTYPES
A100, A10, L40S = (Chip.described((8, minor), sms, f"sm_8{minor}") for minor, sms in ((0, 108), (6, 72), (9, 142)))
B300 = Chip.described((10, 3), 148, "sm_103a")._replace(int8_clocks=64)
RTX5090 = Chip.described((12, 0), 170, "sm_120")
# A block's limit and an SM's total, from NVIDIA's table of compute capabilities.
SHARED_BYTES = {"sm_80": (166_912, 167_936), "sm_86": (101_376, 102_400), "sm_89": (101_376, 102_400)}
IMMA, QMMA = r"IMMA\.16832\.S8\.S8", r"QMMA\.16832\.F32\.E4M3\.E4M3"
HMMA_BF16, HMMA_F16 = r"HMMA\.16816\.F32\.BF16", r"HMMA\.16816\.F32"
PLAIN = Signature(BF16, BF16)

chips = st.sampled_from([A100, A10, L40S])
operands = st.builds(Operands, st.just(1), st.sampled_from([1, 128]), st.booleans(), st.booleans()) | st.builds(
    Operands, st.sampled_from([2, 4]), st.sampled_from([1, 128])
)


def build(chip, path, scheme, rows, opcode, signature=PLAIN, n=4096, k=4096, gated=False):
    block = CHANNEL if rows == "channel" else (rows, scheme.block[1])
    name = "-".join(map(str, (chip.target, path, scheme.name, rows, signature.input, k, *["gated"] * gated)))
    return pytest.param(chip, Layout(path, scheme, n, k, block), signature, gated, opcode, id=name)


@needs_compiler
@pytest.mark.parametrize(
    ("chip", "layout", "signature", "gated", "opcode"),
    [
        build(A100, "ampere", INT8_BLOCK, 1, IMMA),
        build(A100, "ampere", INT8_BLOCK, 128, IMMA, Signature(F16, F16, F16)),
        build(A100, "weight-only", FP8_BLOCK, 128, HMMA_BF16),
        build(A100, "weight-only", MXFP8, 1, HMMA_BF16),
        build(A10, "ampere", INT8_ROTATED, 1, IMMA),
        build(A10, "ampere", INT8_BLOCK, 1, IMMA, Signature(F32, F32, F32), n=333, k=77),
        build(A10, "weight-only", INT8_BLOCK, 1, HMMA_F16, Signature(F16, F16, F16)),
        build(L40S, "ada", FP8_BLOCK, 128, QMMA),
        build(L40S, "ada", FP8_BLOCK, 1, QMMA, Signature(FP8, F32, None, True)),
        build(L40S, "ada", INT8_BLOCK, 128, IMMA),
        build(L40S, "weight-only", FP8_BLOCK, 128, HMMA_BF16, Signature(F32, F32)),
        build(A100, "ampere", INT8_ROTATED, "channel", IMMA, Signature(BF16, BF16, BF16)),
        build(A10, "ampere", INT8_ROTATED, "channel", IMMA, gated=True),
        build(L40S, "ada", FP8_BLOCK, "channel", QMMA, Signature(F16, F16, F16)),
        build(L40S, "ada", FP8_BLOCK, 128, QMMA, gated=True),
        build(B300, "blackwell", INT8_ROTATED, 1, HMMA_F16),
        build(B300, "blackwell", INT8_ROTATED, "channel", HMMA_F16, gated=True),
        build(RTX5090, "blackwell-rtx", INT8_BLOCK, "channel", IMMA),
        build(RTX5090, "weight-only", FP8_BLOCK, "channel", HMMA_BF16),
    ],
)
def test_every_config_holds_its_instruction_without_spilling(sample, chip, layout, signature, gated, opcode):
    gemm = mma_gemm(layout, signature, layout.path == "weight-only", chip, 0)
    gemm = gemm.with_swiglu if gated else gemm
    kernels = sample([(config, route) for route in gemm.routes for config in route.planner.allowed])
    if gated or layout.block == CHANNEL:  # most of their code is in the other cases too
        kernels = sample(kernels) or kernels[-1:]
    quantizers = [source for source in gemm.sources() if source.name.startswith("quantize")]
    machines = disassemble_all([*(route.kernel(config).source for config, route in kernels), *quantizers])
    for config, route in kernels:
        machine = machines[route.kernel(config).source]
        assert machine.count(opcode) == machine.count("[A-Z]MMA") >= 4 * config.mmas_n * config.mmas_m, config
        assert min(machine.count("LDSM"), machine.count(r"LDGSTS\.E\.BYPASS(\.LTC128B)?\.128")) > 0, config
        atomics = re.findall(r"\s(?:ATOM[SG]?|REDG?)\b(?:\.E\.(\w+\.64))?", machine.code)
        assert atomics == ["MAX.64", "MIN.64", "XOR.64"] * (config.slices > 1), config  # split-K's roll, and no sum
        assert machine.stack_bytes == 0, config
        assert (machine.count(r"LDG\.E\.128\.STRONG\.GPU") > 0) == (config.slices > 1), config  # split-K's messages
        assert {machine.count(each) > 0 for each in ("ACQBULK", "PREEXIT", "UBLKPF")} == {chip.dependent}, config
        if route.operands.integer:
            assert not re.search(r"\s(FMUL|FFMA|FADD)\b", main_loops(machine)), config
    assert [source for source in quantizers if machines[source].stack_bytes] == []


def main_loops(machine):
    """The code from the first `ldmatrix` to the last."""
    return machine.code[machine.code.index("LDSM") : machine.code.rindex("LDSM")]


@given(chips, operands)
def test_configs_fit_the_shared_memory(chip, operands):
    """The kernel asserts that it takes exactly `config.shared`."""
    block, sm = SHARED_BYTES[chip.target]
    for config in configs_of(chip, operands):
        assert config.shared(operands) <= block
        assert config.blocks_per_sm * (config.shared(operands) + 1024) <= sm


def test_the_a100_uses_its_larger_shared_memory():
    int8 = Operands(1, 1, True)
    config = heuristics.Planner(A100, int8, 4096, 32, False).plan(4096)
    assert config.blocks_per_sm * config.shared(int8) > 128 * 1024


@given(chips, operands, st.integers(1, 200_000), st.integers(1, 256), st.booleans())
def test_a_few_configs_serve_every_batch(chip, operands, n, k_blocks, invariant):
    plans = heuristics.Planner(chip, operands, n, k_blocks, invariant)
    assert len(plans.configs) <= 10
    assert not invariant or {config.slices for config in plans.configs} == {1}
    assert not invariant or {plans.plan(m).splits for m in (1, 17)} == {1}
    assert {plans.plan(m).kernel for m in (1, 17, 999, 1_000_000)} <= set(plans.configs)


@pytest.mark.parametrize("chip", [A100, A10, L40S])
@pytest.mark.parametrize("operands", [Operands(1, 1, True), Operands(2, 128)])
@pytest.mark.parametrize(("n", "k"), [(17408, 5120), (5120, 3072), (2560, 8192)])
def test_decoding_spreads_the_weights_and_prefill_takes_large_tiles(chip, operands, n, k):
    plans = heuristics.Planner(chip, operands, n, k // 128, False)
    for m in (1, 3, 16):
        assert ceil_div(n, plans.plan(m).block_n) * plans.plan(m).splits >= chip.sms / 2  # each draws up to four shares
    assert plans.plan(4096).block_n * plans.plan(4096).block_m >= 64 * 128


@pytest.mark.parametrize("operands", [Operands(1, 1, True), Operands(1, 128, True, True), Operands(2, 128)])
def test_a_narrow_layer_is_split_over_the_sms(operands):
    h100 = Chip.described((9, 0), 132, "sm_90")
    plans = heuristics.Planner(h100, operands, 1024, 64, False)
    for m in range(1, 17):
        assert plans.plan(m).blocks(m, 1024) >= 0.95 * h100.sms


def test_plans_follow_the_cards_rates():
    """Slow tensor cores make padded tokens dear, and slow memory hides them."""
    usual = Rates.usual((8, 9))

    def tokens_in_a_tile(rates):
        chip = Chip.described((8, 9), 58, "sm_89", rates)
        return heuristics.Planner(chip, Operands(2, 128), 24576, 32, False).plan(40).block_m

    assert tokens_in_a_tile(usual._replace(bf16_clocks=64)) < tokens_in_a_tile(usual._replace(dram_bytes=1.5))


@given(st.sampled_from(list(SCHEMES.values())), st.integers(1, 300), st.integers(1, 400), st.integers(0, 31))
def test_packing_has_an_exact_inverse(scheme, n, k, offset):
    offset = 0 if scheme.rotated else offset
    weight = fl.quantize(uneven(n, k, "cpu"), scheme, offset=offset)
    codes, scales = PATHS["weight-only"].pack(weight)
    assert_same(ops.unpack(codes, scales, Layout("weight-only", scheme, n, k, scheme.block, offset)), weight)
    assert scales.is_contiguous()
    assert len(scales) == ceil_div(offset + k, 128)
