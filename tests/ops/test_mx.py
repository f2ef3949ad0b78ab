import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fp8linear as fl
from fp8linear.kernels.mx_quantizer import source_for
from fp8linear.quant.schemes import FLOAT_DTYPES

from ..support.oracle import assert_product, assert_same, uneven
from ..support.sass import disassemble_all, needs_compiler


def test_shapes_and_strides(device):
    rows, columns = fl.quantize_mxfp8(uneven(512, 512, device), columns=True)
    assert (rows.scales.shape, columns.scales.shape) == ((512, 16), (16, 512))
    assert rows.codes.is_contiguous()
    assert columns.T.codes.is_contiguous()
    assert fl.quantize_mxfp8(uneven(4, 4, device))[1] is None
    assert fl.quantize_mxfp8(torch.ones(0, 40, device=device), swizzled=True)[0].dequantize().shape == (0, 40)


@pytest.mark.parametrize(
    ("value", "rounding", "scale", "code"),
    [
        (480.0, "up", 128, 240.0),
        (480.0, "down", 127, 448.0),
        (448.0, "up", 127, 448.0),
        (448.001, "up", 128, 224.0),
        (150.0, "up", 126, 288.0),
        (0.0, "up", 0, 0.0),
        (2.0**-130, "up", 0, 0.125),
        (-float("inf"), "up", 254, -448.0),
        (-float("nan"), "up", 255, float("nan")),
    ],
)
def test_exact_bytes(device, value, rounding, scale, code):
    expected = torch.tensor(code).to(torch.float8_e4m3fn).view(torch.uint8).item()
    for result in fl.quantize_mxfp8(torch.full((32, 32), value).to(device), columns=True, rounding=rounding):
        assert (result.scales == scale).all()
        assert (result.codes.view(torch.uint8) == expected).all()


@given(st.integers(1, 300), st.integers(1, 300))
def test_the_swizzled_order(height, width):
    x = uneven(height, width, "cpu")
    for plain, swizzled in zip(*(fl.quantize_mxfp8(x, columns=True, swizzled=s) for s in (False, True)), strict=True):
        assert_same(swizzled.plain(), plain)
        grid = plain.scales if plain.block == (1, 32) else plain.scales.T
        r, c = torch.meshgrid(torch.arange(len(grid)), torch.arange(grid.shape[1]), indexing="ij")
        places = ((r // 128) * -(-grid.shape[1] // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
        assert torch.equal(swizzled.scales[places], grid)
        assert swizzled.scales.count_nonzero() == grid.count_nonzero()


def test_columns_are_ready_for_a_product(device):
    a, x = uneven(20, 160, device), uneven(160, 72, device)
    weight = fl.quantize_mxfp8(x, rows=False, columns=True)[1].T
    assert_product(fl.matmul(a, weight, path="reference"), a, weight, path="reference")
    assert (weight.dequantize().T - x).norm() < 0.03 * x.norm()


@pytest.mark.parametrize("rounding", ["up", "down"])
@pytest.mark.parametrize("m", [3, 140])
def test_both_operands_in_mxfp8(device, rounding, m):
    """A weight's gradient: both come from columns."""
    a, b = (fl.quantize_mxfp8(uneven(200, width, device), columns=True, rounding=rounding)[1].T for width in (m, 72))
    assert_product(fl.matmul(a, b, out_dtype=torch.float32), a, b)
    with pytest.raises(fl.Error, match="quantized as fp8-block"):
        fl.matmul(a, fl.quantize(b.dequantize(), "fp8-block"))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize(("rounding", "swizzled"), [("up", False), ("down", True)])
def test_the_kernel_gives_the_reference_bytes(dtype, rounding, swizzled):
    for height, width in [(1, 1), (256, 384), (200, 168), (131, 77), (1024, 1000)]:
        x = uneven(height, width + 8, "cuda", dtype)[:, :width]
        x[:40, :40] = 0
        x[64:96] *= torch.finfo(dtype).smallest_normal
        x[100::50, 0], x[101::50, -1], x[102::50, 40 % width] = float("inf"), float("nan"), torch.finfo(dtype).max
        options = {"rounding": rounding, "swizzled": swizzled}
        expected = fl.quantize_mxfp8(x.cpu(), columns=True, **options)
        alone = fl.quantize_mxfp8(x, **options)[0], fl.quantize_mxfp8(x, rows=False, columns=True, **options)[1]
        for actual, wanted in zip((*fl.quantize_mxfp8(x, columns=True, **options), *alone), expected * 2, strict=True):
            assert torch.equal(actual.scales.cpu(), wanted.scales)
            assert torch.equal(actual.codes.view(torch.uint8).cpu(), wanted.codes.view(torch.uint8))


@pytest.mark.gpu
def test_a_matrix_too_large_for_l2_gets_the_same_bytes_either_way():
    x = uneven(torch.cuda.get_device_properties().L2_cache_size // 8192 * 8, 1032, "cuda")
    alone = fl.quantize_mxfp8(x)[0], fl.quantize_mxfp8(x, rows=False, columns=True)[1]
    for pair in zip(alone, fl.quantize_mxfp8(x, columns=True), strict=True):
        assert_same(*pair)


@needs_compiler
def test_the_kernel_does_not_spill():
    kinds = itertools.product((torch.bfloat16, torch.float32), (True, False))
    sources = [source_for("sm_90a", dtype, True, True, True, False, aligned, True) for dtype, aligned in kinds]
    for machine in disassemble_all(sources).values():
        assert machine.stack_bytes == 0
        assert machine.count(r"F2FP\S*E4M3") == 64


@pytest.mark.parametrize(("options", "message"), [({"rounding": "near"}, "'up' or 'down'"), ({"rows": False}, "one")])
def test_bad_options_are_named(options, message):
    with pytest.raises(fl.Error, match=message):
        fl.quantize_mxfp8(torch.ones(4, 4), **options)
