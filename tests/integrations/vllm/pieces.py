"""Layers that cut through scale blocks, and the check that one rank's piece of one is right."""

from contextlib import contextmanager
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.model_executor.model_loader import DummyModelLoader
from vllm.model_executor.model_loader.reload.lifecycle import finish_reload, start_reload

import fp8linear as fl
from fp8linear import ops
from fp8linear.kernels.layout import parse_layout
from fp8linear.paths import PATHS
from fp8linear.quant import reference
from fp8linear.quant.grid import scale_grid

from ..engines.checkpoints import FP8
from .harness import OneLayer, column, dialect_config, gate_up, qkv, row, stored


def random_weight(n, k, seed=0, block=(128, 128)):
    """Scales differ by block, and are no powers of two."""
    generator = torch.Generator().manual_seed(seed)
    codes = (torch.randn(n, k, generator=generator) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (torch.rand(scale_grid((n, k), block), generator=generator) * 3 + 0.5) / 2048
    return fl.Quantized(codes, scales, block)


def ones(n, k, scales):
    codes = torch.ones(n, k).to(torch.float8_e4m3fn)
    return fl.Quantized(codes, torch.tensor(scales).float().view(scale_grid((n, k), (128, 128))), (128, 128))


def held(model):
    return held_by(model.layer)


def held_by(layer):
    """The weight that a loaded layer multiplies by."""
    method = layer.quant_method
    return ops.unpack(layer.weight.data, getattr(layer, method.scale_name).data, parse_layout(method.key))


@contextmanager
def as_rank(rank, size, everywhere=False):
    """Linear layers built meanwhile take that rank's piece, or else whole models do. They must not communicate."""
    if everywhere:
        with mock.patch.multiple(get_tp_group(), world_size=size, rank_in_group=rank):
            yield
        return
    module = "vllm.model_executor.layers.linear"
    with (
        mock.patch(f"{module}.get_tensor_model_parallel_rank", return_value=rank),
        mock.patch(f"{module}.get_tensor_model_parallel_world_size", return_value=size),
    ):
        yield


def split_layer(kind, size, rank, k, width, kv_heads=1, **settings):
    """A layer for `size` ranks with `width` for each: its spec, whole weights, and this rank's rows and columns."""
    mine, everything = slice(rank * width, (rank + 1) * width), slice(None)
    if kind == "row":
        return row(width * size, k, **settings), {"proj": random_weight(k, width * size)}, [everything], mine
    if kind == "column":
        return column(k, width * size, **settings), {"proj": random_weight(width * size, k)}, [mine], everything
    if kind == "gate_up":
        weights = {name: random_weight(width * size, k, seed) for seed, name in enumerate(("gate_proj", "up_proj"))}
        return gate_up(k, [width * size] * 2, **settings), weights, [mine, mine], everything
    heads = {"q_proj": size, "k_proj": kv_heads, "v_proj": kv_heads}
    weights = {name: random_weight(width * count, k, seed) for seed, (name, count) in enumerate(heads.items())}
    head = rank * kv_heads // size
    shared = slice(head * width, (head + 1) * width)
    return qkv(k, width, size, kv_heads, **settings), weights, [mine, shared, shared], everything


def check_piece(kind, size, rank, k, width, kv_heads=1, device="cpu", tokens=(3,)):
    """The rank holds exactly the checkpoint's values, and multiplies by them. Returns its model."""
    settings = {"reduce_results": False} if kind == "row" else {}
    spec, weights, rows, columns = split_layer(kind, size, rank, k, width, kv_heads, **settings)
    with as_rank(rank, size):
        model = OneLayer(spec, device=device).load(stored(**weights))
    pieces = list(zip(weights.values(), rows, strict=True))
    codes = torch.cat([weight.codes.view(torch.uint8)[part, columns] for weight, part in pieces])
    values = torch.cat([weight.dequantize(torch.float64)[part, columns] for weight, part in pieces])
    weight = held(model).to("cpu")
    assert torch.equal(weight.codes.view(torch.uint8), codes)
    assert torch.equal(weight.dequantize(torch.float64), values)
    rounds_inputs = PATHS[parse_layout(model.layer.quant_method.key).path].token_scheme(weight.scheme) is not None
    for count in tokens:
        x = torch.randn(count, values.shape[1]).bfloat16()
        inputs = reference.quantize_activations(x, weight.scheme, (columns.start or 0) % 128).dequantize(torch.float64)
        assert_product(model(x.to(device)).cpu(), inputs if rounds_inputs else x.double(), values)
    return model


def assert_product(out, inputs, weight):
    """Within a rounding to BF16, plus what FP8 tensor cores lose as they sum."""
    expected = inputs @ weight.T
    allowed = expected.abs() * 2**-8 + inputs.abs() @ weight.abs().T * 2**-10
    assert out.shape == expected.shape
    assert ((out.double() - expected).abs() <= allowed).all()


def load_dummy(model):
    """Fill a `OneLayer` as `--load-format dummy` does."""
    DummyModelLoader(model.config.load_config).load_weights(model, model.config.model_config)
    return model.load({})


def reload(model, tensors, engine=None):
    """Update a loaded model the way `reload_weights` does."""
    engine = engine or model.config
    with set_current_vllm_config(engine):
        start_reload(model)
        try:
            model.load_weights(tensors.items())
        finally:
            finish_reload(model, engine.model_config, next(model.parameters()).device)


def reloadable(mode, device="cpu"):
    """A function that loads a fresh model, and two sets of tensors for it; 16-bit ones if `mode` is "on-load"."""
    versions = []
    for seed in (0, 2):
        parts = {"gate_proj": random_weight(192, 320, seed), "up_proj": random_weight(192, 320, seed + 1)}
        plain = {f"{name}.weight": part.dequantize(torch.bfloat16) for name, part in parts.items()}
        bias = {f"{name}.bias": torch.full((192,), seed, dtype=torch.bfloat16) for name in parts}
        versions.append((plain if mode == "on-load" else stored(**parts)) | bias)
    config = dialect_config(None if mode == "on-load" else FP8)
    return lambda tensors: OneLayer(gate_up(320, (192, 192), bias=True), config, device).load(tensors), *versions
