"""The `mma.sync` kernel's loops, split-K and SwiGLU epilogue in each config, against FP64."""

from dataclasses import replace
from itertools import permutations

import pytest
import torch
from torch.nn.functional import silu

import fp8linear as fl
from fp8linear import ops
from fp8linear.cuda import compiler
from fp8linear.kernels.mma.configs import Chip, Config
from fp8linear.kernels.mma.dense import mma_gemm
from fp8linear.kernels.mma.experts import mma_experts
from fp8linear.kernels.moe.problem import Choices, ExpertsSignature
from fp8linear.kernels.problem import Signature
from fp8linear.ops.packed_experts import pack_experts
from fp8linear.paths import PATHS
from fp8linear.quant.activation import Activation
from fp8linear.quant.schemes import CHANNEL, INT8_ROTATED, WIDEST_TOKEN

from ..support.chips import on_each_machine, use_path
from ..support.experts import assert_layer, random_experts, random_routing
from ..support.oracle import Guarded, assert_product, uneven
from ..support.simulator import CHIPS, Simulator, needs_simulator

BF16, F32 = torch.bfloat16, torch.float32
PLAIN = Signature(BF16, BF16, BF16)
SLICED = Config(2, 2, 1, 1, 4, 2, eager=True)


@pytest.fixture
def bound(monkeypatch, device):
    """Makes a random layer on a path, and returns its weight, its packed tensors and its GEMM."""

    def bind(path, scheme, block, n, k, signature=PLAIN):
        use_path(monkeypatch, device, path)
        weight = fl.quantize(uneven(n, k, device), scheme, block=block)
        codes, scales, layout = ops.pack(weight)
        return weight, (codes, scales), PATHS[path].bind(layout, signature, codes.device)

    return bind


@pytest.fixture
def each_of(request, device):
    """Yields a GEMM forced to each config. The simulator takes one of them, unless the run is thorough."""

    def gemms(gemm, configs):
        everything = device == "cuda" or request.config.getoption("--thorough")
        forced = [
            gemm.forced(config)
            for config in (configs if everything else [configs[request.config.option.sample % len(configs)]])
        ]
        if device == "cuda":
            compiler.build_all(source for each in forced for source in each.sources())
        assert forced
        return forced

    return gemms


@pytest.mark.parametrize(
    ("path", "scheme", "m"),
    [
        ("ampere", "int8-block", 140),
        ("ampere", "int8-rotated", 9),
        ("ada", "fp8-block", 70),
        ("weight-only", "fp8-block", 9),
    ],
)
@on_each_machine
def test_a_scale_a_row(device, bound, each_of, path, scheme, m):
    """Some tiles and K blocks are whole, and the last of each is not."""
    n, k = 264, 600
    weight, packed, gemm = bound(path, scheme, "channel", n, k)
    assert packed[1].numel() <= n + 256
    assert_each_config(each_of, gemm, weight, packed, m, device)


def assert_each_config(each_of, gemm, weight, packed, m, device):
    n, k = weight.shape
    x, bias = uneven(m, k, device), uneven(1, n, device)[0]
    for forced in each_of(gemm, sorted(gemm.route_for(m).planner.allowed, key=lambda config: config.block_m)):
        guarded = Guarded(m, n, BF16, device)
        forced.linear(x, *packed, bias, guarded.out)
        assert_product(guarded.out, x, weight, bias)
        guarded.assert_intact()


def with_slow_int8(index):
    """This card, with the rates that are reported of the B300."""
    return Chip.of(index)._replace(int8_clocks=64, bf16_clocks=8)


def widens(layer):
    return {dict(source.defines)["WIDENED"] for source in layer.sources() if source.name == "mma_gemm"} == {"1"}


