"""What the paths ampere, ada and weight-only promise, each forced on whatever GPU can run it."""

import logging
from functools import partial

import pytest
import torch

import fp8linear as fl
from fp8linear import ops
from fp8linear.cuda import compiler
from fp8linear.kernels.mma.configs import Chip, configs_of
from fp8linear.kernels.mma.dense import mma_gemm
from fp8linear.kernels.problem import Signature

from ..support.chips import need_path
from ..support.oracle import FP8, Guarded, assert_gemm, assert_product, uneven

pytestmark = pytest.mark.gpu

FLOATS = [torch.bfloat16, torch.float16, torch.float32]


def need(path, scheme="int8-block"):
    need_path(path)
    fl.select_path(scheme, path=path)  # raises if the self-check fails


def every_finite_code():
    """Each row holds all 254, in another order."""
    codes = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8, device="cuda")
    return torch.stack([codes.roll(row) for row in range(256)]).view(FP8)


@pytest.mark.parametrize("path", ["ada", "ampere", "weight-only"])
@pytest.mark.parametrize("m", [1, 16, 300])
def test_unit_scales_give_the_integer_gemm(path, m):
    need(path)
    a, b = (torch.randint(-128, 128, (rows, 1000), dtype=torch.int8, device="cuda") for rows in (m, 200))
    a[0], b[0], b[1] = -128, -128, 127  # the largest sums; the totals stay below 2^24
    unit = [fl.Quantized(codes, torch.ones(len(codes), 8, device="cuda"), (1, 128)) for codes in (a, b)]
    assert torch.equal(fl.matmul(*unit, out_dtype=torch.float32, path=path).double(), a.double() @ b.double().T)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("cls", [fl.BlockFP8Linear, fl.BlockInt8Linear])
def test_weight_only_returns_every_code(cls, dtype):
    codes = every_finite_code() if cls is fl.BlockFP8Linear else (torch.arange(256 * 254).cuda() % 256 - 128).char()
    codes = codes.view(256, 254)
    layer = cls.from_quantized(codes, torch.ones(2, 2, device="cuda"), path="weight-only", dtype=dtype)
    assert layer.path == "weight-only"
    assert layer.packed_codes.nbytes == 256 * 256
    identity = torch.eye(254, device="cuda", dtype=dtype)
    for m in (5, 254):
        assert torch.equal(layer(identity[:m]), codes.to(dtype).T[:m])


def test_weight_only_keeps_every_bit_of_fp32_inputs():
    codes = torch.eye(128, device="cuda").to(FP8)
    layer = fl.BlockFP8Linear.from_quantized(codes, torch.ones(1, 1).cuda(), path="weight-only", dtype=torch.float32)
    for m in (3, 200):
        x = uneven(m, 128, "cuda", torch.float32)
        assert torch.equal(layer(x), x)


