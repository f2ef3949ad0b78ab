"""Layers, tensors, operators and environment variables, used as the released docs and examples use them."""

import pytest
import torch
from torch import nn

import fp8linear as fl
import fp8linear.ops
from fp8linear import fusion

from .common import CLASSES, SCALE_NAMES, describe_weight, distance

each_scheme = pytest.mark.parametrize("scheme", CLASSES)
BOUND = 0.06  # against the unquantized product, from which FP8 is 4% off
PATHS = ["blackwell", "blackwell-rtx", "hopper", "cublaslt", "ada", "ampere", "weight-only", "reference"]


def operands(place):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).bfloat16().to(place) for shape in ((5, 256), (136, 256), (136,))]


def exact(x, w, bias=0):
    return x.float() @ w.float().T + bias


@each_scheme
def test_a_layer_from_a_linear(place, scheme):
    x, linear = operands(place)[0], nn.Linear(256, 136, device=place)
    layer = CLASSES[scheme].from_linear(linear, path="auto", block=None, batch_invariant=True)
    assert isinstance(layer, fl.QuantLinear)
    assert layer.path == fl.select_path(scheme, device=place).name
    assert distance(layer.dequantize(), linear.weight) < BOUND
    assert torch.equal(layer.quantized().dequantize(), layer.dequantize())
    assert torch.equal(layer.weight + 0, layer.dequantize())
    assert distance(layer(x.float()), linear(x.float())) < BOUND
    assert layer(x).dtype == torch.bfloat16
    with torch.autocast(place, torch.bfloat16):
        assert layer(x.float()).dtype == torch.bfloat16
    before = describe_weight(layer.quantized())
    assert (layer.to(torch.float16).dtype, layer.bias.dtype, layer(x.half()).dtype) == (torch.float16,) * 3
    assert describe_weight(layer.quantized()) == before
    assert layer.to("cpu").path == "reference"


@each_scheme
def test_a_layer_from_a_checkpoints_tensors(scheme):
    x, w, bias = operands("cpu")
    q = fl.quantize(x=w, scheme=scheme, block=None, offset=0)
    layer = CLASSES[scheme].from_quantized(codes=q.codes, scales=q.scales, bias=bias, path="auto", dtype=None, offset=0)
    assert describe_weight(layer.quantized()) == describe_weight(q)
    assert list(layer.state_dict()) == ["weight", SCALE_NAMES[scheme], "bias"]
    assert layer.reencoded_from is None
    other = CLASSES[scheme].from_linear(linear=nn.Linear(256, 136, dtype=torch.bfloat16))
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other(x), layer(x))
    assert torch.equal(CLASSES[scheme](q, bias)(x), layer(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu])
