"""The rotation of `int8-rotated`, which is part of a stored format, and matrices quantized with it."""

import copy
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fp8linear as fl
from fp8linear.quant.rotation import rotate

from ..support.oracle import assert_product, assert_same, uneven

sizes = st.integers(1, 400)


def hadamard(size):
    """From the closed form, not the recursion that `rotate` uses."""
    signs = [[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
    return torch.tensor(signs, dtype=torch.float64) / size**0.5


@pytest.mark.parametrize(("k", "runs"), [(1, [1]), (256, [128, 128]), (192, [128, 64]), (205, [128, 64, 8, 4, 1])])
def test_the_matrix_is_the_documented_one(k, runs):
    expected = torch.block_diag(*map(hadamard, runs))
    torch.testing.assert_close(rotate(torch.eye(k, dtype=torch.float64)), expected, rtol=1e-14, atol=0)


@given(sizes, sizes)
def test_error_is_that_of_rounding_the_rotated_values(rows, columns):
    x = uneven(rows, columns, "cpu", torch.float32)
    q = fl.quantize(x, "int8-rotated")
    assert (q.codes.shape, q.scheme.name) == (x.shape, "int8-rotated")
    steps = q.scales.repeat_interleave(128, dim=1)[:, :columns]
    assert ((q.scaled_codes() - rotate(x)).abs() <= steps * 0.5001).all()
    assert ((q.dequantize() - x).norm(dim=1) <= steps.norm(dim=1) * 0.5001).all()


def test_an_outlier_no_longer_costs_its_neighbours_their_precision():
    x = torch.randn(64, 512)
    x[:, 5::128] = 100
    plain, rotated = (fl.quantize(x, name, block=(1, 128)).dequantize() - x for name in ("int8-block", "int8-rotated"))
    assert rotated.norm() < plain.norm() / 8


@given(st.lists(st.integers(1, 460), unique=True, max_size=4))
def test_shards_along_k_add_up_to_the_whole_layer(cuts):
    weight, x = fl.quantize(uneven(24, 461, "cpu"), "int8-rotated"), uneven(5, 461, "cpu", torch.float32)
    edges, total = [0, *sorted(cuts), 461], 0
    for start, stop in itertools.pairwise(edges):
        layer = fl.RotatedInt8Linear(weight.columns(start, stop))
        assert torch.equal(layer.dequantize(), weight.dequantize()[:, start:stop])
        total += layer(x[:, start:stop])
    exact = x @ weight.dequantize().T
    assert (total - exact).norm() < 0.012 * exact.norm()  # the rounding of the input alone


def test_a_shard_survives_copies_and_state_dicts(device):
    first, second = (fl.quantize(uneven(8, 400, device), "int8-rotated").columns(130, 300) for _ in range(2))
    layer, other = fl.RotatedInt8Linear(first), fl.RotatedInt8Linear(second)
    other.load_state_dict(layer.state_dict())
    for twin in (copy.deepcopy(layer), other, copy.deepcopy(layer).cpu().to(device)):
        assert twin.weight.shape == (8, 170)
        assert_same(twin.quantized(), first)


@pytest.mark.parametrize("m", [5, 260])
def test_transposed_operands(device, m):
    x, w = uneven(333, m, device), uneven(333, 136, device)
    a, b = (fl.quantize(matrix, "int8-rotated", block=(128, 1)) for matrix in (x, w))
    assert torch.equal(b.dequantize(), fl.quantize(w.T, "int8-rotated").dequantize().T)
    assert_product(fl.matmul(a.T, b.T), a.T, b.T)


def test_rotated_and_plain_codes_do_not_mix():
    x = uneven(4, 256, "cpu")
    plain, rotated = fl.quantize(x, "int8-block", block=(1, 128)), fl.quantize(x, "int8-rotated")
    layer = fl.BlockInt8Linear(plain)
    for call, message in [
        (lambda: fl.matmul(plain, rotated), "quantized as int8-rotated"),
        (lambda: fl.matmul(rotated, plain), "quantized as int8-block"),
        (lambda: fl.matmul(rotated.columns(3, 200), rotated.columns(3, 200)), "cut inside a block"),
        (lambda: fl.concatenate([plain, rotated]), "differ in scheme"),
        (lambda: fl.BlockInt8Linear(rotated), "use RotatedInt8Linear"),
        (lambda: layer.load_state_dict(fl.RotatedInt8Linear(rotated).state_dict()), "lacks weight_scale_inv"),
        (lambda: fl.quantize(x, "int8-rotated", offset=3), r"cut it with \.columns"),
        (lambda: fl.quantize(x, "int8-rotated", block=(128, 128)), "has no block"),
    ]:
        with pytest.raises(fl.Error, match=message):
            call()
