"""Low-rank adapters, against FP64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fp8linear as fl
from fp8linear import ops
from fp8linear.kernels.lora import Plan, Shape, sources_for
from fp8linear.ops import lora

from ..support import twins
from ..support.adapters import assert_adapted, assigned, random_adapters
from ..support.sass import disassemble_all, needs_compiler
from ..support.simulator import Simulator, needs_simulator

BF16, F16 = torch.bfloat16, torch.float16
BUSY = torch.tensor([False])


@pytest.fixture(params=[pytest.param("cuda:0", marks=pytest.mark.gpu), pytest.param("cpu", marks=needs_simulator)])
def device(request, monkeypatch):
    if request.param == "cpu":
        Simulator(monkeypatch, (9, 0))
    return torch.device(request.param)


def check(device, dtype, shape, choices, plan=None):
    x, before = (torch.randn(len(choices), width).to(device, dtype) for width in (shape.k, sum(shape.widths)))
    count = max(choices) + 2
    adapters, assignment = random_adapters(shape, dtype, device, count), assigned(choices, count, device)
    out = lora.bind(device, dtype, shape)(x, adapters, assignment, before.clone, plan)
    assert_adapted(out, before, x, adapters, choices)


def eights(most):
    return st.integers(1, most // 8).map(lambda count: 8 * count)


@settings(max_examples=12)
@given(
    k=eights(1000),
    widths=st.tuples(eights(600), eights(64), eights(300)),
    choices=st.lists(st.integers(-1, 2), min_size=1, max_size=100),
    plan=st.builds(Plan, st.sampled_from([128, 384, 1024]), st.sampled_from([256, 512])),
)
def test_each_token_gets_its_own_adapter(device, k, widths, choices, plan):
    check(device, BF16, Shape(k, widths, 16), choices, plan)


@pytest.mark.parametrize(("dtype", "rank", "parts"), [(F16, 8, 1), (BF16, 8, 7), (F16, 32, 2), (BF16, 320, 1)])
def test_other_ranks_and_types(device, dtype, rank, parts):
    check(device, dtype, Shape(2184, (40,) * parts, rank), [1, -1, 0] + 33 * [1])


def test_the_grid_has_room_for_the_worst_assignment(device):
    """More groups than a warp has lanes, of which each ends in a tile of one token."""
    check(device, BF16, Shape(136, (24, 8, 8), 16), [*range(40), *32 * [35]])


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 77, 700, 5000])
@pytest.mark.parametrize("rank", [16, 64, 512])
def test_layers_of_a_real_size(m, rank):
    choices = [*torch.randint(-1, 3, (m - 1,)).tolist(), 2]
    check(torch.device("cuda:0"), BF16, Shape(5120, (8192, 1024, 1024), rank), choices)


def layer_on(device, shape):
    weight = fl.quantize(torch.randn(sum(shape.widths), shape.k, device=device), "fp8-block")
    codes, scales, layout = ops.pack(weight)
    return codes, scales, torch.randn(layout.n).to(device, BF16), layout.key


SHAPE = Shape(256, (128, 64, 64), 16)


def test_the_operator_adds_to_the_layer_for_any_shape_and_stride(device):
    weight, adapters, choices = layer_on(device, SHAPE), random_adapters(SHAPE, BF16, device), [1, 1, -1, 0, 1, 0]
    x = torch.randn(2, 3, 264).to(device, BF16)[..., 1:257]
    plain, operands = torch.ops.fp8linear.linear(x, *weight), (*weight, *adapters, *assigned(choices, 2, device))
    out = torch.ops.fp8linear.lora_linear(x, *operands, BUSY)
    assert_adapted(out.flatten(0, 1), plain.flatten(0, 1), x.flatten(0, 1), adapters, choices)
    assert torch.equal(torch.ops.fp8linear.lora_linear(x, *operands, BUSY), out)
    assert torch.equal(torch.ops.fp8linear.lora_linear(x, *operands, ~BUSY), plain)
    assert torch.ops.fp8linear.lora_linear(x[:0], *operands, BUSY).shape == (0, 3, 256)


def test_a_token_that_is_not_finite_spoils_no_other(device):
    """The first token also stands in for those that a tile lacks."""
    x, before = (torch.randn(5, 256).to(device, BF16) for _ in range(2))
    adapters, choices = random_adapters(SHAPE, BF16, device), [0, 0, 1, 1, -1]
    x[0], x[2] = torch.nan, torch.inf
    out = lora.bind(device, BF16, SHAPE)(x, adapters, assigned(choices, 2, device), before.clone)
    assert_adapted(out[[1, 3, 4]], before[[1, 3, 4]], x[[1, 3, 4]], adapters, [0, 1, -1])


def test_an_assignment_may_cover_fewer_tokens_than_a_padded_batch_has(device):
    x, before = (torch.randn(40, 256).to(device, BF16) for _ in range(2))
    adapters, short = random_adapters(SHAPE, BF16, device), assigned([1, 0, 1], 2, device)
    assignment = short._replace(order=torch.nn.functional.pad(short.order, (0, 37), value=10**9))
    out = lora.bind(device, BF16, SHAPE)(x, adapters, assignment, before.clone)
    assert_adapted(out, before, x, adapters, [1, 0, 1] + 37 * [-1])


@pytest.mark.gpu
@pytest.mark.parametrize("m", [3, 200])
def test_a_graph_follows_the_assignment_and_the_adapters(m):
    """Two layers in a row, so that each kernel starts while the one before it still runs."""
    device, shape = torch.device("cuda:0"), Shape(2048, (1024, 1024), 16)
    weight, adapters = layer_on(device, shape), random_adapters(shape, BF16, device, 3)
    x, assignment = torch.randn(m, 2048).to(device, BF16), assigned(m * [0], 3, device)

    def twice():
        first = torch.ops.fp8linear.lora_linear(x, *weight, *adapters, *assignment, BUSY)
        return first, torch.ops.fp8linear.lora_linear(first, *weight, *adapters, *assignment, BUSY)

    twice()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        first, second = twice()
    for choices in (*torch.randint(-1, 3, (20, m)).tolist(), m * [-1]):
        fresh = random_adapters(shape, BF16, device, 3)
        torch._foreach_copy_([*adapters.a, *adapters.b], [*fresh.a, *fresh.b])
        torch._foreach_copy_(assignment, assigned(choices, 3, device))
        graph.replay()
        for tokens, out in ((x, first), (first, second)):
            assert_adapted(out, torch.ops.fp8linear.linear(tokens, *weight), tokens, adapters, choices)


def ones(*size, dtype=BF16):
    return torch.ones(size, dtype=dtype)


@needs_simulator
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": [ones(2, 1, 16, 256, dtype=F16)] * 3}, "in one 16-bit type"),
        ({"a": [ones(2, 1, 16, 256)]}, "a has 1 tensors and b 3"),
        ({"a": [ones(2, 1, 16, 128)] * 3}, "pass stacks of rank × 256"),
        ({"b": [ones(2, 1, 64, 16)] * 3}, "with 256 columns in all"),
        ({"a": [ones(2, 1, 256)], "b": [ones(2, 256, 1)]}, "pad each matrix to multiples of 8"),
        ({"starts": ones(3, dtype=torch.int32)}, "the first longer by one"),
        ({"order": ones(1, dtype=torch.int32)}, "an int32 for each token"),
        ({"x": ones(2, 128)}, "its last dimension must be 256"),
    ],
)
def test_bad_operands_are_named(monkeypatch, change, message):
    Simulator(monkeypatch, (9, 0))
    given = dict(zip(("codes", "scales", "bias", "layout"), layer_on("cpu", SHAPE), strict=True))
    given |= random_adapters(SHAPE, BF16, "cpu")._asdict() | assigned([0, 1], 2, "cpu")._asdict()
    with pytest.raises(fl.Error, match=message):
        torch.ops.fp8linear.lora_linear(**given | {"x": ones(2, 256), "is_idle": BUSY} | change)


def test_the_self_check_passes(monkeypatch, device):
    key = layer_on(device, SHAPE)[-1]
    monkeypatch.setenv("FP8LINEAR_SELF_CHECK", "full")
    assert lora.prepare(key, BF16, device, random_adapters(SHAPE, BF16, device))
    assert not lora.prepare(key, BF16, device, random_adapters(SHAPE._replace(rank=1), BF16, device))


@needs_simulator
def test_the_self_check_notices_a_broken_kernel(monkeypatch):
    name, device = "lora/expand.cu", torch.device("cpu")
    broken = twins.FILES[name].replace(b"WORDS] += sums", b"WORDS] = sums")
    Simulator(monkeypatch, (9, 0), files={**twins.FILES, name: broken})
    key = layer_on(device, SHAPE)[-1]
    monkeypatch.setenv("FP8LINEAR_SELF_CHECK", "full")
    with pytest.warns(fl.SlowPathWarning, match="rank 16 on a layer of N=256, K=256 stays with the engine"):
        assert not lora.prepare(key, BF16, device, random_adapters(SHAPE, BF16, device))


@needs_compiler
def test_the_kernels_do_not_spill():
    forms = (8, 1), (16, 2), (16, 3), (64, 3), (512, 1)
    for source, machine in disassemble_all(
        each for form in forms for each in sources_for("sm_90", BF16, *form)
    ).items():
        assert machine.stack_bytes == 0, source
        assert machine.count(r"HMMA\S*") > 0
