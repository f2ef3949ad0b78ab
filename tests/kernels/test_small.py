"""Small 16-bit layers and their norms, against FP64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fp8linear as fl
from fp8linear.kernels import small as kernels
from fp8linear.kernels.problem import Norm
from fp8linear.ops import small

from ..support import chips, twins
from ..support.sass import disassemble_all, needs_compiler
from ..support.simulator import Simulator, needs_simulator

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
EPSILON, CPU = 1e-5, torch.device("cpu")


@pytest.fixture(params=[pytest.param("cuda:0", marks=pytest.mark.gpu), pytest.param("cpu", marks=needs_simulator)])
def device(request, monkeypatch):
    if request.param == "cpu":
        Simulator(monkeypatch, (9, 0))
    return torch.device(request.param)


def operands(m, n, k, dtype, device):
    """Tokens of very different sizes, a residual, gains, a weight and a bias."""
    sizes = 4.0 ** torch.randint(-2, 3, (m, 1))
    made = torch.randn(m, k) * sizes, torch.randn(m, k) * sizes, torch.randn(k), torch.randn(n, k), torch.randn(n)
    return [each.to(device, dtype) for each in made]


def exact_norm(x, residual, gains, offset):
    total = x.double() + residual
    return total * (total.square().mean(-1, keepdim=True) + EPSILON).rsqrt() * (gains.double() + offset), total


def assert_rounded(result, exact, slack=0.0):
    info = torch.finfo(result.dtype)
    assert result.shape == exact.shape
    assert ((result - exact).abs() <= 0.501 * info.eps * (exact.abs() + info.tiny) + slack).all()


def assert_product(out, tokens, weight, bias, rounded_to=None):
    """Tokens that were `rounded_to` a type may move a sum by six standard deviations of that rounding."""
    tokens, weight = tokens.double(), weight.double()
    slack = 2**-18 * (tokens.abs() @ weight.abs().T + (0 if bias is None else bias.abs()))
    if rounded_to:
        slack += 6 * 12**-0.5 * torch.finfo(rounded_to).eps * (tokens.square() @ weight.square().T).sqrt()
    assert_rounded(out, tokens @ weight.T + (0 if bias is None else bias), slack)


@settings(max_examples=10)
@given(
    m=st.integers(1, 11),
    n=st.integers(1, 19),
    k=st.one_of(st.integers(1, 40), st.integers(250, 290)).map(lambda eights: 8 * eights),
    has_bias=st.booleans(),
    offset=st.sampled_from([0.0, 1.0]),
)
def test_every_way_gives_the_sum_the_norm_and_the_product(device, m, n, k, has_bias, offset):
    x, residual, gains, weight, bias = operands(m, n, k, BF16, device)
    gemm, bias = small.bind(device, BF16, F32, n, k, True), bias if has_bias else None
    normed, total = exact_norm(x, residual, gains, offset)
    for way in gemm.ways(m):
        norm = Norm(residual, torch.full_like(x, torch.nan), gains, EPSILON, offset, torch.full_like(x, torch.nan))
        out = gemm(x, norm, weight, bias, way)
        assert_rounded(norm.sum, total)
        assert_rounded(norm.normed, normed, 2**-20 * normed.abs())
        if way.joined:
            assert_product(out, normed, weight, bias, BF16)
        else:
            assert_product(out, norm.normed, weight, bias)


@pytest.mark.parametrize(("dtype", "k"), [(BF16, 8192), (F16, 136)])
def test_the_operators_take_any_shape_and_stride(device, dtype, k):
    x, residual, gains, weight, bias = operands(6, 3, k + 8, dtype, device)
    x, residual = x[:, 1 : k + 1].unflatten(0, (2, 3)), residual[:, :k].unflatten(0, (2, 3))
    gains, weight = gains[3 : k + 3], weight[:, :k]
    assert_product(torch.ops.fp8linear.small_linear(x, weight, bias, dtype), x, weight, bias)
    out, normed, total = torch.ops.fp8linear.norm_small_linear(x, residual, gains, EPSILON, weight, None, dtype)
    exact, exact_total = exact_norm(x, residual, gains, 0.0)
    assert_rounded(total, exact_total)
    assert_rounded(normed, exact, 2**-20 * exact.abs())
    assert_product(out, exact, weight, None, dtype)
    assert torch.ops.fp8linear.small_linear(x[:0], weight, bias, F32).shape == (0, 3, 3)


def test_an_fp16_stream_near_its_limit_does_not_overflow(device):
    x, residual, gains, weight, _ = operands(1, 3, 136, F16, device)
    residual[0, 5], gains[5] = 60000, 4
    out, _, _ = torch.ops.fp8linear.norm_small_linear(x, residual, gains, EPSILON, weight, None, F16)
    assert_product(out, exact_norm(x, residual, gains, 0.0)[0], weight, None, F16)


def test_a_token_that_is_not_finite_spoils_no_other(device):
    x, residual, gains, weight, _ = operands(5, 9, 264, BF16, device)
    gemm, spoilt = small.bind(device, BF16, F32, 9, 264, True), x.clone()
    norm = Norm(residual, torch.empty_like(x), gains, EPSILON, 0.0, torch.empty_like(x))
    spoilt[1], spoilt[4] = torch.nan, torch.inf
    for way in gemm.ways(5):
        clean, other = (gemm(each, norm, weight, None, way)[[0, 2, 3]] for each in (x, spoilt))
        assert torch.equal(clean, other)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.ones(513, 8, dtype=BF16)}, "at most 512 rows"),
        ({"weight": torch.ones(4, 12, dtype=BF16)}, "multiple of 8"),
        ({"x": torch.ones(2, 8, dtype=F16)}, "the input is .*float16.*pass .*bfloat16"),
        ({"residual": torch.ones(1, 8, dtype=BF16)}, r"the residual is \(1, 8\)"),
        ({"bias": torch.ones(5, dtype=BF16)}, r"the bias is \(5,\)"),
        ({"dtype": F16}, "cannot give torch.float16"),
        ({}, "need an NVIDIA GPU"),
    ],
)
def test_bad_operands_are_named(change, message):
    x, residual, gains, weight, bias = operands(2, 4, 8, BF16, "cpu")
    given = {"x": x, "residual": residual, "gains": gains, "weight": weight, "bias": bias, "dtype": BF16}
    with pytest.raises(fl.Error, match=message):
        torch.ops.fp8linear.norm_small_linear(epsilon=EPSILON, **given | change)


def test_the_self_check_passes(monkeypatch, device):
    monkeypatch.setenv("FP8LINEAR_SELF_CHECK", "full")
    assert all(small.prepare(torch.empty(5, 72, dtype=BF16, device=device), F32, norms) for norms in (False, True))


@needs_simulator
def test_the_self_check_notices_a_broken_kernel(monkeypatch):
    name = "small/linear.cu"
    Simulator(
        monkeypatch, (9, 0), files={**twins.FILES, name: twins.FILES[name].replace(b"total + widen(bias)", b"total")}
    )
    monkeypatch.setenv("FP8LINEAR_SELF_CHECK", "full")
    with pytest.warns(fl.SlowPathWarning, match="a small layer of N=5, K=72 stays with the engine"):
        assert not small.prepare(torch.empty(5, 72, dtype=BF16), F32, False)


@needs_simulator
def test_few_tokens_take_one_launch_and_many_take_pytorchs_gemm(monkeypatch):
    Simulator(monkeypatch, (9, 0))
    chips.describe_card(monkeypatch, (9, 0), 132)
    gemm = small.bind(CPU, BF16, F32, 128, 2048, True)
    assert all(gemm.way_for(m).joined for m in range(1, 33))
    assert gemm.way_for(2048).tiling is None
    beside = small.bind(CPU, BF16, BF16, 64, 4096, True, True)
    assert all(beside.way_for(m).tiling.tiles <= 33 for m in range(1, 65))
    assert beside.way_for(128).tiling is None


@needs_compiler
def test_the_kernels_do_not_spill():
    forms = (F32, True), (BF16, False), (None, False)
    for source, machine in disassemble_all(kernels.source_for("sm_90", BF16, 8192, *each) for each in forms).items():
        assert machine.stack_bytes == 0, source
        assert (machine.count(r"HMMA\S*") > 0) == (source.name == "small_linear")
