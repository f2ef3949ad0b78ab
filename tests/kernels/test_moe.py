"""The parts of a layer of experts: packing, sorting, each chain of launches, and the machine code."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8linear.cuda import driver
from fp8linear.cuda.targets import Target
from fp8linear.kernels.arguments import Routing, Sorting
from fp8linear.kernels.mma.configs import Chip
from fp8linear.kernels.mma.experts import mma_experts
from fp8linear.kernels.moe.chains import Chain, Gathered, Prequantized, Unsorted
from fp8linear.kernels.moe.packing import arrange
from fp8linear.kernels.moe.problem import Choices, ExpertsLayout, ExpertsSignature
from fp8linear.kernels.moe.steps import Sizes, Steps
from fp8linear.kernels.sm90 import expert_heuristics as heuristics
from fp8linear.kernels.sm90.configs import Decode, Prefill
from fp8linear.kernels.sm90.experts import sm90_experts
from fp8linear.ops.packed_experts import pack_experts
from fp8linear.quant.activation import Activation
from fp8linear.quant.grid import Grid
from fp8linear.quant.schemes import FP8_BLOCK, INT8_BLOCK, INT8_ROTATED, ceil_div, round_up

from ..support import chips
from ..support.chips import describe_card
from ..support.experts import BY_ROW, BY_TENSOR, assert_layer, random_experts, random_routing
from ..support.oracle import uneven
from ..support.sass import disassemble_all, needs_compiler
from ..support.simulator import Simulator, needs_simulator

BF16, SILU = torch.bfloat16, Activation()
FORMATS = [("fp8-block", block) for block in ((128, 128), (1, 128), BY_ROW, BY_TENSOR)]
FORMATS += [("int8-rotated", None), ("mxfp8", None)]


def layout_of(weights):
    return ExpertsLayout(
        "", weights.up.scheme, len(weights.up), weights.up.grid, weights.down.grid, weights.interleaved
    )


@given(
    st.sampled_from(FORMATS),
    st.integers(1, 200),
    st.integers(1, 300),
    st.integers(0, 200),
    st.booleans(),
    st.booleans(),
)
def test_packing_has_an_exact_inverse(form, hidden, inner, start, gated, for_wgmma):
    weights = random_experts(2, hidden, inner, "cpu", *form, gated, start)
    for stack, arrangement in zip((weights.up, weights.down), arrange(layout_of(weights), for_wgmma), strict=True):
        packed = arrangement.pack(stack)
        restored = arrangement.unpack(packed)
        assert torch.equal(restored.codes.view(torch.uint8), stack.codes.view(torch.uint8))
        assert torch.equal(restored.scales, stack.scales)
        assert packed.codes.count_nonzero() == stack.codes.view(torch.uint8).count_nonzero()  # all padding is zero
        assert all(each.is_contiguous() and len(each) == 2 and each[0].nbytes % 16 == 0 for each in packed[:2])


@pytest.mark.parametrize(("inner", "rank"), [(192, 0), (192, 1), (96, 1), (96, 2), (96, 3), (176, 3)])
def test_a_shard_that_cuts_blocks_is_not_padded(inner, rank):
    weights = random_experts(1, 256, inner, "cpu", start=inner * rank)
    up, down = arrange(layout_of(weights), True)
    assert (up.code_bytes, down.code_bytes) == (weights.up.codes.numel(), weights.down.codes.numel())


@pytest.mark.parametrize("start", [0, 192])
def test_a_shard_of_a_block_and_a_half_keeps_one_scale_for_each_tile(start):
    up, down = arrange(layout_of(random_experts(1, 256, 192, "cpu", start=start)), True)
    assert up.scale_rows == down.scale_rows == 128


@needs_simulator
@settings(max_examples=25)
@given(
    st.integers(1, 1300), st.integers(1, 9), st.sampled_from([1, 7, 64, 1500]), st.sampled_from([8, 128]), st.booleans()
)
def test_sorting_gives_each_slot_a_place_in_its_experts_tiles(m, top_k, experts, block_m, wide):
    ids = torch.randint(-1, experts + 1, (m * top_k,), dtype=torch.int64 if wide else torch.int32)
    sizes = Sizes(len(ids), experts, block_m)
    buffers = count, groups, position_of, token_of = [
        torch.full((size // 4,), -7).int() for size in sizes.sorting_bytes
    ]
    with pytest.MonkeyPatch.context() as patch:
        Simulator(patch, (9, 0))
        routing = Routing(
            ids.data_ptr(), slots=len(ids), top_k=top_k, experts=experts, known_ids=experts, wide_ids=wide
        )
        steps = Steps(Target("sm_90a", 0), BF16, FP8_BLOCK, False)
        driver.queue([steps.route(routing, Sorting(*map(torch.Tensor.data_ptr, buffers)), block_m)], 0)

    served = (ids >= 0) & (ids < experts)
    assert (position_of[~served] == -1).all()
    assert torch.equal(token_of[position_of[served]].long(), served.nonzero()[:, 0] // top_k)
    expected, end = [], 0
    for expert in ids[served].unique().tolist():
        own = sorted(position_of[ids == expert].tolist())
        first = round_up(end, 4)
        end = first + len(own)
        assert own == list(range(first, end))
        expected += [[expert, len(expected), first, len(own)]] * ceil_div(len(own), block_m)
    assert groups.view(-1, 4)[: count.item()].tolist() == expected


@chips.on_each_machine
@pytest.mark.parametrize(
    ("chain", "m", "gathers"),
    [
        (Unsorted(Decode(8, 1, 4), Decode(8, 1, 8)), 2, True),
        (Gathered(Decode(24, 2, 1, 6), Decode(24, 2, 1, 6)), 11, True),
        (Prequantized(Prefill(2, 256, 2), Prefill(2, 256, 2)), 50, False),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, Chain) else None,
)
def test_hoppers_other_chains(monkeypatch, device, chain, m, gathers):
    """With repeated ids, so that experts have several tiles, on a shard whose last K block is short."""
    chips.use_path(monkeypatch, device, "hopper")
    monkeypatch.setattr(heuristics, "gathers", lambda *facts: gathers)
    packed = pack_experts(random_experts(3, 520, 192, device, start=192))
    x, (_, weights) = uneven(m, 520, device), random_routing(m, 10, 10, device)
    ids, out = torch.randint(3, (m, 10), device=device), torch.full_like(x, float("nan"))
    layer = sm90_experts(packed.layout, ExpertsSignature(BF16, 10, 3, activation=SILU), 0).forced(chain)
    layer.run(x, Choices(ids, weights, None), packed.up, packed.down, out)
    assert_layer(out, x, ids, weights, packed, SILU)


@given(
    st.integers(1, 512),
    st.integers(1, 8),
    st.integers(1, 12),
    st.integers(1, 8000),
    st.integers(1, 8000),
    st.booleans(),
)
def test_every_chain_that_can_serve_is_compiled_at_load(experts, ranks, top_k, hidden, inner, invariant):
    layer = heuristics.Layer(experts, experts * ranks, top_k, 2 * inner, hidden, inner, 132, invariant)
    chosen = {heuristics.chain_for(m, layer) for m in (*range(1, 40), *(2**bits for bits in range(5, 20)))}
    assert chosen <= set(heuristics.chains_for(layer))
    assert not invariant or {type(chain) for chain in chosen} == {Prequantized}


def qwen3(scheme):
    return ExpertsLayout("", scheme, 128, Grid(1536, 2048, scheme.block, 2), Grid(2048, 768, scheme.block))


@needs_compiler
@pytest.mark.parametrize("scheme", [FP8_BLOCK, INT8_ROTATED], ids=lambda scheme: scheme.name)
def test_hoppers_grouped_gemms_neither_spill_nor_add_into_memory(monkeypatch, sample, scheme):
    describe_card(monkeypatch, (9, 0), 132)
    layer = sm90_experts(qwen3(scheme), ExpertsSignature(BF16, 8, 128, activation=SILU), 0)
    sources = [each for each in layer.sources() if not scheme.rotated or ("ROTATED", "1") in each.defines]
    for source, machine in disassemble_all(sample(sources) if scheme.rotated else sources).items():
        assert machine.stack_bytes == 0, source
        assert machine.count("(ATOMG|REDG?)") == 0, source
        if source.name.startswith("sm90"):
            assert machine.count(r"[IQ]GMMA\S*") >= 4 * machine.count(r"WARPGROUP\.DEPBAR") > 0, source


@needs_compiler
def test_amperes_grouped_gemms_do_not_spill():
    chip, signature = Chip.described((8, 6), 84, "sm_86"), ExpertsSignature(BF16, 8, 128, activation=SILU)
    sources = mma_experts(qwen3(INT8_BLOCK), signature, INT8_BLOCK, chip, 0).sources()
    for source, machine in disassemble_all(sources[:4] + sources[-2:]).items():  # with the smallest and largest GEMM
        assert machine.stack_bytes == 0, source
        assert (machine.count(r"IMMA\S*") > 0) == (source.name == "mma_gemm"), source


@needs_compiler
@pytest.mark.parametrize("scheme", [FP8_BLOCK, INT8_ROTATED], ids=lambda scheme: scheme.name)
def test_a_kernel_whose_successor_reads_early_fences_before_it_releases(monkeypatch, sample, scheme):
    """All but the last of a chain. PREEXIT is the release."""
    chips.describe_card(monkeypatch, (9, 0), 132)
    signature, chip = ExpertsSignature(BF16, 8, 128, activation=SILU), Chip.described((12, 0), 170, "sm_120")
    sources = sm90_experts(qwen3(scheme), signature, 0).sources()
    sources += mma_experts(qwen3(scheme), signature, scheme, chip, 0).sources()[-1:]
    last = [each for each in sources if each.name == "moe_combine" or ("SCHEDULE", "SLOT_SUM") in each.defines]
    for source, machine in disassemble_all(sample(each for each in sources if each not in last)).items():
        assert re.search(r"MEMBAR\.ALL\.GPU.*PREEXIT", machine.code, re.DOTALL), source
