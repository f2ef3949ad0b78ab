"""The operators of a layer of experts, on every path, against FP64."""

import pytest
import torch

import fp8linear as fl
from fp8linear.ops import moe
from fp8linear.ops.packed_experts import pack_bias, pack_experts, unpack_experts
from fp8linear.quant.activation import Activation

from ..support.experts import BY_ROW, BY_TENSOR, Oracle, assert_layer, random_experts, random_routing
from ..support.oracle import Guarded, uneven

BF16, SILU = torch.bfloat16, Activation()
slow = pytest.mark.slow_to_simulate

KINDS = [
    pytest.param({}, id="blocks"),
    pytest.param({"inner": 192, "start": 192}, id="a shard that starts inside a block", marks=slow),
    pytest.param({"inner": 96, "start": 96}, id="a shard with two short blocks", marks=slow),
    pytest.param({"inner": 299, "start": 57}, id="a shard off every boundary", marks=slow),
    pytest.param({"hidden": 77, "inner": 139}, id="odd sizes", marks=slow),
    pytest.param({"block": (1, 128)}, id="1x128", marks=slow),
    pytest.param({"block": BY_ROW}, id="by row", marks=slow),
    pytest.param({"block": BY_TENSOR, "inner": 200}, id="by tensor", marks=slow),
    pytest.param({"interleaved": True}, id="interleaved", marks=slow),
    pytest.param({"gated": False}, id="no gate", marks=slow),
    pytest.param({"scheme": "int8-block"}, id="int8", marks=slow),
    pytest.param({"scheme": "int8-block", "block": BY_ROW}, id="int8 by row", marks=slow),
    pytest.param({"scheme": "int8-rotated", "hidden": 203, "inner": 171}, id="rotated", marks=slow),
    pytest.param({"scheme": "int8-rotated", "inner": 192, "start": 192}, id="a rotated shard", marks=slow),
    pytest.param({"scheme": "int8-rotated", "block": BY_ROW}, id="rotated by row", marks=slow),
    pytest.param({"scheme": "mxfp8"}, id="mxfp8", marks=slow),
    pytest.param({"scheme": "mxfp8", "inner": 48, "start": 48}, id="an mxfp8 shard", marks=slow),
]


def experts(device, count=5, hidden=264, inner=256, **options):
    return random_experts(count, hidden, inner, device, **options)


def biases_for(weights):
    return [torch.randn(stack.codes.shape[:2], device=stack.codes.device) for stack in (weights.up, weights.down)]


def whole(packed, x, ids, weights, activation=SILU, expert_map=None):
    operands = *packed.up, *packed.down, packed.layout.key
    return torch.ops.fp8linear.experts(x, ids, weights, expert_map, *operands, activation.key)


def half(packed, which, x, ids, weights=None):
    return torch.ops.fp8linear.expert_linear(x, ids, weights, None, *getattr(packed, which), packed.layout.key, which)


def batch(packed, m, top_k=3, dtype=BF16):
    device, layout = packed.up.codes.device, packed.layout
    return uneven(m, layout.hidden, device, dtype), *random_routing(m, layout.experts, top_k, device)


def sizes(device):
    """Numbers of tokens that reach each chain of launches."""
    return (1, 9, 20, 70, 300, 1100) if device == "cuda" else (1, 9, 70)


@pytest.mark.simulated
@pytest.mark.parametrize("kind", KINDS)
def test_the_whole_layer(device, path_of, kind):
    packed = pack_experts(experts(device, **kind))
    assert packed.layout.path == path_of(kind.get("scheme", "fp8-block"))
    for m in sizes(device):
        x, ids, weights = batch(packed, m)
        guarded = Guarded(m, x.shape[1], BF16, device)
        moe.run_experts(x, ids, weights, None, packed.up, packed.down, packed.layout.key, "silu", guarded.out)
        assert_layer(guarded.out, x, ids, weights, packed, SILU)
        guarded.assert_intact()


@pytest.mark.parametrize("kind", KINDS)
def test_each_inner_channel(device, kind):
    """The second projection only copies, so that no sum hides a wrong channel and the bounds are narrow."""
    stored = experts(device, **kind)
    rows, columns = (torch.arange(size, device=device) for size in stored.down.codes.shape[1:])
    stored.down.codes.view(torch.uint8).mul_(rows[:, None] % len(columns) == columns)
    packed = pack_experts(stored)
    for m in sizes(device):
        given = batch(packed, m, top_k=1)
        Oracle(packed).layer(*given, SILU).assert_holds(whole(packed, *given))


