"""Layers and `matmul` give the right numbers, on the CPU, on each simulated path and on the GPU's own."""

import pytest
import torch

import fp8linear as fl
from fp8linear.nn.linear import layer_class

from ..support.oracle import FP8, Guarded, assert_product, held, ones_layer, uneven

pytestmark = pytest.mark.simulated

BLOCKWISE = [fl.BlockFP8Linear, fl.BlockInt8Linear, fl.RotatedInt8Linear]
SLOW = pytest.mark.slow_to_simulate
MORE_SHAPES = [(1, 64), (16, 4304), (576, 576), (192, 1536)]


def ones(m, k, device):
    return torch.ones(m, k, device=device, dtype=torch.bfloat16)


@pytest.mark.parametrize(("cls", "block"), [(cls, block) for cls in BLOCKWISE for block in cls.scheme.blocks])
@pytest.mark.parametrize(("n", "k"), [(333, 77), (1, 1), *(pytest.param(*shape, marks=SLOW) for shape in MORE_SHAPES)])
def test_ragged_shapes(device, path, cls, block, n, k):
    weight = fl.quantize(uneven(n, k, device), cls.scheme, block=block)
    layer = cls(weight)
    assert layer.path == path
    for m in (0, 1, 7, 16, 33, 100, 257, 1100):
        x = uneven(m, k, device)
        y = layer(x)
        assert y.shape == (m, n)
        assert_product(y, x, held(weight))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_types_and_bias(device, dtype):
    layer = fl.BlockFP8Linear.from_linear(torch.nn.Linear(520, 264, device=device, dtype=dtype))
    for m in (3, 40, 700):
        x = uneven(m, 520, device, dtype)
        y = layer(x)
        assert y.dtype == dtype
        assert_product(y, x, layer.quantized(), layer.bias)


@pytest.mark.parametrize("m", [4, 300])
def test_inputs_that_are_views(device, m):
    weight = fl.quantize(uneven(136, 256, device), "fp8-block")
    layer, wide = fl.BlockFP8Linear(weight), uneven(m, 1024, device)
    views = [
        wide[:, 256:512],
        wide[:, 3:259],
        wide[:, ::4],
        wide[::2, :256],
        wide[:1, :256].expand(m, 256),
        wide.flatten()[1 : 1 + m * 256].view(m, 256),
        wide.view(2, m // 2, 1024)[..., :256].transpose(0, 1),
        uneven(256, m, device).T,
        wide[0, :256],
    ]
    for x in views:
        y = layer(x)
        assert y.shape == (*x.shape[:-1], 136)
        assert_product(y, x, held(weight))


@pytest.mark.parametrize(("start", "stop"), [(64, 448), (100, 120), (131, 700)])
def test_shards_that_start_inside_a_block(device, start, stop):
    shard = fl.quantize(uneven(200, 700, device), "fp8-block").columns(start, stop)
    layer = fl.BlockFP8Linear(shard)
    assert torch.equal(layer.dequantize(), held(shard).dequantize())
    for m in (2, 150):
        x = uneven(m, stop - start, device)
        assert_product(layer(x), x, held(shard))
        assert_product(fl.matmul(x, shard), x, shard)


@pytest.mark.parametrize(("start", "stop"), [(64, 448), (100, 120), (256, 512), (131, 717), (650, 700)])
def test_shards_of_a_rotated_weight(device, start, stop):
    shard = fl.quantize(uneven(200, 717, device), "int8-rotated").columns(start, stop)
    layer = fl.RotatedInt8Linear(shard)
    assert torch.equal(layer.dequantize(), shard.dequantize())
    for m in (2, 150):
        x = uneven(m, stop - start, device)
        assert_product(layer(x), x, shard)
        assert_product(fl.matmul(x, shard), x, shard)


@pytest.mark.parametrize("m", [1, 200])
def test_short_edge_blocks_keep_the_full_block_size(device, m):
    y = ones_layer([[1.0, 2, 4], [2, 4, 8]], 192, 320, device)(ones(m, 320, device))
    assert (y[:, :128] == 640).all()
    assert (y[:, 128:] == 1280).all()


@pytest.mark.parametrize("m", [1, 200])
def test_fused_parts_keep_their_own_scales(device, m):
    parts = [(256, [[1.0], [2]]), (192, [[4.0], [8]]), (128, [[16.0]])]
    fused = fl.concatenate([ones_layer(scales, n, 128, device).quantized() for n, scales in parts])
    expected = torch.tensor([128, 256, 512, 1024, 2048]).repeat_interleave(torch.tensor([128, 128, 128, 64, 128]))
    assert (layer_class(fused.scheme)(fused)(ones(m, 128, device)).cpu() == expected).all()


@pytest.mark.parametrize("cls", [*BLOCKWISE, fl.MXFP8Linear])
@pytest.mark.parametrize("m", [2, 200])
def test_blocks_of_zeros_stay_zero(device, cls, m):
    linear = torch.nn.Linear(256, 256, device=device, dtype=torch.bfloat16).requires_grad_(False)
    linear.weight.zero_()[0, 0] = 1
    layer, x = cls.from_linear(linear), ones(m, 256, device)
    x[0], x[1, 128:] = 0, 0
    torch.testing.assert_close(layer.dequantize(), linear.weight.float(), rtol=1e-6, atol=1e-7 * cls.scheme.rotated)
    y = layer(x)
    assert torch.equal(y[0], linear.bias)
    assert torch.equal(y[1, 1:], linear.bias[1:])


@pytest.mark.parametrize("m", [1, 200])
def test_scales_are_never_rounded(device, m):
    codes = torch.full((128, 128), 448.0, device=device).to(FP8)
    layer = fl.BlockFP8Linear.from_quantized(codes, torch.tensor([[0.75]], device=device))
    assert (layer(ones(m, 128, device)) == 43008).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.uint8, torch.float8_e8m0fnu])
