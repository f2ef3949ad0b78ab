"""Layers that also do the gate or the norm before them."""

import pytest
import torch
from torch.nn.functional import rms_norm, silu

import fp8linear as fl
from fp8linear import ops
from fp8linear.kernels.sm90.dense import Sm90Route
from fp8linear.ops import fused
from fp8linear.ops.chain import Layer

from ..support.chips import on_each_machine, use_path
from ..support.oracle import uneven
from ..support.sampling import share

pytestmark = on_each_machine

CASES = [
    ("fp8-block", 3, 1000, torch.bfloat16),
    ("fp8-block", 7, 2176, torch.bfloat16),
    ("fp8-block", 70, 256, torch.float16),
    ("int8-rotated", 18, 1128, torch.bfloat16),
    ("mxfp8", 141, 424, torch.bfloat16),
    ("int8-rotated channel", 35, 1128, torch.bfloat16),
    ("int8-block channel", 259, 256, torch.bfloat16),
]
EPSILON = 0.01  # large enough to show


def pytest_generate_tests(metafunc):
    """The paths share these steps' kernels, so one path is enough for a quick run on the simulator."""
    everything = torch.cuda.is_available() or metafunc.config.getoption("--thorough")
    paths = ["hopper", "ada", "blackwell-rtx"]
    metafunc.parametrize(
        "_on_path", paths if everything else share(paths, metafunc.config.option.sample), indirect=True
    )


@pytest.fixture(autouse=True)
def _on_path(request, monkeypatch, device):
    use_path(monkeypatch, device, request.param)


def weight_of(scheme, k, device, dtype=torch.bfloat16, n=136, **options):
    scheme, _, block = scheme.partition(" ")
    codes, scales, layout = ops.pack(fl.quantize(uneven(n, k, device), scheme, block=block or None), **options)
    return codes, scales, uneven(1, n, device, dtype)[0], layout.key


