"""Every dialect loads exactly, 16-bit weights are quantized as they come, and a bad checkpoint stops the load."""

import gc
import weakref

import pytest
import torch

import fp8linear as fl
from fp8linear.quant.schemes import CHANNEL

from ..engines.checkpoints import FP8, INT8, MX, compressed_tensors
from .harness import OneLayer, column, dialect_config, gate_up, qkv, row, stored
from .pieces import as_rank, held, load_dummy, random_weight

N, K = 208, 352  # over two ranks, both are cut inside a block of 128 and inside one of 32
PER_TENSOR = {"quant_method": "fp8", "activation_scheme": "static"}

DIALECTS = {  # the config; the scales' name, type and shape; the rows and columns that one covers
    "fp8": (FP8, "weight_scale_inv", torch.bfloat16, (2, 3), (128, 128)),
    "fp8-e8m0": (FP8 | {"scale_fmt": "ue8m0"}, "weight_scale_inv", torch.uint8, (2, 3), (128, 128)),
    "fp8-rows": (FP8 | {"weight_block_size": [1, 128]}, "weight_scale_inv", torch.float16, (N, 3), (1, 128)),
    "fp8-tensor": (PER_TENSOR, "weight_scale", torch.float32, (), (N, K)),
    "fp8-tensor-transformers": (PER_TENSOR, "weight_scale_inv", torch.float32, (1,), (N, K)),
    "channel": (compressed_tensors(strategy="channel"), "weight_scale", torch.bfloat16, (N, 1), (1, K)),
    "mxfp8-compressed": (MX, "weight_scale", torch.uint8, (N, 11), (1, 32)),
    "mxfp8": ({"quant_method": "mxfp8"}, "weight_scale_inv", torch.uint8, (N, 11), (1, 32)),
    "int8": (INT8, "weight_scale_inv", torch.float32, (2, 3), (128, 128)),
    "modelopt": (
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"},
        "weight_scale",
        torch.float32,
        (2, 1, 3, 1),
        (128, 128),
    ),
}


