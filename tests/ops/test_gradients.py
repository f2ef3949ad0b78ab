"""The operators' gradients, against those of the dequantized weights in FP64."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fp8linear as fl
from fp8linear import ops
from fp8linear.kernels.moe import backward
from fp8linear.ops.packed_experts import pack_bias, pack_experts, unpack_experts

from ..support.experts import BY_ROW, random_experts, random_routing
from ..support.oracle import uneven

BF16, EXPERTS, TOP_K = torch.bfloat16, 5, 3
KINDS = {
    "blocks": {},
    "a shard that starts inside a block": {"inner": 192, "start": 192},
    "a shard with two short blocks": {"inner": 96, "start": 96},
    "odd sizes": {"hidden": 77, "inner": 139},
    "interleaved by row": {"interleaved": True, "block": BY_ROW},
    "no gate": {"gated": False, "scheme": "int8-block"},
    "a rotated shard": {"scheme": "int8-rotated", "inner": 192, "start": 192},
    "an mxfp8 shard": {"scheme": "mxfp8", "inner": 48, "start": 48},
}


def assert_gradients(result, formula, leaves, above, dtype):
    """`formula` is the layer in FP64. On absolute values it gives the size of the terms that each gradient adds up."""
    found = torch.autograd.grad(result, leaves, above)
    exact, size = [], []
    for results, change in ((exact, lambda tensor: tensor), (size, torch.abs)):
        wide = [change(leaf.detach().double().nan_to_num(0)).requires_grad_() for leaf in leaves]
        results += torch.autograd.grad(formula(change, *wide), wide, change(above.double().nan_to_num(0)))
    for leaf, ours, theirs, terms in zip(leaves, found, exact, size, strict=True):
        assert (ours.shape, ours.dtype) == (leaf.shape, leaf.dtype)
        assert ((ours - theirs).abs() <= 2 * max(torch.finfo(dtype).eps, 2.0**-20) * (terms + 1e-3)).all()
        assert (ours - theirs).norm() <= 2 * max(torch.finfo(dtype).eps, 2.0**-20) * theirs.norm()


class Watch(TorchDispatchMode):
    """Lists the operators that run."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.name())
        return operator(*args, **(kwargs or {}))


@pytest.mark.simulated
@pytest.mark.parametrize("scheme", ["fp8-block", "int8-rotated", "mxfp8"])
def test_a_layer(device, scheme):
    codes, scales, layout = ops.pack(fl.quantize(uneven(136, 400, device), scheme).columns(64, 328))
    weight = ops.unpack(codes, scales, layout).dequantize(torch.float64)
    x, bias = uneven(6, 264, device).view(2, 3, 264).requires_grad_(), torch.randn(136, device=device).requires_grad_()
    for call in (ops.linear_with_gradient, torch.ops.fp8linear.linear):
        y = call(x, codes, scales, bias, layout.key)
        assert_gradients(y, lambda change, x, bias: x @ change(weight).T + bias, [x, bias], torch.randn_like(y), BF16)


def test_a_layer_has_second_derivatives(device):
    layer = fl.BlockInt8Linear(fl.quantize(uneven(24, 40, device), "int8-block"), dtype=torch.float32)
    x = uneven(3, 40, device, torch.float32).requires_grad_()
    (first,) = torch.autograd.grad(layer(x).square().sum() / 2, x, create_graph=True)
    weight = layer.dequantize()
    second, exact = torch.autograd.grad(first.sum(), x)[0][0], (weight.T @ weight).sum(0)
    assert (second - exact).norm() <= 1e-5 * exact.norm()


def test_a_tracer_sees_both_passes(device):
    layer, x = (
        fl.BlockFP8Linear(fl.quantize(uneven(24, 40, device), "fp8-block")),
        uneven(3, 40, device).requires_grad_(),
    )
    with Watch() as watch:
        layer(x).sum().backward()
    assert {"fp8linear::linear", "fp8linear::dequantize"} <= set(watch.names)