@pytest.mark.parametrize(("n", "k"), [(128, 256), (130, 160)])
@pytest.mark.parametrize("lowest", [120, 1, 243])
def test_weight_only_gives_each_32_columns_their_own_exponent(n, k, lowest):
    scales = (lowest + (3 * torch.arange(n)[:, None] + torch.arange(k // 32)) % 11).to("cuda", torch.uint8)
    layer = fl.MXFP8Linear.from_quantized(torch.ones(n, k, device="cuda").to(FP8), scales, path="weight-only")
    expected = scales.view(torch.float8_e8m0fnu).float().repeat_interleave(32, dim=1).T
    for m in (7, k):
        assert torch.equal(layer(torch.eye(m, k, device="cuda", dtype=torch.bfloat16)).float(), expected[:m])
    assert torch.equal(layer.state_dict()["weight_scale"], scales)


@pytest.mark.parametrize("path", ["ampere", "weight-only"])
@pytest.mark.parametrize(("start", "stop"), [(0, 700), (40, 571)])
def test_mxfp8(path, start, stop):
    weight = fl.quantize(uneven(333, 700, "cuda"), "mxfp8").columns(start, stop)
    layer = fl.MXFP8Linear(weight, path=path)
    for m in (3, 200):
        x = uneven(m, stop - start, "cuda")
        assert_product(layer(x), x, weight if path == "weight-only" else layer.quantized(), path=path)
        assert_product(fl.matmul(x, weight, path=path), x, weight, path=path)


def test_ampere_says_what_reencoding_costs(caplog):
    need("ampere")  # whose self-check logs too
    codes = every_finite_code()
    codes.view(torch.uint8)[0, :2] = torch.tensor([448.0, 1.0]).to(FP8).view(torch.uint8)
    with caplog.at_level(logging.INFO, "fp8linear"):
        layer = fl.BlockFP8Linear.from_quantized(codes, torch.ones(2, 2, device="cuda"), path="ampere")
    assert (type(layer), layer.path) == (fl.BlockInt8Linear, "ampere")
    y = layer(torch.eye(254, device="cuda")).T
    assert y[0, :2].tolist() == [pytest.approx(448), 0]
    (line,) = caplog.messages
    assert f"{100 * (y - codes.float()).norm() / codes.float().norm():.2f}%" in line
    assert "weight-only" in line


@pytest.mark.parametrize("path", ["ada", "ampere", "weight-only"])
@pytest.mark.parametrize(("n", "k"), [(17408, 5120), (5120, 3072)])
def test_large_layers(path, n, k):
    need(path)
    layer = fl.BlockFP8Linear(fl.quantize(uneven(n, k, "cuda"), "fp8-block"), path=path)
    for m in (1, 3, 16, 65, 512, 4096):
        x = uneven(m, k, "cuda")
        assert_product(layer(x)[-600:], x[-600:], layer.quantized(), path=path)


@pytest.mark.parametrize("path", ["ada", "ampere", "weight-only"])
@pytest.mark.parametrize("scheme", ["fp8-block", "int8-rotated"])
def test_plain_tokens_accumulate_with_a_bias(path, scheme):
    need(path)
    weight, bias = fl.quantize(uneven(131, 300, "cuda"), scheme), torch.randn(131, device="cuda")
    for m in (3, 260):
        x, start, guarded = uneven(m, 300, "cuda"), torch.randn(m, 131).cuda(), Guarded(m, 131, torch.float32, "cuda")
        fl.matmul(x, weight, bias=bias, out=guarded.out.copy_(start), accumulate=True, path=path)
        assert_product(guarded.out, x, weight, bias, start, path)
        guarded.assert_intact()


@pytest.mark.parametrize(
    ("path", "scheme", "block", "n", "k", "dtype"),
    [
        ("ampere", "int8-block", (128, 128), 584, 4304, torch.bfloat16),
        ("ampere", "int8-rotated", (1, 128), 333, 2349, torch.float32),
        ("ada", "fp8-block", (1, 128), 584, 2344, torch.float16),
        ("weight-only", "fp8-block", (128, 128), 333, 4304, torch.bfloat16),
        ("weight-only", "mxfp8", (1, 32), 584, 1101, torch.float32),
    ],
)
def test_every_config_on_ragged_edges(path, scheme, block, n, k, dtype):
    """The configs of the A100 and of the smaller chips, as far as this GPU has room, whatever would be picked."""
    need(path, scheme)
    weight, bias = fl.quantize(uneven(n, k, "cuda"), scheme, block=block), torch.randn(n, device="cuda", dtype=dtype)
    codes, scales, layout = ops.pack(weight, path=path)
    index, room = codes.device.index, torch.cuda.get_device_properties(codes.device).shared_memory_per_block_optin
    bind = partial(mma_gemm, layout, Signature(dtype, dtype, dtype), path == "weight-only", Chip.of(index), index)
    operands, chips = bind().routes[0].operands, [Chip.described(capability, 1, "") for capability in ((8, 0), (8, 6))]
    configs = {config for chip in (*chips, Chip.of(index)) for config in configs_of(chip, operands)}
    gemms = {config: bind(config) for config in configs if config.shared(operands) <= room}
    compiler.build_all(source for gemm in gemms.values() for source in gemm.sources())
    for m in (5, 301):
        x = uneven(m, k, "cuda", dtype)
        for config, gemm in gemms.items():
            assert_gemm(gemm, x, weight, (codes, scales), bias, path, config)


@pytest.mark.parametrize("block", [(128, 128), (1, 128)])
@pytest.mark.parametrize("widened", [False, True])
def test_every_config_with_a_scale_for_128_tokens(block, widened):
    path, chip = "weight-only" if widened else "ampere", Chip.of(torch.cuda.current_device())
    weight = fl.quantize(uneven(333, 1104, "cuda"), "int8-block", block=block)
    x = fl.quantize(uneven(301, 1104, "cuda"), "int8-block")
    codes, scales, layout = ops.pack(weight, path=path)
    signature = Signature(torch.int8, torch.float32, scale_rows=128)
    bind = partial(mma_gemm, layout, signature, widened, chip, codes.device.index)
    for config in configs_of(chip, bind().routes[0].operands):
        out = scales.new_full((301, 333), float("nan"))
        bind(config).linear_quantized(x, codes, scales, None, out)
        assert_product(out, x, weight, path=path)