@pytest.mark.parametrize("name", DIALECTS)
def test_a_dialect_loads_exactly(name):
    dialect, scale_name, dtype, shape, (height, width) = DIALECTS[name]
    codes = torch.randint(-15, 16, (N, K)).to(torch.int8 if dialect is INT8 else torch.float8_e4m3fn)
    scales = torch.randint(120, 130, shape, dtype=dtype) if dtype == torch.uint8 else (torch.rand(shape) + 1).to(dtype)
    values = 2 ** (scales.float() - 127) if dtype == torch.uint8 else scales.float()
    values = values.view(-(-N // height), -1).repeat_interleave(height, 0).repeat_interleave(width, 1)
    weight = codes.float() * values[:N, :K]

    def tensors(*layers):
        leaves = {"weight": codes, scale_name: scales} | ({"input_scale": torch.ones(())} if height == N else {})
        return {f"{layer}.{leaf}": tensor for layer in layers for leaf, tensor in leaves.items()}

    config = dialect_config(dialect)
    with as_rank(1, 2):
        by_rows = OneLayer(gate_up(K, (N, N)), config).load(tensors("gate_proj", "up_proj"))
    assert torch.equal(held(by_rows).dequantize(), weight[N // 2 :].repeat(2, 1))
    with as_rank(1, 2):
        by_columns = OneLayer(row(K, N, reduce_results=False), config).load(tensors("proj"))
    assert (held(by_rows).block == held(by_columns).block == CHANNEL) == (width == K)
    assert torch.equal(held(by_columns).dequantize(), weight[:, K // 2 :])
    x = torch.eye(K // 2, dtype=torch.bfloat16)
    torch.testing.assert_close(by_columns(x).T.float(), weight[:, K // 2 :], rtol=2**-7, atol=0)


def attention_tensors():
    return stored(**{f"{part}_proj": random_weight(128, 128, seed) for seed, part in enumerate("qkv")})


@pytest.mark.parametrize("name", ["k_proj.weight", "v_proj.weight_scale_inv"])
def test_a_missing_tensor_is_named(name):
    tensors = attention_tensors()
    del tensors[name]
    with pytest.raises(fl.Error, match=f"^{name} never reached"):
        OneLayer(qkv(128, 128, 1, 1)).load(tensors)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("k_proj.weight_scale_inv", torch.ones(2, 1), r"k_proj.weight_scale_inv: the scales have shape \(2, 1\)"),
        ("k_proj.weight_scale_inv", torch.ones(1, 1).long(), "k_proj.weight_scale_inv: .* torch.int64"),
        ("k_proj.weight_scale_inv", torch.full((1, 1), torch.nan), "qkv_proj: a weight scale is NaN"),
        ("q_proj.weight", torch.ones(128, 128).bfloat16(), 'k_proj.weight: .* holds torch.bfloat16.*"ignore"'),
        ("q_proj.weight", random_weight(128, 256).codes, r"q_proj.weight: it has shape \(128, 256\)"),
        ("q_proj.weight", torch.full((128, 128), torch.nan).to(torch.float8_e4m3fn), "qkv_proj: a weight code is NaN"),
    ],
)
def test_a_bad_tensor_is_named(name, tensor, message):
    with pytest.raises(fl.Error, match=message):
        OneLayer(qkv(128, 128, 1, 1)).load(attention_tensors() | {name: tensor})


def test_codes_are_never_quantized_as_if_they_were_weights():
    with pytest.raises(fl.Error, match=r"proj.weight: it is stored as torch.float8_e4m3fn, .* the config leaves"):
        OneLayer(column(128, 128), dialect_config(None)).load({"proj.weight": random_weight(128, 128).codes})


def test_an_ignored_layer_of_a_quantized_checkpoint_loads_as_it_is():
    parts = {"gate_proj.weight": torch.randn(8, 16).bfloat16(), "up_proj.weight": torch.randn(8, 16).bfloat16()}
    model = OneLayer(gate_up(16, (8, 8)), dialect_config(FP8, {"ignore": ["gate_up_proj"]})).load(parts)
    assert torch.equal(model.layer.weight, torch.cat(list(parts.values())))


@pytest.mark.parametrize("dialect", [FP8, MX, INT8, PER_TENSOR, None])
def test_dummy_weights_need_no_checkpoint(dialect):
    model = load_dummy(OneLayer(qkv(256, 64, 3, 1), dialect_config(dialect, load_format="dummy")))
    out = model(torch.randn(2, 256).bfloat16())
    assert out.isfinite().all()
    assert out.any()


@pytest.mark.parametrize("scheme", ["fp8-block", "int8-block", "mxfp8"])
def test_a_16_bit_layer_is_quantized_as_soon_as_it_is_whole(scheme):
    gate, up = torch.randn(2, 192, 160).bfloat16()
    model = OneLayer(gate_up(160, (192, 192)), dialect_config(None, {"scheme": scheme}))
    model.load_weights([("gate_proj.weight", gate)])
    assert model.layer.weight.is_meta
    model.load_weights([("up_proj.weight", up)])
    assert model.layer.weight.untyped_storage().nbytes() == 2 * 192 * 160
    weight = held(model.load({}))
    assert weight.scheme.name == scheme
    assert torch.equal(weight.dequantize(), torch.cat([fl.quantize(part, scheme).dequantize() for part in (gate, up)]))


def test_a_bad_16_bit_layer_is_named():
    config, weight = dialect_config(None), torch.ones(8, 16).bfloat16()
    with pytest.raises(fl.Error, match=r"^up_proj.weight never reached"):
        OneLayer(gate_up(16, (8, 8)), config).load({"gate_proj.weight": weight})
    with pytest.raises(fl.Error, match=r"^proj.weight never reached"):
        OneLayer(column(16, 8), config).load({})
    with pytest.raises(fl.Error, match="proj: the weight holds NaN or infinite"):
        OneLayer(column(16, 8), config).load({"proj.weight": weight / 0})


def test_a_dropped_model_is_freed():
    layer = weakref.ref(OneLayer(column(16, 8)).load(stored(proj=random_weight(8, 16))).layer)
    gc.collect()
    assert layer() is None


def test_one_line_is_logged_when_the_last_layer_has_loaded(log):
    config, tensors = dialect_config(), stored(proj=random_weight(1024, 1024))
    first, second = OneLayer(column(1024, 1024), config), OneLayer(column(1024, 1024), config)
    first.load(tensors)
    assert log() == []
    second.load(tensors).load({})
    assert log() == [
        "fp8linear: 2 linear layers run fp8-block on path reference (the layer is not on an NVIDIA GPU); "
        "their weights take 2.0 MiB, saving 2.0 MiB"
    ]


def test_a_pattern_that_matches_nothing_is_reported(log):
    config = dialect_config(FP8, {"ignore": ["porj"], "fuse_inputs": ["proj"]})
    OneLayer(column(128, 8), config).load(stored(proj=random_weight(8, 128)))
    assert "1 take inputs quantized by vLLM" in log()[0]
    assert "the patterns ['porj'] in the options match no layer" in log()[1]
