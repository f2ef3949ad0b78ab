"""What can be known of the `tcgen05` kernel from its machine code and its plans."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fp8linear.cuda import compiler
from fp8linear.kernels.layout import Layout
from fp8linear.kernels.mma.configs import Chip
from fp8linear.kernels.moe.problem import ExpertsLayout, ExpertsSignature
from fp8linear.kernels.problem import Signature
from fp8linear.kernels.sm100 import heuristics
from fp8linear.kernels.sm100.configs import CONFIGS, GATED, Config
from fp8linear.kernels.sm100.dense import sm100_gemm
from fp8linear.kernels.sm100.experts import sm100_experts
from fp8linear.kernels.sm100.kernel import Sm100Kernel, has_instruction
from fp8linear.quant.activation import Activation
from fp8linear.quant.grid import Grid
from fp8linear.quant.schemes import CHANNEL, FLOAT_DTYPES, FP8_BLOCK, INT8_BLOCK, MXFP8, ceil_div

from ..support import twins
from ..support.sass import disassemble, disassemble_all, disassemble_with, needs_compiler, needs_nvrtc

BF16, F16, F32 = FLOAT_DTYPES
B200 = Chip.described((10, 0), 148, "sm_100a")._replace(dram_bytes=27)
PLAIN, BIASED, ODD = Signature(BF16, BF16), Signature(F16, F16, F16), Signature(F32, F32, F32, True)


def kind(scheme, block, signature=PLAIN, per_token=False, n=4096, run=1):
    return Layout("blackwell", scheme, n, 4096, block, run=run), signature._replace(per_token=per_token)


def source_of(name, config=GATED, target="sm_100a", **changes):
    layout, signature = KINDS[name]
    return Sm100Kernel(config, layout, signature._replace(**changes), B200._replace(target=target), 0).source


KINDS = {
    "blocks": kind(FP8_BLOCK, (128, 128)),
    "rows": kind(FP8_BLOCK, (1, 128), BIASED),
    "rows-odd": kind(FP8_BLOCK, (1, 128), ODD, n=333),
    "runs": kind(FP8_BLOCK, (1, 128), run=16),
    "mx": kind(MXFP8, (1, 32), BIASED),
    "channel": kind(FP8_BLOCK, CHANNEL),
    "per-token": kind(FP8_BLOCK, CHANNEL, BIASED, True),
    "int8-blocks": kind(INT8_BLOCK, (128, 128), BIASED),
    "int8-rows": kind(INT8_BLOCK, (1, 128)),
    "int8-per-token": kind(INT8_BLOCK, CHANNEL, ODD, True, 333),
}


@pytest.fixture
def some(request):
    """Without --thorough, each case takes its own one of every so many."""

    def take(items, every):
        case = sum(request.node.callspec.indices.values()) if hasattr(request.node, "callspec") else 0
        case += request.config.option.sample
        return list(items) if request.config.getoption("--thorough") else list(items)[-1 - case % every :: -every]

    return take


def tensor_clocks(columns):
    """For one K block. The tensor cores do 8192 products a clock, and read their 128 rows at 128 bytes a clock."""
    return max(2 * columns, 128)


def check_machine_code(source, machine):
    macros = {name: int(value) if value.isdigit() else value for name, value in source.defines}
    config = Config(macros["BLOCK_M"], macros["BLOCK_N"], macros["SPLITS"])
    mx, warps = macros["MX"], config.threads // 32
    assert machine.count(r"UTC\w*MMA") == machine.count("UTCIMMA" if macros["INPUT"] == "s8" else "UTCQMMA") == 4, (
        source
    )
    assert machine.count("UTCCP") == mx * (1 + ceil_div(config.columns, 128)), source
    assert (machine.count("LDTM"), machine.count("UTCBAR")) == (config.columns // 2 // (warps - 3), 2), source
    assert machine.count(r"UTCATOMSWS\.AND") == 1, f"{source} does not free its tensor memory"
    assert (machine.count("[HIQ]MMA"), machine.count("(ATOMG|REDG?)"), machine.stack_bytes) == (0, 0, 0), source
    assert min(machine.count("ACQBULK"), machine.count("PREEXIT")) >= 1, f"{source} lacks dependent launch"
    assert (machine.count("UTMASTG") > 0) == (macros["OUTPUT"] != "f32" and macros["OUT_VECTOR"] == 8), source

    # A quarter of the register file holds each fourth warp. The kernel asserts that it keeps within SHARED_BYTES.
    assert 32 * machine.registers * ceil_div(warps * config.blocks_per_sm, 4) <= 16384, source
    assert (macros["SHARED_BYTES"] + 1024) * config.blocks_per_sm <= 228 * 1024

    if macros["PER_TOKEN"]:
        assert machine.count("LDGSTS") == 0, f"{source} loads scales in its main loop"
    for opcode in ("UBLKCP", "UTC.MMA", *(() if macros["PER_TOKEN"] else ("LDGSTS",))):
        (loop,) = machine.loops_with(opcode)
        clocks = sum(line.stall for line in loop)
        assert len(loop) <= clocks < tensor_clocks(config.columns), f"{source} issues {opcode} too slowly"


def check_all(sources):
    assert sources
    for source, machine in disassemble_all(sources).items():
        check_machine_code(source, machine)


@needs_compiler
@pytest.mark.parametrize("name", KINDS)
def test_every_config_keeps_ahead_of_the_tensor_cores_without_spilling(some, name):
    check_all([source_of(name, config) for config in some(CONFIGS, len(CONFIGS))])


@needs_compiler
@pytest.mark.parametrize(
    ("target", "name"), [("sm_103a", "blocks"), ("sm_103a", "mx"), ("sm_110a", "int8-rows"), ("sm_100f", "per-token")]
)
def test_the_other_chips_too(some, target, name):
    configs = CONFIGS if target == "sm_103a" else (CONFIGS[3], GATED)
    check_all([source_of(name, config, target) for config in some(configs, len(configs))])


@needs_compiler
def test_a_gate_does_not_spill(some):
    gates = {"blocks": True, "rows": True, "int8-blocks": True, "int8-rows": False, "mx": False, "per-token": False}
    sources = [source_of(name, activation=Activation(), codes_out=quantizes) for name, quantizes in gates.items()]
    check_all(some(sources[::-1], 6))


@needs_compiler
@pytest.mark.parametrize("scheme", [FP8_BLOCK, MXFP8, INT8_BLOCK], ids=lambda scheme: scheme.name)
def test_the_grouped_gemms_too(some, scheme):
    layout = ExpertsLayout("", scheme, 128, Grid(1536, 2048, scheme.block, 2), Grid(2048, 768, scheme.block))
    layer = sm100_experts(layout, ExpertsSignature(BF16, 8, 128, activation=Activation()), B200, 0)
    sources = list(dict.fromkeys(source for source in layer.sources() if source.name == "sm100_gemm"))
    check_all(some(sources, len(sources)))


@needs_compiler
@pytest.mark.parametrize("target", ["sm_103a", "sm_100f"])
def test_int8_is_left_to_mma_sync_only_where_the_compiler_refuses_it(target):
    assert not has_instruction(INT8_BLOCK, target)
    assert has_instruction(FP8_BLOCK, target)
    with pytest.raises(compiler.Error, match="i8"):
        compiler.build(source_of("int8-blocks", CONFIGS[0], target))


@needs_compiler
@needs_nvrtc("12.8")
def test_nvrtc_12_8_compiles_it(some):
    sources = [source_of(name, config) for name in KINDS for config in (CONFIGS[7], Config(128, 64), GATED)]
    for source, machine in disassemble_with("12.8", some(sources, 16)).items():
        check_machine_code(source, machine)


@needs_compiler
def test_the_twins_compile_for_hopper(monkeypatch):
    twins.compile_with_twins(monkeypatch)
    source = source_of("mx", CONFIGS[3], "sm_90")
    assert compiler.build(source).count(twins.POOL_MARK) == 1
    assert min(map(disassemble(source).count, ("HMMA", "IMMA"))) > 0


@pytest.mark.parametrize("k", [1024, 4096, 14336])
def test_four_fifths_of_a_b200_get_work_at_every_m(k):
    """The grid changes only where M passes a multiple of 16."""
    for n in (*range(2048, 8192, 640), 2304, 2560, 3584, 4096, 6144, 10240, 14336, 28672, 151936):
        layer = heuristics.Layer(n, k // 128, B200.sms, B200.dram_bytes)
        for m in (*range(1, 257, 16), *range(257, 2200, 64), 8192, 10**6):
            config = heuristics.config_for(m, layer)
            assert config.blocks(config.tiles(m, n), 148) >= 0.8 * 148, (m, n, config)


def test_many_tokens_take_the_widest_tile_and_few_the_narrowest():
    layer = heuristics.Layer(8192, 64, B200.sms, B200.dram_bytes)
    assert (heuristics.config_for(1, layer).block_m, heuristics.config_for(16384, layer)) == (16, GATED)
    assert [heuristics.gate_pays(m, layer) for m in (1, 128, 16384)] == [False, False, True]


@given(st.integers(1, 40000), st.integers(1, 40000), st.sampled_from([(128, 128), CHANNEL]), st.booleans())
def test_every_kernel_that_can_serve_is_compiled_at_load(n, k, block, invariant):
    layout = replace(KINDS["blocks"][0], n=n, k=k, block=block, batch_invariant=invariant)
    gemm = sm100_gemm(layout, PLAIN, B200, 0)
    sources = gemm.sources()
    for m in (1, 17, 32, 33, 100, 300, 5000):
        config = gemm.route_for(m).config_for(m)
        assert (
            Sm100Kernel(config, layout, PLAIN._replace(per_token=layout.token_block(m) == CHANNEL), B200, 0).source
            in sources
        )
        assert config.splits <= (1 if invariant else ceil_div(k, 128))
        assert not (invariant and config.swapped)


def test_the_self_check_reaches_every_config():
    gemm = sm100_gemm(KINDS["blocks"][0], PLAIN, B200, 0)
    assert {name for m in (13, 150) for name in gemm.variants(m)} == set(map(str, CONFIGS))
