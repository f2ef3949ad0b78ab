"""Choosing experts from a router's logits: the rule, its kernel, and each place in a chain that can do it."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fp8linear as fl
from fp8linear.cuda import driver
from fp8linear.cuda.targets import Target
from fp8linear.kernels.arguments import Routing
from fp8linear.kernels.moe import layer as grouped
from fp8linear.kernels.moe.problem import ExpertsLayout, ExpertsSignature, Logits
from fp8linear.kernels.moe.router import Router
from fp8linear.kernels.moe.steps import Steps
from fp8linear.kernels.sm90.experts import sm90_experts
from fp8linear.ops.packed_experts import pack_experts
from fp8linear.ops.router import bind, can_route, run_from_logits
from fp8linear.quant.activation import Activation
from fp8linear.quant.grid import Grid
from fp8linear.quant.schemes import FP8_BLOCK

from ..support import chips, twins
from ..support.experts import assert_layer, random_experts
from ..support.oracle import uneven
from ..support.sass import disassemble_all, needs_compiler
from ..support.simulator import Simulator, needs_simulator

BF16, F32, SILU = torch.bfloat16, torch.float32, Activation()
SHAPES = [(6, 1), (70, 1), (128, 1), (512, 1), (256, 8), (160, 8), (30, 3), (64, 32)]  # ids and groups


def by_definition(router, logits, top_k, correction):
    """One token's ids and weights, in plain Python."""
    scores = (logits.double().sigmoid() if router.sigmoid else logits.double().softmax(0)).tolist()
    ranks = logits.tolist() if correction is None else [a + b for a, b in zip(scores, correction.tolist(), strict=True)]
    size = len(ranks) // router.groups
    groups = [range(first, first + size) for first in range(0, len(ranks), size)]
    groups.sort(key=lambda group: -sum(sorted(ranks[i] for i in group)[-1 if correction is None else -2 :]))
    ids = sorted((i for group in groups[: router.kept_groups] for i in group), key=lambda i: (-ranks[i], i))[:top_k]
    total = sum(scores[i] for i in ids) if router.renormalize else 1
    return ids, [router.scale * scores[i] / total for i in ids]