@pytest.mark.simulated
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.values[0].get("scheme") != "int8-rotated"])
def test_inner_values_that_quantize_without_loss(device, kind):
    """The first projection only copies, so that no code can tip over and the layer is held to its last roundings."""
    stored = experts(device, **kind)
    (count, n, hidden), inner = stored.up.codes.shape, stored.down.codes.shape[2]
    rows = torch.arange(n, device=device)
    channels = rows // 2 if stored.interleaved else rows % inner
    is_gate = rows % 2 == 0 if stored.interleaved else rows < n - inner
    # Gates are 32 or more, where SiLU changes nothing. The values of a K block differ only in their signs.
    codes = torch.where(is_gate, 32.0, 32.0 * (1 + (channels + stored.down.grid.offset) // 128 % 2))
    columns = torch.randint(1, hidden, (count, n), device=device) * ~is_gate
    stored.up.codes.copy_(torch.nn.functional.one_hot(columns, hidden) * codes[:, None])
    stored.up.scales.fill_(127 if kind.get("scheme") == "mxfp8" else 1)
    packed = pack_experts(stored)
    oracle = Oracle(packed)
    for m in sizes(device):
        x, ids, weights = batch(packed, m)
        x = torch.where(x < 0, -1, 1).index_fill(1, rows[:1], 1).mul(1 << ids[:, :1] % 3).to(BF16)
        slots = oracle.project("down", oracle.inner(x, ids, SILU).exact, ids)
        oracle.weighted(slots, ids, weights, BF16).assert_holds(whole(packed, x, ids, weights))


@pytest.mark.parametrize("kind", KINDS)
def test_each_projection_alone(device, kind):
    stored = experts(device, **kind)
    biases = biases_for(stored)
    packed = pack_experts(stored, *biases)
    oracle = Oracle(packed, biases)
    for m in sizes(device)[1::2]:
        x, ids, weights = batch(packed, m)
        oracle.project("up", x.repeat_interleave(3, 0), ids).rounded(BF16).assert_holds(half(packed, "up", x, ids))
        inner = uneven(3 * m, packed.layout.inner, device)
        expected = oracle.weighted(oracle.project("down", inner, ids), ids, weights, BF16)
        expected.assert_holds(half(packed, "down", inner.unflatten(0, (m, 3)), ids, weights))


@pytest.mark.parametrize(
    ("activation", "gated", "dtype"),
    [
        (Activation("silu", 1.5, 1.702, 1.0), True, BF16),
        (Activation("gelu"), True, torch.float16),
        (Activation("gelu_tanh"), True, torch.float32),
        (Activation("relu2"), False, BF16),
    ],
    ids=lambda value: getattr(value, "key", None),
)
def test_activations_biases_and_types(device, activation, gated, dtype):
    stored = experts(device, gated=gated)
    biases = biases_for(stored)
    packed = pack_experts(stored, *biases)
    for m in sizes(device):
        given = batch(packed, m, dtype=dtype)
        assert_layer(whole(packed, *given, activation), *given, packed, activation, biases)


@pytest.mark.simulated
@pytest.mark.parametrize("id_type", [torch.int32, pytest.param(torch.int64, marks=slow)])
def test_slots_without_an_expert_add_nothing(device, id_type):
    packed = pack_experts(experts(device))
    for m in sizes(device):
        x, ids, weights = batch(packed, m)
        ids = ids.to(id_type)
        ids[::2, 0], ids[1::2, 1], ids[2::3] = -1, 5 if id_type == torch.int32 else 2**32, -1
        weights[(ids < 0) | (ids >= 5)] = float("nan")
        padded = x.clone()
        padded[2::3] = float("nan")
        result = whole(packed, padded, ids, weights)
        assert_layer(result, x, ids, weights, packed, SILU)
        assert not result[2::3].any()
        assert not whole(packed, padded, torch.full_like(ids, -1), weights).any()


def test_every_slot_on_one_expert(device):
    packed = pack_experts(experts(device))
    for m in sizes(device):
        x, ids, weights = batch(packed, m)
        ids.fill_(3)
        assert_layer(whole(packed, x, ids, weights), x, ids, weights, packed, SILU)


def test_an_expert_map_picks_this_gpus_experts(device):
    packed = pack_experts(experts(device))
    expert_map = torch.tensor([-1, 3, -1, 0, 4, -1, -1, 1, 2, -1, -1], device=device, dtype=torch.int32)
    for m in sizes(device):
        x, (ids, weights) = uneven(m, 264, device), random_routing(m, 12, 4, device)
        local = torch.cat([expert_map, expert_map[:1]])[ids]
        assert_layer(whole(packed, x, ids, weights, expert_map=expert_map), x, local, weights, packed, SILU)


def test_no_tokens(device):
    packed = pack_experts(experts(device))
    x, ids, weights = batch(packed, 0)
    assert whole(packed, x, ids, weights).shape == (0, 264)
    assert half(packed, "up", x, ids).shape == (0, 3, 512)


def test_the_output_may_be_the_input(device):
    packed = pack_experts(experts(device))
    for m in sizes(device):
        x, ids, weights = batch(packed, m)
        expected = whole(packed, x, ids, weights)
        moe.run_experts(x, ids, weights, None, packed.up, packed.down, packed.layout.key, "silu", x)
        assert torch.equal(x, expected)


def test_a_batch_invariant_token_ignores_the_others(device):
    packed = pack_experts(experts(device), batch_invariant=True)
    given = batch(packed, max(sizes(device)))
    together = whole(packed, *given)
    for m in sizes(device):
        assert torch.equal(whole(packed, *(each[-m:] for each in given)), together[-m:])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("count", "top_k", "hidden", "inner"), [(130, 8, 1152, 384), (1100, 10, 256, 128), (4, 2, 2176, 1664)]
)
def test_layers_with_more_tiles_than_the_card_has_room_for(count, top_k, hidden, inner):
    packed = pack_experts(experts("cuda", count, hidden, inner))
    for m in (1, 2, 5, 33, 140, 600, 2500) if count < 1000 else (1, 250):
        given = batch(packed, m, top_k)
        result = whole(packed, *given)
        assert_layer(result, *given, packed, SILU)
        assert all(torch.equal(whole(packed, *given), result) for _ in range(5))


@pytest.mark.gpu
def test_a_cuda_graph_follows_a_new_routing():
    packed = pack_experts(experts("cuda", 16))
    for m in sizes("cuda"):
        given, graph = batch(packed, m), torch.cuda.CUDAGraph()
        whole(packed, *given)
        with torch.cuda.graph(graph):
            result = whole(packed, whole(packed, *given), *given[1:])
        for old, new in zip(given, batch(packed, m), strict=True):
            old.copy_(new)
        graph.replay()
        assert torch.equal(result, whole(packed, whole(packed, *given), *given[1:]))


@pytest.mark.gpu
def test_no_number_of_tokens_compiles_after_the_first():
    packed = pack_experts(experts("cuda", 24))
    whole(packed, *batch(packed, 1))
    loaded = len(fl.cuda.driver._loaded)
    for m in (2, 3, 7, 30, 100, 400, 3000, 20000):
        whole(packed, *batch(packed, m))
    assert len(fl.cuda.driver._loaded) == loaded


@pytest.mark.parametrize("kind", KINDS[1:3])
def test_gradients_are_those_of_the_dequantized_layer(device, kind):
    stored = experts(device, **kind)
    packed = pack_experts(stored)
    x, ids, weights = batch(packed, 9, dtype=torch.float32)
    ids[0, 0] = -1
    inner = uneven(27, packed.layout.inner, device, torch.float32).unflatten(0, (9, 3))
    for which, given, bias in zip(("up", "down"), (x, inner), biases_for(stored), strict=True):
        leaves = [each.clone().requires_grad_() for each in (given, weights, bias)]
        weight = getattr(packed, which)._replace(bias=pack_bias(leaves[2], packed.layout.key, which))
        result = half(packed._replace(**{which: weight}), which, leaves[0], ids, leaves[1])

        stack = getattr(unpack_experts(packed), which)
        matrices = torch.stack([stack.expert(expert).dequantize() for expert in range(5)])
        rows = leaves[0][:, None].expand(-1, 3, -1) if which == "up" else leaves[0]
        slots = torch.einsum("msk,msnk->msn", rows, matrices[ids]) + leaves[2][ids]
        plain = (slots * (leaves[1] * (ids >= 0))[..., None]).sum(1)
        above = torch.randn_like(plain)
        torch.testing.assert_close(
            *(torch.autograd.grad(y, leaves, above) for y in (result, plain)), atol=1e-3, rtol=1e-3
        )


def test_the_operators_trace():
    stored = experts("cpu", 3, 24, 16)
    packed = pack_experts(stored, *biases_for(stored))
    x, ids, weights = batch(packed, 4, 2)
    key, checks = packed.layout.key, ("test_schema", "test_faketensor", "test_aot_dispatch_dynamic")
    arguments = x, ids, weights, None, *packed.up, *packed.down, key, "silu"
    assert set(torch.library.opcheck(torch.ops.fp8linear.experts, arguments, test_utils=checks).values()) == {"SUCCESS"}
    arguments = x.requires_grad_(), ids, weights.requires_grad_(), None, *packed.up, key, "up"
    assert set(torch.library.opcheck(torch.ops.fp8linear.expert_linear, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, ids, weights: (x[:, 1:], ids, weights), r"it must be \(4, 24\)"),
        (lambda x, ids, weights: (x, ids[0], weights), "pass integers of shape"),
        (lambda x, ids, weights: (x, weights, ids), "pass integers of shape"),
        (lambda x, ids, weights: (x, ids, weights[:, :1]), "one for each id"),
        (lambda x, ids, weights: (x.double(), ids, weights), "cast it"),
    ],
)
def test_bad_input_is_refused(change, message):
    packed = pack_experts(experts("cpu", 3, 24, 16))
    with pytest.raises(fl.Error, match=message):
        whole(packed, *change(*batch(packed, 4, 2)))
