import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fp8linear as fl
from fp8linear import ops
from fp8linear.quant import reference
from fp8linear.quant.quantized import code_values, true_run
from fp8linear.quant.schemes import CHANNEL, SCHEMES

from ..support.oracle import FP8, assert_same, uneven

FORMATS = [(name, block) for name, scheme in SCHEMES.items() for block in scheme.blocks]
UNROTATED = [form for form in FORMATS if not SCHEMES[form[0]].rotated]
sizes = st.integers(1, 300)


@given(st.sampled_from(UNROTATED), sizes, sizes, st.integers(0, 31))
def test_error_is_at_most_half_a_step(form, rows, columns, offset):
    scheme, block = form
    x = uneven(rows, columns, "cpu", torch.float32)
    q = fl.quantize(x, scheme, block=block, offset=offset)
    unit = fl.Quantized(torch.ones_like(x).to(q.codes.dtype), q.scales, block, q.offset).dequantize()
    half_step = unit / 2 if scheme == "int8-block" else torch.maximum(x.abs() / 16, unit / 1024)
    assert ((q.dequantize() - x).abs() <= half_step * 1.001).all()
    assert q.codes.float().abs().max() >= (224 if scheme == "mxfp8" else SCHEMES[scheme].largest_code)


@given(sizes, sizes, st.integers(0, 127))
def test_an_offset_is_leading_zeros(rows, columns, offset):
    x = uneven(rows, columns, "cpu")
    padded = fl.quantize(torch.nn.functional.pad(x, (offset, 0)), "fp8-block")
    assert_same(fl.quantize(x, "fp8-block", offset=offset), padded.columns(offset, offset + columns))


@given(st.sampled_from(FORMATS), st.data())
def test_any_shard_keeps_its_values(form, data):
    q = fl.quantize(uneven(400, 400, "cpu"), form[0], block=form[1])
    (top, bottom), (left, right) = (
        sorted(data.draw(st.sets(st.integers(0, 400), min_size=2, max_size=2))) for _ in "ab"
    )
    assert torch.equal(q.rows(top, bottom).columns(left, right).dequantize(), q.dequantize()[top:bottom, left:right])


@given(st.lists(st.sampled_from([1, 64, 128, 192, 256]), min_size=1, max_size=4))
def test_joined_parts_keep_their_values(heights):
    parts = [fl.quantize(uneven(height, 130, "cpu"), "fp8-block") for height in heights]
    assert torch.equal(fl.concatenate(parts).dequantize(), torch.cat([part.dequantize() for part in parts]))


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 20)), min_size=1, max_size=3))
def test_cuts_at_multiples_of_16_rows_leave_runs_that_share_scales(cuts):
    whole = fl.quantize(uneven(640, 130, "cpu"), "fp8-block")
    joined = fl.concatenate([whole.rows(16 * start, 16 * (start + count)) for start, count in cuts])
    keeps_blocks = all(start % 8 == 0 for start, _ in cuts) and all(count % 8 == 0 for _, count in cuts[:-1])
    assert joined.block == ((128, 128) if keeps_blocks else (1, 128))
    assert true_run(joined) == joined.run
    assert joined.block[0] * joined.run >= 16


def test_a_run_that_the_scales_belie_is_dropped():
    shard = fl.quantize(uneven(400, 130, "cpu"), "fp8-block").rows(64, 400)
    assert ops.pack(shard).layout.run == 64
    shard.scales[70, 1] *= 2
    assert ops.pack(shard).layout.run == 1


@pytest.mark.parametrize("scheme", ["fp8-block", "int8-rotated"])
def test_scales_by_row_join_scales_by_block(scheme):
    parts = [fl.quantize(uneven(40, 300, "cpu"), scheme, block=block) for block in ("channel", None, "channel")]
    assert torch.equal(fl.concatenate(parts).dequantize(), torch.cat([part.dequantize() for part in parts]))
    assert fl.concatenate(parts[::2]).block == CHANNEL


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (200,), (200, 1)])
def test_stored_scales_by_row_or_by_tensor(shape):
    codes, scales = uneven(200, 300, "cpu").to(FP8), torch.rand(shape)
    weight = fl.Quantized.from_checkpoint(SCHEMES["fp8-block"], codes, scales)
    assert weight.block == CHANNEL
    assert torch.equal(weight.dequantize(), codes.float() * scales.reshape(-1, 1))


def test_every_code_widens_exactly():
    codes = torch.arange(256, dtype=torch.uint8).view(FP8)
    torch.testing.assert_close(code_values(codes), codes.float(), rtol=0, atol=0, equal_nan=True)


def test_a_large_matrix_is_quantized_like_its_parts():
    x = uneven(1100, 4200, "cpu")
    assert_same(fl.quantize(x, "fp8-block").rows(1024, 1100), fl.quantize(x[1024:], "fp8-block"))


@pytest.mark.parametrize(("maximum", "byte"), [(480.0, 128), (448.0, 127), (150.0, 126), (448.001, 128), (0.0, 0)])
def test_mx_exponents_round_up(maximum, byte):
    assert fl.quantize(torch.full((1, 32), maximum), "mxfp8").scales.item() == byte


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["fp8-block", "int8-block", "int8-rotated"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("block", [(1, 128), CHANNEL], ids=["1x128", "channel"])
def test_the_kernel_gives_the_reference_bytes(scheme, dtype, block):
    small = [(1, 1, 0), (37, 576, 0), (5, 301, 0), (9, 200, 64), (9, 200, 3)]
    for rows, columns, offset in [*small, (4, 8328, 0), (4, 32768, 0), (1001, 4304, 0)]:
        if SCHEMES[scheme].rotated or block == CHANNEL:
            columns, offset = columns + offset, 0
        x = uneven(rows, columns, "cuda", dtype)
        x[0, :128] = 0
        x[1:2] *= torch.finfo(dtype).smallest_normal
        x[2:3] *= torch.finfo(dtype).max / 1000
        expected = reference.quantize(x.cpu(), SCHEMES[scheme], block, offset)
        assert_same(fl.quantize(x, scheme, block=block, offset=offset), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(4, 4), "fp4"), "unknown scheme 'fp4'"),
        ((torch.ones(4, 4, dtype=torch.int32), "fp8-block"), "torch.int32"),
        ((torch.ones(4), "fp8-block"), "pass a matrix"),
        (([1.0], "fp8-block"), "pass a tensor"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(fl.Error, match=message):
        fl.quantize(*arguments)