@pytest.mark.parametrize(("block", "m"), [("channel", 70), ((1, 128), 20)])
@on_each_machine
def test_a_card_with_slow_int8_multiplies_the_same_codes_in_16_bits(monkeypatch, device, each_of, block, m):
    use_path(monkeypatch, device, "ampere")
    weight = fl.quantize(uneven(264, 600, device), "int8-rotated", block=block)
    codes, scales, layout = ops.pack(weight)
    gemm = mma_gemm(layout, PLAIN, False, with_slow_int8(codes.device.index), codes.device.index)
    assert widens(gemm)
    assert_each_config(each_of, gemm, weight, (codes, scales), m, device)


@on_each_machine
def test_so_do_its_experts(monkeypatch, device):
    use_path(monkeypatch, device, "ampere")
    packed, x = pack_experts(random_experts(3, 136, 128, device, "int8-rotated")), uneven(21, 136, device)
    (ids, weights), out, index = random_routing(21, 3, 2, device), torch.full_like(x, float("nan")), x.device.index
    signature = ExpertsSignature(BF16, 2, 3, activation=Activation())
    layer = mma_experts(packed.layout, signature, INT8_ROTATED, with_slow_int8(index), index)
    assert widens(layer)
    layer.run(x, Choices(ids, weights, None), packed.up, packed.down, out)
    assert_layer(out, x, ids, weights, packed, Activation())


@on_each_machine
def test_the_longest_integer_sums_do_not_overflow(monkeypatch, device):
    use_path(monkeypatch, device, "ampere")
    codes = torch.full((1, WIDEST_TOKEN), -128, dtype=torch.int8, device=device)
    row = fl.Quantized(codes, torch.ones(1, 1, device=device), CHANNEL)
    assert fl.matmul(row, row, out_dtype=F32).item() == 128**2 * WIDEST_TOKEN


@pytest.mark.parametrize(
    ("path", "scheme", "block", "m"),
    [
        ("ampere", "int8-block", "channel", 40),
        ("ada", "fp8-block", (1, 128), 3),
        ("weight-only", "mxfp8", None, 19),
    ],
)
@on_each_machine
def test_split_k(device, bound, each_of, path, scheme, block, m):
    """Six splits are more than are awaited at once, and leave some slices with no K block."""
    n, k = 72, 2600
    weight, packed, gemm = bound(path, scheme, block, n, k, Signature(BF16, F32, BF16, accumulate=True))
    bias, configs = uneven(1, n, device)[0], [each for each in gemm.route_for(m).planner.allowed if each.slices > 1]
    for forced in each_of(gemm, [replace(config, splits=splits) for splits in (2, 6) for config in configs[::-1]]):
        for _ in range(2):  # the second call gets the first one's workspace, with its old sums
            x, start, guarded = uneven(m, k, device), uneven(m, n, device, F32), Guarded(m, n, F32, device)
            forced.linear(x, *packed, bias, guarded.out.copy_(start))
            assert_product(guarded.out, x, weight, bias, start)
            guarded.assert_intact()


@on_each_machine
def test_split_k_leaves_no_message_in_its_workspace(monkeypatch, device, bound):
    _, packed, gemm = bound("weight-only", "fp8-block", None, 40, 1024)
    workspaces, x = [], uneven(3, 1024, device)

    def new_zeros(tensor, size):
        workspaces.append(tensor.new_zeros(size))
        return workspaces[-1]

    monkeypatch.setattr(torch.Tensor, "new_empty", new_zeros)
    gemm.forced(replace(SLICED, splits=2)).linear(x, *packed, x[0, :40], x.new_zeros(3, 40))
    (workspace,) = workspaces
    assert not workspace.any()