def assert_layer(result, x, weight):
    """The plain layer's result for FP32 `x`. Were each value quantized a little otherwise, it would be 1 to 4% off."""
    expected = torch.ops.fp8linear.linear(x, *weight)
    assert ((result - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 0.005


@pytest.mark.parametrize(("scheme", "m", "k", "dtype"), CASES)
def test_a_gate(device, scheme, m, k, dtype):
    weight, x = weight_of(scheme, k, device, dtype), 4 * uneven(m, 2 * k, device, dtype)
    x[0, :2] = torch.tensor([-300.0, 30.0])
    gate, up = x.float().chunk(2, dim=-1)
    assert_layer(torch.ops.fp8linear.gate_linear(x, *weight), silu(gate) * up, weight)


@pytest.mark.parametrize(("scheme", "m", "k", "dtype"), [*CASES, ("fp8-block", 2, 16384, torch.bfloat16)])
def test_a_norm(device, scheme, m, k, dtype):
    weight, gains = weight_of(scheme, k, device, dtype), uneven(1, k, device, dtype)[0]
    x, residual = uneven(m, k, device, dtype)[None], uneven(m, k + 1, device, dtype)[None, :, 1:]
    result, total = torch.ops.fp8linear.norm_linear(x, residual, gains, EPSILON, *weight)
    assert torch.equal(total, x + residual)
    assert_layer(result, rms_norm(x.float() + residual, [k], gains.float(), EPSILON), weight)


def test_gains_stored_less_one_and_a_second_reader(device):
    weight, (x, residual), gains = (
        weight_of("fp8-block", 200, device),
        uneven(6, 200, device).split(3),
        uneven(1, 200, device)[0],
    )
    normed = torch.empty_like(x)
    result, _ = fused.run_norm_linear(x, residual, gains, EPSILON, *weight, 1.0, normed)
    expected = rms_norm(x.float() + residual, [200], gains.float() + 1, EPSILON)
    torch.testing.assert_close(normed.float(), expected, rtol=2**-8, atol=1e-6)
    assert_layer(result, expected, weight)


@pytest.mark.parametrize(
    ("scheme", "m", "inner"), [("fp8-block", 2, 128), ("fp8-block channel", 40, 256), ("fp8-block", 3, 72)]
)
def test_an_mlp(device, scheme, m, inner):
    up, down = weight_of(scheme, 256, device, n=2 * inner), weight_of(scheme, inner, device)
    (x, residual), gains = uneven(2 * m, 256, device).view(2, 1, m, 256), uneven(1, 256, device)[0]
    result, total = torch.ops.fp8linear.norm_mlp(x, residual, gains, EPSILON, *up, *down, 1.0)
    assert torch.equal(total, x + residual)
    normed = rms_norm(x.float() + residual, [256], gains.float() + 1, EPSILON)
    for got, tokens in ((result, normed), (torch.ops.fp8linear.mlp(x, *up, *down), x.float())):
        gate, value = torch.ops.fp8linear.linear(tokens, *up).chunk(2, dim=-1)
        expected = (silu(gate) * value) @ torch.ops.fp8linear.dequantize(*down[:2], down[3], torch.float32).T + down[2]
        assert got.shape == (1, m, 136)
        assert (
            (got - expected).norm(dim=-1) / expected.norm(dim=-1)
        ).max() < 0.06  # FP8's rounding of the inner values
    assert torch.ops.fp8linear.mlp(x[:, :0], *up, *down).shape == (1, 0, 136)


@pytest.mark.parametrize(("scheme", "m"), [("fp8-block", 3), ("fp8-block", 131), ("fp8-block channel", 40)])
def test_a_chain_from_one_attention_to_the_next(monkeypatch, device, scheme, m):
    """It gives what its layers give one by one, whichever kernel does each step."""
    monkeypatch.setattr(Sm90Route, "epilogue_pays", lambda self, m: True)
    sizes = (256, 200), (256, 256), (256, 128), (136, 256)
    out, up, down, qkv = (weight_of(scheme, k, device, n=n) for n, k in sizes)
    x, residual, gains = uneven(m, 200, device)[None], uneven(m, 256, device)[None], uneven(2, 256, device)
    layers = [
        Layer(*out),
        Layer(*up, "norm", gains[0], EPSILON),
        Layer(*down, "gate"),
        Layer(*qkv, "norm", gains[1], 2 * EPSILON, 1.0),
    ]
    operators = torch.ops.fp8linear

    def distance(layers, x, *expected):
        results = operators.chain(x, residual, *fused.flatten(layers))
        assert [each.shape for each in results] == [each.shape for each in expected]
        pairs = zip(results, expected, strict=True)
        return max(((got - right).float().norm(dim=-1) / right.float().norm(dim=-1)).max() for got, right in pairs)

    first, both = operators.linear(x, *out), uneven(m, 256, device)[None]
    assert distance(layers[:2], x, *operators.norm_linear(first, residual, gains[0], EPSILON, *up)) < 0.02
    last = gains[1], 2 * EPSILON, *qkv, 1.0
    assert (
        distance(layers[2:], both, *operators.norm_linear(operators.gate_linear(both, *down), residual, *last)) < 0.02
    )
    # One code that rounds the other way changes all that follows it, so a whole chain may differ by FP8's rounding.
    hidden, total = operators.norm_mlp(first, residual, gains[0], EPSILON, *up, *down)
    assert distance(layers, x, *operators.norm_linear(hidden, total, *last)) < 0.06
    torch.library.opcheck(operators.chain, (x, residual, *fused.flatten(layers)), test_utils="test_faketensor")
    with pytest.raises(fl.Error, match="`residual` is missing"):
        operators.chain(x, None, *fused.flatten(layers))
    with pytest.raises(fl.Error, match="no kernel joins"):
        operators.chain(x, residual, *fused.flatten([layers[0], layers[2]._replace(step=None)]))


def test_a_token_depends_on_no_other(device):
    weight, x = weight_of("fp8-block", 512, device, batch_invariant=True), uneven(150, 1024, device)
    x[1, 5] = float("nan")

    def gate(x):
        return torch.ops.fp8linear.gate_linear(x, *weight)

    def norm(x):
        return torch.ops.fp8linear.norm_linear(*x.chunk(2, dim=1), x[0, :512], EPSILON, *weight)[0]

    for step in (gate, norm):
        y = step(x)
        assert torch.equal(y[:1], step(x[:1]))
        assert y.isnan().any(1).nonzero().tolist() == [[1]]


def test_what_cannot_be_fused_is_refused(device):
    weight, x = weight_of("fp8-block", 128, device), uneven(2, 128, device)
    with pytest.raises(fl.Error, match="its last dimension must be 256"):
        torch.ops.fp8linear.gate_linear(x, *weight)
    with pytest.raises(fl.Error, match=r"`residual` is \(1, 128\).*pass \(2, 128\)"):
        torch.ops.fp8linear.norm_linear(x, x[:1], x[0], EPSILON, *weight)
    with pytest.raises(fl.Error, match="compute it first, then call `linear`"):
        torch.ops.fp8linear.gate_linear(uneven(2, 202, device), *weight_of("fp8-block", 101, device))
    assert not fused.can_fuse("gate", weight[-1], torch.float32)
    assert not fused.can_fuse("norm", weight_of("fp8-block", 16512, device)[-1], x.dtype)
