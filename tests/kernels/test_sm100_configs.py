"""Each config of the `tcgen05` kernel, whatever the heuristics would pick."""

import pytest
import torch

import fp8linear as fl
from fp8linear import ops
from fp8linear.kernels.moe.chains import Prequantized
from fp8linear.kernels.moe.problem import Choices, ExpertsSignature
from fp8linear.kernels.problem import Signature
from fp8linear.kernels.sm100.configs import CONFIGS, FOR_EXPERTS, GATED, Config
from fp8linear.kernels.sm100.dense import sm100_gemm
from fp8linear.kernels.sm100.experts import sm100_experts
from fp8linear.ops.packed_experts import pack_experts
from fp8linear.paths import PATHS
from fp8linear.quant import reference
from fp8linear.quant.activation import Activation
from fp8linear.quant.schemes import CHANNEL, FLOAT_DTYPES

from ..support import twins
from ..support.chips import on_each_machine, use_path
from ..support.experts import BY_ROW, assert_layer, random_experts, random_routing
from ..support.oracle import Guarded, assert_product, uneven
from ..support.simulator import Simulator, needs_simulator

BF16, F16, F32 = FLOAT_DTYPES
BLOCKS, ROWS, MX = ("fp8-block", (128, 128)), ("fp8-block", (1, 128)), ("mxfp8", (1, 32))
BY_CHANNEL, INT8_BY_CHANNEL = ("fp8-block", CHANNEL), ("int8-rotated", CHANNEL)
WEIGHTS = [BLOCKS, ROWS, MX, BY_CHANNEL, ("int8-block", (128, 128)), INT8_BY_CHANNEL]


def named(value):
    return "-".join(map(str, value)).replace(" ", "") if isinstance(value, tuple) else None


def small_chip(index):
    """With two SMs, each block takes several tiles."""
    return PATHS["blackwell"].chip(index)._replace(sms=2)


def bound(weight, config, dtype):
    codes, scales, layout = ops.pack(weight)
    index = codes.device.index
    return (
        sm100_gemm(layout, Signature(dtype, dtype, dtype, codes_out=True), small_chip(index), index, config),
        codes,
        scales,
    )


def check_gemm(config, weight, m, dtype=BF16):
    (n, k), device = weight.shape, weight.device
    gemm, *packed = bound(weight, config, dtype)
    x, bias, guarded = (
        uneven(m, k, device, dtype),
        torch.randn(n, device=device).to(dtype),
        Guarded(m, n, dtype, device),
    )
    gemm.linear(x, *packed, bias, guarded.out)
    assert_product(guarded.out, x, weight, bias)
    guarded.assert_intact()


def weight_of(kind, n, k, device):
    return fl.quantize(uneven(n, k, device), kind[0], block=kind[1])


@on_each_machine
@pytest.mark.parametrize("kind", WEIGHTS, ids=named)
def test_every_config_on_ragged_edges(request, monkeypatch, device, kind):
    """Without --thorough, each kind of weight takes one config."""
    use_path(monkeypatch, device, "blackwell")
    turn, every = WEIGHTS.index(kind), device == "cuda" or request.config.getoption("--thorough")
    for i, config in enumerate(CONFIGS):
        if every or i == (request.config.option.sample + 5 * turn) % len(CONFIGS):
            extra, dtype = [(72, BF16), (8, F16), (77, BF16), (40, F32)][(i + turn) % 4]
            m = config.block_m + (22 if config.block_m > 16 or turn % 2 else 5)
            check_gemm(config, weight_of(kind, config.block_n + extra, 1101, device), m, dtype)


@on_each_machine
@pytest.mark.parametrize(("config", "start"), [(Config(128, 192), 32), (Config(32, 128, 2), 16)], ids=named)
def test_rows_that_share_their_scales_in_short_runs(monkeypatch, device, config, start):
    use_path(monkeypatch, device, "blackwell")
    weight = weight_of(BLOCKS, 400, 300, device).rows(start, 400)
    assert weight.run == start
    check_gemm(config, weight, 20)


@on_each_machine
@pytest.mark.parametrize("config", [Config(16, 128, 2), Config(128, 64)], ids=named)
def test_a_scale_for_each_row_meets_few_tokens_with_a_scale_for_each_k_block(monkeypatch, device, config):
    use_path(monkeypatch, device, "blackwell")
    check_gemm(config, weight_of(BY_CHANNEL, 136, 300, device), 9)


@on_each_machine
@pytest.mark.parametrize("kind", [BLOCKS, INT8_BY_CHANNEL], ids=named)
def test_swiglu_in_the_epilogue(monkeypatch, device, kind):
    """Against the same sums stored in FP32. A code may tip over, as the kernel's sigmoid is approximate."""
    use_path(monkeypatch, device, "blackwell")
    weight, x, bias = (
        weight_of(kind, 512, 200, device),
        uneven(170, 200, device),
        torch.randn(512, device=device).to(BF16),
    )
    gemm, *packed = bound(weight, GATED, BF16)
    result = gemm.swiglu(x, None, *packed, bias)
    product = x.new_empty((170, 512), dtype=F32)
    bound(weight, GATED, F32)[0].linear(x.float(), *packed, bias.float(), product)
    assert_product(product, x, weight, bias)
    exact = Activation()(*product.chunk(2, 1))
    if kind == BLOCKS:
        expected = reference.quantize_activations(exact, weight.scheme)
        torch.testing.assert_close(result.scales, expected.scales, rtol=1e-5, atol=0)
        steps = (result.codes.view(torch.uint8).int() - expected.codes.view(torch.uint8).int()).abs()
        assert steps.max() <= 1
        assert steps.sum() <= 1e-3 * steps.numel()
    else:
        torch.testing.assert_close(result.float(), exact, rtol=2**-7.9, atol=1e-6)