def test_scales_of_any_stored_type(device, dtype):
    exponent = torch.tensor([[125]], dtype=torch.uint8)
    scales = exponent.view(dtype) if dtype.itemsize == 1 else torch.tensor([[0.25]], dtype=dtype)
    assert (ones_layer(scales, 128, 128, device)(ones(1, 128, device)) == 32).all()


@pytest.mark.parametrize("cls", BLOCKWISE)
@pytest.mark.parametrize("m", [4, 200])
def test_nan_and_infinity_reach_their_own_rows_only(device, cls, m):
    layer, x = cls(fl.quantize(uneven(64, 384, device), cls.scheme)), uneven(m, 384, device)
    clean = layer(x)
    x[1, 5], x[2, 300] = float("nan"), float("inf")
    y = layer(x)
    assert y[1].isnan().all()
    assert (~y[2].isfinite() if layer.path == "weight-only" else y[2].isnan()).all()
    assert torch.equal(y[0], clean[0])
    assert torch.equal(y[3:], clean[3:])


def test_batch_invariant_bits(device):
    weight = fl.quantize(uneven(256, 7168, device), "fp8-block")
    layer, row = fl.BlockFP8Linear(weight, batch_invariant=True), uneven(1, 7168, device, torch.float32)
    alone = layer(row)[0]
    for m in (2, 17, 33, 129, 1024) if device == "cuda" else (2, 17):
        x = uneven(m, 7168, device, torch.float32)
        x[0] = x[-1] = row
        y = layer(x)
        assert torch.equal(y[0], alone)
        assert torch.equal(y[-1], alone)


@pytest.mark.parametrize("a_transposed", [False, True])
@pytest.mark.parametrize("b_transposed", [False, True])
@pytest.mark.parametrize("m", [5, 260])
def test_matmul_of_transposed_operands(device, a_transposed, b_transposed, m):
    def operand(rows, block, transposed):
        x = uneven(rows, 400, device)
        if transposed:
            return fl.quantize(x.T.contiguous(), "fp8-block", block=block[::-1]).T
        return fl.quantize(x, "fp8-block", block=block)

    a, b = operand(m, (1, 128), a_transposed), operand(136, (128, 128), b_transposed)
    assert_product(fl.matmul(a, b), a, b)


@pytest.mark.parametrize("scheme", ["fp8-block", "int8-block", "int8-rotated"])
@pytest.mark.parametrize(("m", "n"), [(3, 130), (260, 130), (260, 131)])
def test_matmul_accumulates(device, scheme, m, n):
    a, b = fl.quantize(uneven(m, 300, device), scheme), fl.quantize(uneven(n, 300, device), scheme, block=(1, 128))
    start, guarded = torch.randn(m, n, device=device), Guarded(m, n, torch.float32, device)
    assert fl.matmul(a, b, out=guarded.out.copy_(start), accumulate=True) is guarded.out
    assert_product(guarded.out, a, b, start=start)
    guarded.assert_intact()


