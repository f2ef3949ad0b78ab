"""The kernel that redoes a head's likeliest logits, against its plain version and against what we promise of both."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8linear.cuda.targets import Target
from fp8linear.kernels import head
from fp8linear.ops.dequantize import target_of
from fp8linear.quant.schemes import FLOAT_DTYPES

from ..support.sass import disassemble_all, disassemble_with, needs_compiler, needs_nvrtc
from ..support.simulator import CHIPS, Simulator, needs_simulator

BF16, STRIDE = torch.bfloat16, head.GROUPS * head.THREADS
ODD_VALUES = [torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1e-42, -1e-42, 3e38, -3e38]


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=needs_simulator)])
def refiner_on(request, monkeypatch):
    """A device, and what makes the kernel for a weight on it."""
    if request.param == "cpu":
        Simulator(monkeypatch, CHIPS["hopper"])
    target = target_of(torch.device("cuda", 0)) if request.param == "cuda" else Target("sm_90", 0)
    return request.param, lambda weight: head.Refiner(target, weight.dtype, head.has_aligned_rows(weight))


def assert_as_plain(refiner_on, logits, k=16, dtype=BF16, vocabulary=None, has_bias=False):
    """Small integers make every sum exact, so the two must give the same bits."""
    (device, make), (m, n) = refiner_on, logits.shape
    x, weight, bias = (torch.randint(-9, 10, size).to(dtype) for size in ((m, k + 8), (n, k), (n,)))
    x[:, 0], weight[:, 0] = 0.5, 1  # so that no sum is a zero, which has two signs
    bias, vocabulary = bias if has_bias else None, n if vocabulary is None else vocabulary
    result, on_device = logits.to(device, copy=True), weight.to(device)
    make(on_device)(result, x.to(device)[:, :k], on_device, bias if bias is None else bias.to(device), vocabulary)
    head.refine(expected := logits.clone(), x[:, :k], weight, bias, vocabulary)
    assert torch.equal(result.cpu().view(torch.int32), expected.view(torch.int32))


@settings(max_examples=12)
@given(
    n=st.one_of(st.integers(1, 300), st.integers(4000, 13000)),
    padding=st.integers(0, 70),
    values=st.one_of(st.none(), st.lists(st.sampled_from([*ODD_VALUES, 1.0, -2.0]), min_size=1, max_size=4)),
    has_bias=st.booleans(),
)
def test_any_logits(refiner_on, n, padding, values, has_bias):
    size = (2, n + padding)
    logits = torch.randn(size) - 3 if values is None else torch.tensor(values)[torch.randint(len(values), size)]
    assert_as_plain(refiner_on, logits, vocabulary=n, has_bias=has_bias)


@pytest.mark.parametrize(
    ("dtype", "k"), [(BF16, 4096 + 136), (BF16, 77), (torch.float16, 24), (torch.float32, 40), (torch.float32, 3)]
)
def test_types_and_widths(refiner_on, dtype, k):
    assert_as_plain(refiner_on, torch.randn(2, 301), k, dtype, has_bias=True)


def test_a_vocabulary_that_takes_two_rounds_of_loads(refiner_on):
    logits = torch.randn(1, 248_321)
    logits[0, [5, 5 + STRIDE, 5 + 45 * STRIDE, -1]] = torch.tensor([7.0, 8.0, 9.0, 6.0])  # three in one thread
    assert_as_plain(refiner_on, logits, 8)


@given(ids=st.lists(st.integers(0, 20_000), min_size=2, max_size=2, unique=True), same_thread=st.booleans())
def test_the_two_highest_are_always_picked(ids, same_thread):
    ids = [ids[0], ids[0] + STRIDE] if same_thread else ids
    logits = torch.randn(1, 25_000)
    logits[0, ids] = 50.0
    assert set(ids) <= set(head.candidates(logits)[0].tolist())


@given(first=st.integers(0, 9000))
def test_the_best_of_likely_neighbours_are_picked(first):
    logits = torch.randn(1, 10_000)
    logits[0, first : first + 10] += 20
    picked = head.candidates(logits)[0].tolist()
    assert set(logits[0].topk(head.PICKS).indices.tolist()) <= set(picked)
    assert len(set(picked)) == head.GROUPS * head.PICKS


def test_nan_and_minus_infinity_are_never_picked():
    logits = torch.tensor([[torch.nan, -torch.inf, -3e38, torch.inf]])
    assert set(head.candidates(logits)[0].tolist()) == {-1, 2, 3}


@needs_compiler
def test_it_builds_for_every_chip_without_spills(sample):
    targets = ["sm_80", "sm_86", "sm_89", "sm_100", "sm_120"]
    others = [head.source_for(*each) for each in itertools.product(targets, [BF16], [True])]
    others += [head.source_for("sm_90", *each) for each in itertools.product(FLOAT_DTYPES, [True, False])]
    machines = disassemble_all([usual := head.source_for("sm_90", BF16, True), *sample(others)])
    assert not any(machine.stack_bytes for machine in machines.values())
    assert machines[usual].registers * head.THREADS * 2 <= 2**16
    assert machines[usual].count(r"LDG\.E\.128") == head.PICKS + 1


@needs_compiler
@needs_nvrtc("12.6")
def test_the_oldest_compiler_builds_it():
    machines = disassemble_with("12.6", [head.source_for(target, BF16, True) for target in ("sm_80", "sm_90")])
    assert [machine.stack_bytes for machine in machines.values()] == [0, 0]
