"""MXFP8 weights on each path that multiplies them in 8 bits."""

import pytest
import torch

import fp8linear as fl

from ..quant.test_folding import spread_out
from ..support.chips import on_each_machine, prefer_path, use_path
from ..support.oracle import FP8, Guarded, assert_product, assert_same, held, uneven

pytestmark = on_each_machine

NATIVE, FOLDING = ["blackwell", "blackwell-rtx", "cublaslt"], ["hopper", "ada"]


@pytest.mark.parametrize("name", NATIVE + FOLDING)
@pytest.mark.parametrize(("n", "k"), [(128, 256), (130, 160)])
def test_each_exponent_reaches_its_own_weights(monkeypatch, device, name, n, k):
    use_path(monkeypatch, device, name)
    scales = (120 + (3 * torch.arange(n)[:, None] + torch.arange(k // 32)) % 11).to(device, torch.uint8)
    layer = fl.MXFP8Linear.from_quantized(torch.ones(n, k, device=device).to(FP8), scales)
    state = layer.state_dict()
    expected = (scales.float() - 127).exp2().repeat_interleave(32, 1).T.bfloat16()
    for each in (layer, fl.MXFP8Linear.from_quantized(state["weight"], state["weight_scale"])):
        assert (type(each), each.path) == (fl.MXFP8Linear, name)
        assert torch.equal(each(torch.eye(k, device=device, dtype=torch.bfloat16)), expected)


@pytest.mark.parametrize("name", NATIVE + FOLDING)
@pytest.mark.parametrize("offset", [0, 20])
def test_layers_of_ragged_shards(monkeypatch, device, name, offset):
    use_path(monkeypatch, device, name)
    weight, bias = spread_out(144 if offset == 0 else 133, 700, offset, device), uneven(1, 144, device)[0]
    layer = fl.MXFP8Linear(weight, bias[: weight.shape[0]])
    assert_same(layer.quantized(), weight if name in NATIVE else held(weight))
    for m in (3, 12, 140):
        x = uneven(m, 700, device) * torch.randint(-6, 6, (m, 700), device=device).exp2().bfloat16()
        assert_product(layer(x), x, layer.quantized(), layer.bias)


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize("m", [3, 140])
def test_matmul_takes_tokens_in_any_form(monkeypatch, device, name, m):
    use_path(monkeypatch, device, name)
    weight, x, bias = spread_out(131, 300, 0, device), uneven(m, 300, device), torch.randn(131, device=device)
    for a in (x, fl.quantize(x, "mxfp8"), fl.quantize(x, "fp8-block", block=(1, 128))):
        start, guarded = torch.randn(m, 131, device=device), Guarded(m, 131, torch.float32, device)
        fl.matmul(a, weight, bias=bias, out=guarded.out.copy_(start), accumulate=True)
        assert_product(guarded.out, a, weight, bias, start)
        guarded.assert_intact()


@pytest.mark.parametrize("name", NATIVE)
def test_a_token_depends_on_no_other(monkeypatch, device, name):
    use_path(monkeypatch, device, name)
    layer = fl.MXFP8Linear(fl.quantize(uneven(64, 1000, device), "mxfp8"), batch_invariant=True, dtype=torch.float32)
    x = uneven(200, 1000, device, torch.float32)
    x[1], x[2, 5], x[-1] = 0, float("nan"), x[0]
    y = layer(x)
    assert torch.equal(y[0], layer(x[:1])[0])
    assert torch.equal(y[0], y[-1])
    assert (y[1] == 0).all()
    assert y.isnan().all(1).nonzero().tolist() == y.isnan().any(1).nonzero().tolist() == [[2]]


@pytest.mark.parametrize("name", FOLDING)
def test_matmul_never_folds(monkeypatch, device, name):
    use_path(monkeypatch, device, name)
    weight, x = spread_out(133, 300, 20, device), uneven(3, 300, device)
    with pytest.raises(fl.Error, match="use the path 'weight-only'"):
        fl.matmul(x, weight)
    monkeypatch.delenv("FP8LINEAR_PATH")
    prefer_path(monkeypatch, name)
    for a in (x, fl.quantize(x, "mxfp8", offset=20)):
        assert_product(fl.matmul(a, weight), a, weight, path="weight-only")
