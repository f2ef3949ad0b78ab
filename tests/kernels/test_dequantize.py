"""The kernel that dequantizes a packed weight must give the bits of `unpack(...).dequantize(dtype)`."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fp8linear as fl
from fp8linear import ops
from fp8linear.kernels import dequantize
from fp8linear.ops import moe_gradient
from fp8linear.ops.packed_experts import backend_of, pack_experts, unpack_experts
from fp8linear.quant.schemes import FLOAT_DTYPES, FP8_BLOCK, INT8_BLOCK, MXFP8, SCHEMES, WHOLE

from ..support.experts import random_experts
from ..support.oracle import uneven
from ..support.sass import disassemble_all, disassemble_with, needs_compiler, needs_nvrtc
from ..support.simulator import CHIPS, Simulator, needs_simulator

BF16 = torch.bfloat16
sizes = st.one_of(st.integers(1, 300), st.sampled_from([8, 48, 128, 192, 256, 640]))
starts = st.one_of(st.just(0), st.integers(1, 200), st.sampled_from([16, 32, 64, 96, 192]))


@pytest.fixture(
    params=[
        pytest.param("cuda", marks=pytest.mark.gpu),
        *(pytest.param(name, marks=needs_simulator) for name in ("hopper", "ada", "weight-only")),
    ]
)
def place(request, monkeypatch):
    """A device and a path. The three simulated paths have all the packings between them."""
    if request.param == "cuda":
        return "cuda", "auto"
    Simulator(monkeypatch, CHIPS[request.param])
    return "cpu", request.param


def assert_same_bits(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert torch.equal(result.contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8))


def assert_dense(weight, path, dtype):
    codes, scales, layout = ops.pack(weight, path=path)
    result = torch.ops.fp8linear.dequantize(codes, scales, layout.key, dtype)
    assert isinstance(ops.dequantize.bind(layout.key, codes.device, dtype), dequantize.Dequantizer)
    assert_same_bits(result, ops.unpack(codes, scales, layout).dequantize(dtype))


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
@settings(max_examples=20)
@given(data=st.data(), n=sizes, k=sizes, row=starts, column=starts, beyond=st.integers(0, 130))
def test_a_shard_of_a_layer(place, scheme, data, n, k, row, column, beyond):
    (device, path), block = place, data.draw(st.sampled_from(scheme.blocks))
    whole = fl.quantize(uneven(row + n, column + k + beyond, device), scheme.name, block=block)
    assert_dense(whole.rows(row, row + n).columns(column, column + k), path, BF16)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("scheme", [FP8_BLOCK, INT8_BLOCK], ids=["fp8", "int8"])
def test_every_code_in_the_other_types(place, scheme, dtype):
    device, path = place
    codes = torch.arange(256, device=device).to(torch.uint8).repeat(3, 1)
    codes[:, 127::128] = 0 if scheme == FP8_BLOCK else codes[:, 127::128].clone()  # E4M3's NaNs
    scales = torch.tensor([[1e-41, 3e-8], [0.37, 1.0], [0.0, 1e4]], device=device)
    assert_dense(fl.Quantized(codes.view(scheme.code_dtype), scales, (1, 128)), path, dtype)


def test_the_smallest_and_the_largest_exponents(place):
    device, path = place
    codes = torch.randint(127, (4, 128), dtype=torch.uint8, device=device).view(MXFP8.code_dtype)
    exponents = torch.tensor([0, 1, 40, 60], dtype=torch.uint8, device=device)[:, None].repeat(1, 4)
    for shift in (0, 180):
        assert_dense(fl.Quantized(codes, exponents + shift, MXFP8.block), path, BF16)


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
@settings(max_examples=15)
@given(data=st.data(), hidden=sizes, inner=sizes, start=starts, kind=st.sampled_from(["gated", "plain", "interleaved"]))
def test_a_shard_of_experts(place, scheme, data, hidden, inner, start, kind):
    (device, path), block = place, data.draw(st.sampled_from(scheme.stored_blocks))
    start = 0 if kind == "interleaved" or block[1] == WHOLE else start
    stored = random_experts(2, hidden, inner, device, scheme.name, block, kind != "plain", start, kind == "interleaved")
    packed = pack_experts(stored, path=path)
    for which in ("up", "down"):
        (codes, scales, _), key = getattr(packed, which), packed.layout.key
        stack, grid = (
            moe_gradient.bind(key, which, codes.device, BF16).dequantize(codes, scales),
            packed.layout.grid(which),
        )
        assert not stack[:, grid.n :].any()
        result = backend_of(key).arrangement(which).columns.undo(stack[:, : grid.n])
        expected = getattr(unpack_experts(packed), which).dequantize(BF16)
        assert_same_bits(result.narrow(2, grid.margins[0], grid.inputs), expected)


def test_fp64_and_tensors_of_another_layout(place):
    device, path = place
    weight = fl.quantize(uneven(40, 200, device), "int8-block")
    (codes, scales, layout), other = ops.pack(weight, path=path), ops.pack(weight.rows(0, 8), path=path)
    result = torch.ops.fp8linear.dequantize(codes, scales, layout.key, torch.float64)
    assert_same_bits(result, weight.dequantize(torch.float64))
    with pytest.raises(fl.Error, match="belong to this layout"):
        torch.ops.fp8linear.dequantize(other.codes, other.scales, layout.key, BF16)


@needs_compiler
def test_the_kernel_moves_whole_vectors_and_does_not_spill(sample):
    cases = sample(list(itertools.product(["sm_80", "sm_90"], SCHEMES.values(), FLOAT_DTYPES, [False, True])))
    sources = {dequantize.source_for(*case): case[3] for case in cases}
    for source, machine in disassemble_all(sources).items():
        assert machine.stack_bytes == 0, source
        assert machine.code.rindex("LDG.E.EF.128") < machine.code.index("SHFL"), f"{source} waits between its loads"
        assert not sources[source] or machine.count(r"STG\.E\.128") == machine.count("STG"), source


@needs_compiler
@needs_nvrtc("12.6")
def test_the_oldest_compiler_builds_it():
    sources = [dequantize.source_for("sm_90", scheme, BF16, True) for scheme in SCHEMES.values()]
    assert [machine.stack_bytes for machine in disassemble_with("12.6", sources).values()] == [0] * len(sources)