@pytest.mark.parametrize("m", [3, 260])
def test_matmul_into_views(device, m):
    a = fl.quantize(uneven(m, 256, device), "fp8-block", block=(1, 128))
    b = fl.quantize(uneven(64, 256, device), "fp8-block")
    room = torch.zeros(m * 65, device=device, dtype=torch.bfloat16)
    for out in (room[1 : 1 + m * 64].view(m, 64), room.view(m, 65)[:, :64], room[: m * 64].view(64, m).T):
        assert torch.equal(fl.matmul(a, b, out=out.zero_()), fl.matmul(a, b))


@pytest.mark.parametrize("m", [3, 40])
def test_matmul_into_its_own_input(device, m):
    x, b = uneven(m, 512, device, torch.bfloat16), fl.quantize(uneven(512, 512, device), "fp8-block")
    expected = fl.matmul(x, b)
    assert fl.matmul(x, b, out=x) is x
    assert torch.equal(x, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("m", [3, 40, 260])
def test_matmul_of_a_plain_input_into_another_type(device, m, dtype):
    x, b = uneven(m, 300, device, torch.float16), fl.quantize(uneven(130, 300, device), "fp8-block")
    result = fl.matmul(x.requires_grad_(), b, out_dtype=dtype)
    assert (result.dtype, result.requires_grad) == (dtype, False)
    assert_product(result, x.detach(), b)


@pytest.mark.parametrize(("n", "k"), [(0, 256), (8, 0)])
def test_matmul_by_an_empty_matrix_gives_the_bias(n, k):
    x, b, bias = torch.ones(4, k), fl.quantize(torch.ones(n, k), "fp8-block"), torch.arange(float(n))
    for a in (x, fl.quantize(x, "fp8-block")):
        assert torch.equal(fl.matmul(a, b, bias=bias, out=torch.ones(4, n), accumulate=True), 1 + bias.expand(4, n))
        assert torch.equal(fl.matmul(a, b), torch.zeros(4, n, dtype=torch.bfloat16))


def test_matmul_under_a_compiler(device):
    x, b = uneven(5, 300, device), fl.quantize(uneven(130, 300, device), "fp8-block")
    assert torch.equal(torch.compile(lambda x: fl.matmul(x, b), backend="aot_eager")(x), fl.matmul(x, b))


@pytest.mark.parametrize("m", [3, 261])
def test_the_operator_takes_scales_in_either_order(device, m):
    weight = fl.quantize(uneven(256, 512, device), "fp8-block")
    layer, weight = fl.BlockFP8Linear(weight), held(weight)
    x = fl.quantize(uneven(m, 512, device), weight.scheme, block=(1, 128))
    padded_columns = torch.zeros(4, m + 3, device=device)[:, :m].T.copy_(x.scales)
    for scales in (x.scales.contiguous(), x.scales.T.contiguous().T, padded_columns):
        packed = (layer.packed_codes, layer.packed_scales, None, layer.layout.key)
        assert_product(torch.ops.fp8linear.linear_quantized(x.codes, scales, *packed, torch.bfloat16), x, weight)


def test_matmul_names_bad_operands():
    a, b = fl.quantize(torch.ones(4, 256), "fp8-block", block=(1, 128)), fl.quantize(torch.ones(8, 256), "fp8-block")
    for call, message in [
        (lambda: fl.matmul(a, b.columns(0, 128)), "same K"),
        (lambda: fl.matmul(a.T, b.T.columns(0, 4)), "before transposing"),
        (lambda: fl.matmul(a, fl.quantize(torch.ones(8, 256), "int8-block")), "quantized as int8-block"),
        (lambda: fl.matmul(a, b, accumulate=True), "nothing to add to"),
        (lambda: fl.matmul(a, b, out=torch.ones(4, 8).half(), accumulate=True), "torch.float32 out"),
        (lambda: fl.matmul(a, b, out=torch.ones(4, 9)), r"shape \(4, 8\)"),
        (lambda: fl.matmul(a, b, bias=torch.ones(3)), "pass 8 values"),
        (lambda: fl.matmul(a, b, out_dtype=torch.int32), "torch.int32"),
        (lambda: fl.matmul(a, b, path="hopper"), "not on an NVIDIA GPU"),
    ]:
        with pytest.raises(fl.Error, match=message):
            call()