@chips.on_each_machine
@settings(max_examples=40)
@given(shape=st.sampled_from(SHAPES), flags=st.tuples(*3 * [st.booleans()]), data=st.data())
def test_the_kernel_and_the_reference_choose_as_defined(monkeypatch, device, shape, flags, data):
    """Logits are coarse, so many are equal."""
    (known_ids, groups), (sigmoid, renormalize, corrects), m = shape, flags, 5
    kept = data.draw(st.integers(1, groups))
    top_k = data.draw(st.integers(1, min(32, kept * known_ids // groups)))
    router = Router(BF16, sigmoid, renormalize, 2.5, groups, kept)
    assert router.fits(known_ids, top_k)
    logits, padding = (torch.randn(m, known_ids, device=device) * 8).round().to(BF16) / 4, torch.arange(m) == 3
    correction, padding = torch.randn(known_ids, device=device) / 8 if corrects else None, padding.to(device)
    ids, weights = torch.full((m + 1, top_k), -7, device=device).int(), torch.full((m + 1, top_k), -7.0, device=device)
    at = logits.data_ptr(), correction.data_ptr() if corrects else 0, padding.data_ptr()
    routing = Routing(ids.data_ptr(), weights.data_ptr(), 0, m * top_k, top_k, known_ids, known_ids)
    routing.router = *at, *router.arguments(known_ids)
    with pytest.MonkeyPatch.context() as patch:
        chips.use_path(patch, device, "hopper")
        driver.queue([Steps(Target("sm_90a", 0), BF16, FP8_BLOCK, False).choose(router, routing)], 0)

    wanted = [by_definition(router, token, top_k, correction) for token in logits]
    wanted_ids, wanted_weights = (torch.tensor(each, device=device) for each in zip(*wanted, strict=True))
    reference = router.choose(logits, top_k, correction)
    assert torch.equal(reference[0], wanted_ids)
    torch.testing.assert_close(reference[1].float(), wanted_weights, rtol=1e-6, atol=0)
    assert torch.equal(ids[:m], wanted_ids.masked_fill(padding[:, None], -1).int())
    torch.testing.assert_close(weights[:m], wanted_weights.masked_fill(padding[:, None], 0), rtol=1e-5, atol=0)
    assert (ids[m] == -7).all()


@chips.on_each_machine
@pytest.mark.parametrize(
    ("router", "known_ids", "m", "chooser"),
    [
        (Router(BF16), 70, 3, "gemms"),
        (Router(F32, renormalize=False), 6, 3, "gemms"),
        (Router(BF16, True, True, 2.5, 5, 3), 60, 3, "gemms"),
        (Router(BF16), 512, 3, "own launch"),
        (Router(BF16, True, True, 2.5, 5, 3), 60, 7, "sort"),
        (Router(F32, renormalize=False), 6, 16, "sort"),
        (Router(F32, renormalize=False), 6, 17, "own launch"),
    ],
)
def test_a_layer_chooses_its_experts(monkeypatch, device, router, known_ids, m, chooser):
    chips.use_path(monkeypatch, device, "hopper")
    packed = pack_experts(random_experts(6, 136, 128, device))
    assert bind(packed, BF16, 5, known_ids, "silu", router).chooser(m) == chooser
    expert_map = None if known_ids == 6 else (torch.arange(known_ids, device=device) % 7).int() - 1
    x, values = uneven(m, 136, device), (torch.randn(m, known_ids, device=device) * 2).round().to(router.dtype)
    correction = torch.randn(known_ids, device=device) / 8 if router.sigmoid else None
    ids, weights = router.choose(values, 5, correction)
    result = run_from_logits(x, Logits(values, correction, None, expert_map), 5, router, packed, "silu")
    assert_layer(result, x, ids if expert_map is None else expert_map[ids], weights.float(), packed, SILU)

    values[:2], x[1], padding = torch.nan, torch.nan, torch.arange(m, device=device) == 1
    padded = run_from_logits(x, Logits(values, correction, padding, expert_map), 5, router, packed, "silu")
    assert torch.equal(padded[2:], result[2:])
    assert not padded[1].any()


@needs_simulator
@pytest.mark.parametrize(
    ("router", "known_ids", "top_k"),
    [(Router(BF16), 513, 2), (Router(BF16), 64, 33), (Router(BF16, groups=4), 6, 1), (Router(BF16, groups=3), 6, 3)],
)
def test_other_routers_are_refused(monkeypatch, router, known_ids, top_k):
    chips.use_path(monkeypatch, "cpu", "hopper")
    packed, expert_map = pack_experts(random_experts(6, 136, 128, "cpu")), torch.zeros(known_ids).int()
    assert not can_route(bind(packed, BF16, top_k, known_ids, "silu", router), packed, False)
    logits = Logits(torch.zeros(1, known_ids, dtype=BF16), None, None, expert_map)
    with pytest.raises(fl.Error, match=f"cannot choose {top_k} of {known_ids}"):
        run_from_logits(uneven(1, 136, "cpu"), logits, top_k, router, packed, "silu")


def is_checked_right(monkeypatch, device):
    monkeypatch.setattr(grouped, "MOST_TOKENS_IN_SORT", 6)
    packed = pack_experts(random_experts(6, 136, 128, device), path="hopper")
    layer = bind(packed, BF16, 2, 60, "silu", Router(BF16, True, True, 1.5, 5, 3))
    monkeypatch.setenv("FP8LINEAR_SELF_CHECK", "full")
    assert {layer.chooser(m) for m in layer.routed_batches} == {"gemms", "sort", "own launch"}
    return can_route(layer, packed, True)


@chips.on_each_machine
def test_the_self_check_passes(monkeypatch, device):
    chips.use_path(monkeypatch, device, "hopper")
    assert is_checked_right(monkeypatch, device)


@needs_simulator
def test_the_self_check_notices_a_wrong_choice(monkeypatch):
    name = "moe/choose.cu"
    text = twins.FILES[name].replace(b"(routing, token, routing.top_k)", b"(routing, 0, routing.top_k)")
    Simulator(monkeypatch, (9, 0), files={**twins.FILES, name: text})
    with pytest.warns(fl.SlowPathWarning, match="the choice of experts stays with the engine.* 7 tokens"):
        assert not is_checked_right(monkeypatch, "cpu")


@needs_compiler
@pytest.mark.parametrize("known_ids", [128, 512])
def test_choosing_spills_no_register(monkeypatch, known_ids):
    chips.describe_card(monkeypatch, (9, 0), 132)
    layout = ExpertsLayout("", FP8_BLOCK, 128, Grid(1536, 2048, (128, 128), 2), Grid(2048, 768, (128, 128)))
    layer = sm90_experts(layout, ExpertsSignature(BF16, 8, known_ids, activation=SILU, router=Router(F32)), 0)
    for source, machine in disassemble_all(each for each in layer.sources() if "LOGITS" in dict(each.defines)).items():
        assert machine.stack_bytes == 0, source
