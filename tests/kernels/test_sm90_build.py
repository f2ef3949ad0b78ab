"""What can be known of the Hopper path without a GPU: its machine code, its packing and its plans."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fp8linear as fl
from fp8linear.cuda.targets import Target
from fp8linear.kernels.layout import Layout
from fp8linear.kernels.problem import Signature
from fp8linear.kernels.quantizer import Quantizer
from fp8linear.kernels.sm90 import cost, heuristics, weight_scales
from fp8linear.kernels.sm90.configs import (
    CONFIGS,
    QUANTIZING_CONFIGS,
    SWIGLU_CONFIGS,
    Decode,
    Operands,
    Prefill,
    Swapped,
)
from fp8linear.kernels.sm90.dense import sm90_gemm
from fp8linear.kernels.sm90.kernel import TARGET, can_load_by_tma, kernel_of
from fp8linear.paths import PATHS
from fp8linear.quant.schemes import CHANNEL, FLOAT_DTYPES, FP8_BLOCK, INT8_BLOCK, INT8_ROTATED, MXFP8

from ..support.chips import describe_card
from ..support.oracle import FP8, assert_same, uneven
from ..support.sass import assert_no_spills, disassemble_all, needs_compiler

BF16, F16, F32 = FLOAT_DTYPES
LARGEST = (
    Decode(16, 2, 2),
    Decode(16, 2, 4, 8),
    Decode(24, 2, 2, 6),
    Prefill(2, 128, 2),
    Prefill(2, 192, 2),
    Prefill(2, 256, 2),
    Prefill(2, 160, 2, 2),
    Prefill(3, 128, 2),
    Prefill(2, 256, 2, quantizes=True),
)
UNSWAPPED = [config for config in CONFIGS if not isinstance(config, Swapped)]  # test_sm90_swapped.py has the others
OPERANDS = st.builds(Operands, *5 * [st.booleans()], norms=st.just(False), widened=st.just(False))


def layout(scheme=FP8_BLOCK, rows=128, n=4096, k=4096):
    return Layout("hopper", scheme, n, k, (rows, 128))


BY_ROW = replace(layout(), block=CHANNEL)


@needs_compiler
@pytest.mark.parametrize(
    ("configs", "layout", "signature"),
    [
        pytest.param(UNSWAPPED, layout(), Signature(BF16, BF16), id="every config"),
        pytest.param(LARGEST, layout(rows=1), Signature(BF16, BF16), id="scales of rows"),
        pytest.param(LARGEST, replace(layout(rows=1), run=16), Signature(BF16, BF16), id="cut blocks"),
        pytest.param(LARGEST, BY_ROW, Signature(BF16, BF16, BF16), id="a scale a row"),
        pytest.param(LARGEST, BY_ROW, Signature(BF16, BF16, BF16, per_token=True), id="a scale a row and a token"),
        pytest.param(LARGEST, layout(MXFP8), Signature(BF16, BF16, BF16), id="factors of rows, and bias"),
        pytest.param(LARGEST, layout(INT8_BLOCK), Signature(BF16, BF16), id="int8"),
        pytest.param(LARGEST, layout(), Signature(F16, F16, F16), id="fp16 and bias"),
        pytest.param(LARGEST, layout(), Signature(F32, F32, F32), id="fp32 and bias"),
        pytest.param(LARGEST, layout(n=333, k=77), Signature(BF16, BF16), id="ragged"),
        pytest.param(LARGEST, layout(), Signature(FP8, F32, None, True), id="codes, accumulating"),
    ],
)
def test_gemms_use_wgmma_without_spilling(sample, configs, layout, signature):
    configs = [config for config in configs if config in (*LARGEST, *sample(UNSWAPPED))]  # the largest spill first
    if not can_load_by_tma(layout, signature) or signature.per_token:
        configs = [config for config in configs if config not in QUANTIZING_CONFIGS]
    machines = disassemble_all([kernel_of(config, layout, signature, 0).source for config in configs]).values()
    opcode = r"IGMMA\S*S8\.S8" if layout.scheme == INT8_BLOCK else r"QGMMA\S*E4M3\.E4M3"
    for config, machine in zip(configs, machines, strict=True):
        batch = (
            1
            if isinstance(config, Decode)
            else int(dict(kernel_of(config, layout, signature, 0).source.defines)["BATCH"])
        )
        waits = 1 if isinstance(config, Decode) else config.passes + batch * (batch > 1)
        wgmmas = config.wgmmas if isinstance(config, Decode) else waits
        if signature.per_token and isinstance(config, Prefill):
            wgmmas = waits = 2
        assert machine.count(opcode) == 4 * wgmmas, config
        assert machine.count(r"WARPGROUP\.DEPBAR") == waits, f"the compiler serialised the wgmmas of {config}"
        assert machine.count("UBLKCP") > 0, config
        assert machine.count("(ATOMG?|REDG?)") == 0, config
        assert machine.stack_bytes == 0, config
        assert machine.registers * config.threads <= 65536, config


@needs_compiler
def test_the_quantizer_loads_vectors_without_spilling():
    sources = [
        Quantizer(Target(TARGET, 0), dtype, code, 4096, 0, code == torch.int8, fused=fused).source
        for dtype, fused in [(BF16, None), (F16, None), (F32, None), (BF16, "gate"), (F16, "norm")]
        for code in (FP8, torch.int8)
    ]
    for source, machine in disassemble_all(sources).items():
        assert machine.count(r"LDG\.E\.128") == machine.count("LDG") > 0, source
        assert machine.stack_bytes == 0, source


@needs_compiler
def test_the_quantizer_of_whole_tokens_does_not_spill():
    widest = {None: 32768, "gate": 32768, "norm": 16384}
    assert_no_spills(
        Quantizer(Target(TARGET, 0), BF16, torch.int8, k, 0, True, fused=fused, per_token=True).source
        for fused, k in widest.items()
    )


@needs_compiler
@pytest.mark.parametrize("layout", [layout(), BY_ROW], ids=["blocks", "by row"])
def test_swiglu_in_the_epilogue_does_not_spill(monkeypatch, sample, layout):
    describe_card(monkeypatch, (9, 0), 132)
    configs = {
        Decode(24, 2, 2, 6),
        Prefill(2, 256, 2),
        Prefill(3, 128, 2),
        Prefill(1, 256),
        *sample(SWIGLU_CONFIGS)[::4],
    }
    gemms = [sm90_gemm(layout, Signature(BF16, BF16, codes_out=True), 0, config).with_swiglu for config in configs]
    assert_no_spills(source for gemm in gemms for source in gemm.sources())


@needs_compiler
@pytest.mark.parametrize("scheme", [FP8_BLOCK, INT8_ROTATED], ids=["fp8", "rotated"])
def test_the_norm_inside_the_decode_kernel_does_not_spill(monkeypatch, scheme):
    describe_card(monkeypatch, (9, 0), 132)
    gemm = sm90_gemm(replace(BY_ROW, scheme=scheme), Signature(BF16, BF16, BF16, fused="norm"), 0, Decode(8, 2, 4))
    gemm = gemm if scheme.rotated else gemm.with_swiglu
    assert dict(gemm.sources()[0].defines)["NORMS"] == "1"
    assert_no_spills(gemm.sources()[:1])


@given(st.sampled_from(FP8_BLOCK.blocks), st.integers(1, 300), st.integers(1, 400), st.integers(0, 127))
def test_packing_has_an_exact_inverse(block, n, k, offset):
    weight = fl.quantize(uneven(n, k, "cpu"), "fp8-block", block=block, offset=offset)
    codes, scales = PATHS["hopper"].pack(weight)
    assert_same(PATHS["hopper"].unpack(Layout("hopper", FP8_BLOCK, n, k, block, weight.offset), codes, scales), weight)
    assert codes.count_nonzero() == weight.codes.view(torch.uint8).count_nonzero()  # all padding is zero
    assert codes.numel() < n * (offset + k + 16)


@given(st.integers(1, 7), st.integers(1, 400))
def test_cut_blocks_keep_one_scale_for_each_run(sixteens, n):
    weight = fl.quantize(uneven(512, 300, "cpu"), "fp8-block").rows(16 * sixteens, 16 * sixteens + n)
    codes, scales = PATHS["hopper"].pack(weight)
    assert scales.shape == (3, weight_scales.stride(n, 16))
    assert_same(PATHS["hopper"].unpack(replace(layout(rows=1, n=n, k=300), run=weight.run), codes, scales), weight)


@given(st.integers(1, 200_000), st.integers(1, 256), st.sampled_from([60, 78, 114, 132]), st.booleans(), OPERANDS)
def test_a_few_configs_serve_every_batch(n, k_blocks, sms, invariant, operands):
    layer = heuristics.Layer(n, k_blocks, sms, invariant, operands)
    configs = heuristics.configs_for(layer)
    assert len(configs) < len(CONFIGS) / 2
    assert all(config.splits <= (1 if invariant else k_blocks) for config in configs)
    kinds = (Prefill, Swapped) if operands.row_scales or operands.unscaled else Prefill
    assert isinstance(heuristics.config_for(1_000_000, layer), kinds)


def test_a_narrow_layer_splits_k_to_use_the_card():
    config = heuristics.config_for(1, heuristics.Layer(1024, 64, 132))
    assert config.clusters(1, 1024) * config.splits >= 64


@given(st.integers(1, 30_000), st.integers(1, 128), st.integers(65, 8192))
def test_those_few_are_nearly_as_good_as_all(n, k_blocks, m):
    def time(config):
        return cost.microseconds(config, m, n, k_blocks, 132, Operands())

    best = min(time(config) for config in CONFIGS if isinstance(config, Prefill) and config.splits <= k_blocks)
    assert time(heuristics.config_for(m, heuristics.Layer(n, k_blocks, 132))) <= 1.04 * best


@pytest.mark.parametrize("operands", [Operands(), Operands(int8=True), Operands(True, True, True)], ids=str)
@pytest.mark.parametrize("k_blocks", [32, 96])
def test_a_long_run_takes_the_widest_tile_that_fills_its_waves(operands, k_blocks):
    """Half as wide a tile fills them too, but on an H100 takes about an eighth longer with INT8."""
    assert heuristics.config_for(4096, heuristics.Layer(4096, k_blocks, 132, operands=operands)).tile == (128, 256)