@needs_simulator
@pytest.mark.parametrize("splits", [2, 3, 8])
def test_split_k_gives_the_same_bits_on_one_sm_in_any_order_of_blocks(monkeypatch, splits):
    """The workspace starts below or above the tag, and each call gets it as the last one left it, as a replay does."""
    simulator, k = Simulator(monkeypatch, CHIPS["weight-only"], sms=1), 512 * splits
    weight, bias = fl.quantize(uneven(24, k, "cpu"), "fp8-block"), uneven(1, 24, "cpu")[0]
    codes, scales, layout = ops.pack(weight, path="weight-only")
    gemm = PATHS["weight-only"].bind(layout, Signature(BF16, F32, BF16), codes.device)
    gemm, inputs = gemm.forced(replace(SLICED, splits=splits)), uneven(6, k, "cpu").view(2, 3, k)
    rotations = [[(first - i) % splits for i in range(splits)] for first in range(splits)]
    orders = [range(splits), *(permutations(range(splits)) if splits <= 3 else rotations)]
    workspace, results = torch.empty(2**16, dtype=torch.uint8), torch.empty(2, len(orders), 2, 3, 24)
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda _, size: workspace[:size])
    for byte, by_order in zip((0, 255), results, strict=True):
        for order, outputs in zip(orders, by_order, strict=True):
            simulator.order = lambda _, order=order: order
            workspace.fill_(byte)
            for x, out in zip(inputs, outputs, strict=True):
                gemm.linear(x, codes, scales, bias, out.fill_(torch.nan))
            assert set(workspace.unique().tolist()) == {0, byte}
    assert_product(results[0, 0].flatten(0, 1), inputs.flatten(0, 1), weight, bias, path="weight-only")
    assert (results == results[0, 0]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_split_k_in_graphs_on_several_streams(device, bound):
    _, packed, gemm = bound("ampere", "int8-block", None, 1024, 8192, Signature(BF16, BF16))
    gemm, inputs = gemm.forced(replace(SLICED, splits=4)), uneven(3 * 8 * 5, 8192, device).view(3, 8, 5, 8192)

    def run(tokens, outputs):
        for x, out in zip(tokens, outputs, strict=True):
            gemm.linear(x, *packed, None, out)

    results, expected = inputs.new_zeros(2, 3, 8, 5, 1024)
    graphs = [(torch.cuda.CUDAGraph(), torch.cuda.Stream()) for _ in inputs]
    run(inputs[0], results[0])
    for (graph, _), tokens, outputs in zip(graphs, inputs, results, strict=True):
        with torch.cuda.graph(graph):
            run(tokens, outputs)
    for _ in range(30):
        run(inputs.normal_().flatten(0, 1), expected.flatten(0, 1))
        torch.cuda.synchronize()
        for graph, stream in graphs:
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        assert torch.equal(results, expected)


@pytest.mark.parametrize(
    ("path", "scheme", "block", "m"),
    [
        ("ampere", "int8-rotated", "channel", 130),
        ("ada", "fp8-block", (128, 128), 5),
        ("weight-only", "int8-block", (1, 128), 20),
        ("blackwell-rtx", "mxfp8", None, 20),
    ],
)
@on_each_machine
def test_swiglu_in_the_epilogue(device, bound, each_of, path, scheme, block, m):
    n, k = 512, 424
    weight, packed, gemm = bound(path, scheme, block, n, k)
    x, bias = uneven(m, k, device), uneven(1, n, device)[0]
    product = fl.matmul(x, weight, bias=bias, out_dtype=F32)
    assert_product(product, x, weight, bias)
    gate, up = product.double().chunk(2, dim=1)
    exact, doubt = silu(gate) * up, 2.0**-18 * product.abs().max()  # configs add their sums in different orders
    configs = gemm.with_swiglu.route_for(m).planner.allowed
    for forced in each_of(gemm, [*configs, replace(SLICED, splits=2)]):
        error = (forced.swiglu(x, None, *packed, bias) - exact).abs()
        assert (error <= 2.0**-8 * exact.abs() + doubt * (gate.abs() + up.abs() + 1)).all()


@on_each_machine
def test_swiglu_is_declined_where_the_halves_share_a_block(device, bound):
    _, packed, gemm = bound("ada", "fp8-block", None, 384, 128)
    assert gemm.swiglu(uneven(3, 128, device), None, *packed, None) is None