def check_experts(device, config, scheme, block, inner, start):
    """The groups end inside their tiles, and the busiest has two tiles."""
    packed = pack_experts(random_experts(3, 136, inner, device, scheme, block, start=start))
    m, index = config.block_m + 9, packed.up.codes.device.index
    x, (ids, weights) = uneven(m, 136, device), random_routing(m, 3, 2, device)
    ids[:, 0], ids[:, 1] = 1, 2 * (torch.arange(m, device=device) % 3 == 0)
    layer = sm100_experts(
        packed.layout, ExpertsSignature(BF16, 2, 3, activation=Activation()), small_chip(index), index
    ).forced(Prequantized(config, config))
    assert any(("QUANTIZES", "1") in source.defines for source in layer.sources()) == (config == GATED)
    out = torch.full_like(x, float("nan"))
    layer.run(x, Choices(ids, weights, None), packed.up, packed.down, out)
    assert_layer(out, x, ids, weights, packed, Activation())


EXPERTS = [
    (GATED, "fp8-block", None, 256, 0),
    (GATED, "mxfp8", None, 128, 0),
    (GATED, "int8-block", BY_ROW, 128, 0),
    (FOR_EXPERTS[0], "fp8-block", None, 160, 48),
    (FOR_EXPERTS[1], "mxfp8", None, 96, 0),
    (FOR_EXPERTS[2], "int8-rotated", None, 128, 0),
    (FOR_EXPERTS[3], "fp8-block", BY_ROW, 72, 0),
]


@on_each_machine
def test_experts(monkeypatch, sample, device):
    use_path(monkeypatch, device, "blackwell")
    for case in sample(EXPERTS) if device == "cpu" else EXPERTS:
        check_experts(device, *case)


@needs_simulator
@pytest.mark.parametrize(("capability", "kernel"), [((10, 0), "sm100_gemm"), ((10, 3), "mma_gemm")])
def test_int8_takes_the_kernel_that_the_chip_has(monkeypatch, capability, kernel):
    Simulator(monkeypatch, capability)
    path, cpu = PATHS["blackwell"], torch.device("cpu")
    dense = ops.pack(weight_of(INT8_BY_CHANNEL, 8, 128, cpu)).layout
    experts = pack_experts(random_experts(2, 128, 128, cpu, "int8-rotated")).layout
    layers = path.bind(dense, Signature(BF16, BF16), cpu), path.experts(experts).bind(ExpertsSignature(BF16, 1, 2), cpu)
    for layer in layers:
        assert {source.name for source in layer.sources() if source.name.endswith("gemm")} == {kernel}


BREAKAGES = [
    (BLOCKS, "producers.cuh", "shared.empty[pipe.stage].wait(pipe.phase ^ 1);\n        full", "full"),
    (BLOCKS, "producers.cuh", "shared.empty[pipe.stage].wait(pipe.phase ^ 1);\n      tokens", "tokens"),
    (BLOCKS, "mainloop.cuh", "shared.drained[buffer.stage].wait(buffer.phase ^ 1);", ""),
    (BLOCKS, "mainloop.cuh", "shared.summed[buffer.stage].wait(buffer.phase);", ""),
    (BLOCKS, "mainloop.cuh", "wait_for_tensor_load(sums);", ""),
    (BLOCKS, "epilogue.cuh", "wait_for_stores<BOXES - 1>();", ""),
    (BLOCKS, "gemm.cu", "if (warp == MMA_WARP) free_tensor_memory(tensor_memory, OWN_COLUMNS);", ""),
    (BLOCKS, "gemm.cu", "sync_tensor_warps();\n  if constexpr", "if constexpr"),
    (MX, "producers.cuh", "cp_async_arrive(shared.full[pipe.stage]);", "shared.full[pipe.stage].arrive();"),
    (MX, "mainloop.cuh", "describe_scaled_mma(COLUMNS, step)", "describe_scaled_mma(COLUMNS, 0)"),
    (WEIGHTS[4], "mainloop.cuh", "describe_integer_mma(COLUMNS)", "describe_mma(COLUMNS)"),
]


@needs_simulator
def test_the_twins_notice_a_broken_kernel(sample):
    for kind, name, right, wrong in sample(BREAKAGES):
        text = twins.FILES[f"sm100/{name}"].decode()
        assert text.count(right) == 1
        with pytest.MonkeyPatch.context() as patch:
            Simulator(patch, (10, 0), files=twins.FILES | {f"sm100/{name}": text.replace(right, wrong).encode()})
            with pytest.raises((AssertionError, fl.Error), match=r"elements are wrong|sm100_gemm: "):
                check_gemm(GATED, weight_of(kind, 264, 1280, "cpu"), 150)