def check_projection(device, which, weighted, dtype=BF16, m=9, hidden=264, inner=256, mapped=False, **kind):
    """Slots without an expert hold NaN wherever they can, and the last expert has no slot."""
    packed = pack_experts(random_experts(EXPERTS, hidden, inner, device, **kind))
    stack, key = getattr(unpack_experts(packed), which).dequantize(torch.float64), packed.layout.key
    own, weights = random_routing(m, EXPERTS - 1, TOP_K, device, torch.int64)
    own[0], own[2, 1] = -1, EXPERTS
    served, ids, expert_map = (own >= 0) & (own < EXPERTS), own, None
    if mapped:
        ids, expert_map = own.int() + 1, torch.arange(-1, EXPERTS + 1, device=device)
    (_, n, k), by_slot = stack.shape, served[..., None]
    x = uneven(m * TOP_K, k, device, dtype).view(m, TOP_K, k).where(by_slot, torch.nan)
    above = torch.randn(m, TOP_K, n, device=device, dtype=dtype).where(by_slot, torch.nan)
    x, above = x[:, 0] if which == "up" else x, above[:, 0] if weighted else above
    leaves = [x, torch.randn(EXPERTS, n, device=device), *[weights.where(served, torch.nan)] * weighted]
    x, bias, *weights = leaves = [leaf.clone().requires_grad_() for leaf in leaves]

    def formula(change, x, bias, weights=None):
        rows, chosen = x[:, None] if which == "up" else x, own * served
        every = torch.einsum("msk,enk->msen", rows.expand(-1, TOP_K, -1), change(stack)) + bias
        slots = every.take_along_dim(chosen[..., None, None], 2)[:, :, 0] * by_slot
        return slots if weights is None else (slots * weights[..., None]).sum(1)

    weight = *getattr(packed, which)[:2], pack_bias(bias, key, which)
    y = ops.project_with_gradient(x, ids, weights[0] if weighted else None, expert_map, *weight, key, which)
    assert_gradients(y, formula, leaves, above, dtype)


@pytest.mark.simulated
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_both_projections_of_experts(device, kind):
    check_projection(device, "up", False, **kind)
    check_projection(device, "down", True, **kind)


@pytest.mark.simulated
def test_the_other_ways_to_call_a_projection(device):
    check_projection(device, "up", True, mapped=True, hidden=40, inner=24)
    check_projection(device, "down", False, mapped=True, hidden=40, inner=24)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_experts_in_the_other_types(device, dtype):
    check_projection(device, "up", False, dtype)
    check_projection(device, "down", True, dtype)


@pytest.mark.slow_to_simulate
def test_more_slots_than_one_block_sorts(device):
    check_projection(device, "down", True, m=1500, hidden=40, inner=24)


@pytest.mark.simulated
def test_more_experts_than_the_grouped_product_takes(device, monkeypatch):
    monkeypatch.setattr(backward, "_MOST_GROUPS", EXPERTS - 1)
    monkeypatch.setattr(torch, "_grouped_mm", None)
    check_projection(device, "down", True, hidden=40, inner=24)


def experts_step(device, m):
    stored = random_experts(EXPERTS, 256, 128, device)
    experts = fl.QuantExperts.from_quantized(stored.up.codes, stored.up.scales, stored.down.codes, stored.down.scales)
    ids, weights = random_routing(m, EXPERTS, TOP_K, device)
    leaves = torch.randn(m, 256, device=device, dtype=BF16).requires_grad_(), weights.requires_grad_()
    return lambda **options: torch.autograd.grad(experts(leaves[0], ids, leaves[1]).sum(), leaves, **options)


def test_experts_take_an_empty_batch(device):
    assert [each.shape for each in experts_step(device, 0)()] == [(0, 256), (0, TOP_K)]


def test_experts_refuse_second_derivatives(device):
    _, for_weights = experts_step(device, 4)(create_graph=True)
    with pytest.raises(fl.Error, match="no second derivatives"):
        for_weights.sum().backward()


@pytest.mark.gpu
def test_a_step_of_experts_repeats_its_bits_and_never_waits_for_the_gpu():
    """PyTorch's grouped product reads its groups on the host unless it has a kernel for the chip."""
    step = experts_step("cuda", 700)
    first = step()
    torch.cuda.set_sync_debug_mode("error" if torch.cuda.get_device_capability() in ((9, 0), (10, 0)) else "default")
    try:
        second = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, second))