@pytest.mark.parametrize("height", [1, 128])
def test_scales_of_each_type_tell_their_block(dtype, height):
    codes = operands("cpu")[1].to(torch.float8_e4m3fn)
    scales = torch.full((-(-136 // height), 3), 0.25).to(dtype)
    layer = fl.BlockFP8Linear.from_quantized(codes, scales, None, dtype=torch.float16, offset=64)
    assert (layer.quantized().block, layer.quantized().offset, layer.dtype) == ((height, 128), 64, torch.float16)
    assert torch.equal(layer.dequantize(), codes.float() / 4)


def test_a_layer_compiles_and_passes_gradients(place):
    x = operands(place)[0].float().requires_grad_()
    layer = fl.BlockFP8Linear.from_linear(nn.Linear(256, 136, device=place), block=(1, 128))
    result = torch.compile(layer, fullgraph=True, dynamic=True, backend="eager")(x)
    assert torch.equal(result, layer(x))
    result.sum().backward()
    assert distance(x.grad, layer.dequantize().sum(0).expand(5, -1)) < 0.01
    assert torch.equal(layer.bias.grad, torch.full_like(layer.bias, 5))


@pytest.mark.gpu
def test_a_captured_graph_sees_a_new_weight():
    x, w, _ = operands("cuda")
    layer, other = (fl.BlockFP8Linear(fl.quantize(weight, "fp8-block")) for weight in (w, -w))
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = layer(x)
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert torch.equal(result, other(x))


@each_scheme
def test_matmul(place, scheme):
    x, w, bias = operands(place)
    a, b = fl.quantize(x, scheme, block=(1, 32 if scheme == "mxfp8" else 128)), fl.quantize(w, scheme)
    result = fl.matmul(a=a, b=b, bias=bias, out=None, accumulate=False, path="auto", batch_invariant=False)
    assert result.dtype == torch.bfloat16
    assert distance(result, exact(x, w, bias)) < BOUND
    assert fl.matmul(x, b, out_dtype=torch.float32, batch_invariant=True).dtype == torch.float32
    total = torch.zeros(5, 136, device=place)
    for _ in range(2):
        fl.matmul(a, b, out=total, accumulate=True)
    assert distance(total, 2 * exact(x, w)) < BOUND


def test_matmul_of_transposed_views(place):
    x, w, _ = operands(place)
    a, b = fl.quantize(x.T, "fp8-block", block=(128, 1)), fl.quantize(w.T, "fp8-block", block=(128, 128))
    assert distance(fl.matmul(a.T, b.T), exact(x, w)) < BOUND


@each_scheme
def test_shards_and_fused_layers(scheme):
    q = fl.quantize(operands("cpu")[1], scheme)
    assert (q.codes.shape, q.offset, q.rotated, q.margins) == ((136, 256), 0, scheme == "int8-rotated", (0, 0))
    assert q.scales.shape == (-(-136 // q.block[0]), 256 // q.block[1])
    shard = q.columns(start=100, stop=200)
    assert (shard.offset, shard.margins) == ((0, (100, 56)) if q.rotated else (100 % q.block[1], (0, 0)))
    torch.testing.assert_close(shard.dequantize(), q.dequantize()[:, 100:200])
    joined = fl.concatenate(parts=[q.rows(start=0, stop=50), q.rows(50, 136)])
    assert isinstance(joined, fl.Quantized)
    torch.testing.assert_close(joined.dequantize(), q.dequantize())


@pytest.mark.parametrize("rounding", ["up", "down"])
def test_quantize_mxfp8(place, rounding):
    w = operands(place)[1]
    assert fl.quantize_mxfp8(w)[1] is None
    assert fl.quantize_mxfp8(w, rows=False, columns=True)[0] is None
    plain = fl.quantize_mxfp8(x=w, rows=True, columns=True, rounding=rounding, swizzled=False)
    swizzled = fl.quantize_mxfp8(w, columns=True, rounding=rounding, swizzled=True)
    assert [q.block for q in plain] == [(1, 32), (32, 1)]
    for q, tiled in zip(plain, swizzled, strict=True):
        assert distance(q.dequantize(), w) < BOUND
        assert isinstance(tiled, fl.Swizzled)
        assert tiled.scales.dim() == 1
        assert describe_weight(tiled.plain()) == describe_weight(q)


def test_the_operators(place):
    x, w, bias = operands(place)
    codes, scales, layout = fp8linear.ops.pack(weight=fl.quantize(w, "int8-block"))
    assert describe_weight(fp8linear.ops.unpack(codes, scales, layout)) == describe_weight(fl.quantize(w, "int8-block"))
    fp8linear.ops.prepare(layout, x.device, x.dtype, bias.dtype)
    assert distance(torch.ops.fp8linear.linear(x, codes, scales, bias, layout.key), exact(x, w, bias)) < BOUND
    for block in ((1, 128), (128, 128)):
        a = fl.quantize(x, "int8-block", block=block)
        result = torch.ops.fp8linear.linear_quantized(a.codes, a.scales, codes, scales, None, layout.key, torch.float16)
        assert result.dtype == torch.float16
        assert distance(result, exact(x, w)) < BOUND


def test_the_fused_operators(place):
    x, w, bias = operands(place)
    codes, scales, layout = fp8linear.ops.pack(fl.quantize(w, "fp8-block"))
    residual, gains = x.flip(0), x[0].abs()

    def run(device):
        weight = (codes.to(device), scales.to(device), bias.to(device), layout.key)
        gated = torch.ops.fp8linear.gate_linear(torch.cat([x, residual], 1).to(device), *weight)
        return gated, *torch.ops.fp8linear.norm_linear(
            x.to(device), residual.to(device), gains.to(device), 1e-6, *weight
        )

    assert [result.shape for result in run("meta")] == [(5, 136), (5, 136), (5, 256)]
    can = [fusion.can_fuse(step, layout.key, torch.bfloat16) for step in ("gate", "norm")]
    assert can == [layout.path in ("blackwell", "blackwell-rtx", "hopper", "ada", "ampere")] * 2
    if not all(can):
        with pytest.raises(fl.Error):
            run(place)
        return
    gated, normed, total = run(place)
    assert torch.equal(total, x + residual)
    assert distance(gated, exact(nn.functional.silu(x) * residual, w, bias)) < BOUND
    assert distance(normed, exact(nn.functional.rms_norm(total, (256,), gains, 1e-6), w, bias)) < BOUND


def test_select_path():
    chosen = fl.select_path("fp8-block", capability=(8, 6), nvrtc=(13, 0))
    assert isinstance(chosen, fl.Selection)
    assert (chosen.name, chosen.target, type(chosen.reason)) == ("ampere", "sm_86", str)
    for name, capability in zip(PATHS, [(10, 0), (12, 0), (9, 0), (10, 0), *[(9, 0)] * 4], strict=True):
        assert fl.select_path("mxfp8", capability=capability, nvrtc=(13, 0), path=name).name == name


def test_the_environment_forces_a_path(monkeypatch):
    monkeypatch.setenv("FP8LINEAR_PATH", "weight-only")
    assert fl.select_path("fp8-block", capability=(9, 0)).name == "weight-only"
    with pytest.raises(fl.Error, match="weight-only"):
        fl.BlockFP8Linear.from_linear(nn.Linear(8, 8))
    assert fl.BlockFP8Linear.from_linear(nn.Linear(8, 8), path="reference").path == "reference"


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["full", "untimed", "off"])
def test_the_self_check_takes_its_modes(monkeypatch, mode):
    monkeypatch.undo()  # the card's own path: a child process cannot check one that runs on twins
    monkeypatch.setenv("FP8LINEAR_SELF_CHECK", mode)
    assert fl.select_path("fp8-block").name != "reference"


def test_errors_and_warnings_keep_their_kinds():
    assert issubclass(fl.SlowPathWarning, UserWarning)
    assert issubclass(fl.UnquantizedWarning, UserWarning)
    with pytest.raises(fl.Error):
        fl.quantize(torch.ones(2, 2), "no-such-scheme")
