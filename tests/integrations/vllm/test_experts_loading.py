"""Routed experts through vLLM's own layer and loader: what each rank ends up with."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fp8linear as fl
from fp8linear.errors import Error

from ..engines.checkpoints import FP8, FP8_BLOCK, INT8, MX, ROTATED, ROTATED_BY_ROW, compressed_tensors
from .expert_layers import (
    EXPERTS,
    PREFIX,
    OneExperts,
    Sizes,
    as_checkpoint,
    expert_parallel,
    plain_experts,
    stored_experts,
    tensor_parallel,
)
from .harness import dialect_config
from .pieces import reload
from .whole import no_kernels

pytestmark = pytest.mark.usefixtures("experts_workspace")

CUT = Sizes(320, 384)  # over 2 ranks or 4, shards meet inside a block
QUARK = {"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 0, "is_dynamic": False}
FORMATS = {  # a dialect, and the arguments of `stored_experts`
    "fp8": (FP8, "fp8-block", "weight_scale_inv", None),
    "fp8 by tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, "fp8-block", "weight_scale", "tensor"),
    "compressed": (FP8_BLOCK, "fp8-block", "weight_scale", None),
    "compressed by row": (compressed_tensors(strategy="channel"), "fp8-block", "weight_scale", "channel"),
    "compressed by group": (
        compressed_tensors(strategy="group", group_size=128),
        "fp8-block",
        "weight_scale",
        (1, 128),
    ),
    "compressed int8": (
        compressed_tensors("int-quantized", strategy="channel", type="int"),
        "int8-block",
        "weight_scale",
        "channel",
    ),
    "mxfp8": (MX, "mxfp8", "weight_scale", None),
    "int8": (INT8, "int8-block", "weight_scale_inv", None),
    "rotated": (ROTATED, "int8-rotated", "weight_scale", None),
    "rotated by row": (ROTATED_BY_ROW, "int8-rotated", "weight_scale", "channel"),
    "fbgemm": ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, "fp8-block", "weight_scale", "channel"),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8"}, "fp8-block", "weight_scale", "tensor"),
    "quark": (
        {"quant_method": "quark", "global_quant_config": {"weight": QUARK}},
        "fp8-block",
        "weight_scale",
        "channel",
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_rank_holds_its_share_of_every_format(name):
    dialect, *stored = FORMATS[name]
    config, (tensors, values) = dialect_config(dialect), stored_experts(CUT, *stored)
    for parallel in ({}, tensor_parallel(1, 2), tensor_parallel(1, 4), tensor_parallel(2, 4), expert_parallel(1, 2)):
        model = OneExperts(CUT, config, parallel=parallel).load(tensors)
        model.assert_holds(values)
        model.assert_runs()


@pytest.fixture(scope="module")
def configs():
    return {name: dialect_config(FORMATS[name][0]) for name in ("fp8", "mxfp8", "rotated")}


@settings(max_examples=20)
@given(st.sampled_from(["fp8", "mxfp8", "rotated"]), st.integers(1, 200), st.integers(1, 4), st.booleans(), st.data())
def test_a_shard_may_start_and_end_anywhere(configs, name, inner, size, gated, data):
    sizes, parallel = Sizes(72, inner * size, gated), tensor_parallel(data.draw(st.integers(0, size - 1)), size)
    tensors, values = stored_experts(sizes, *FORMATS[name][1:])
    activation = "silu" if gated else "relu2_no_mul"
    OneExperts(sizes, configs[name], parallel=parallel, activation=activation).load(tensors).assert_holds(values)


def test_parameters_are_those_of_stock_until_loading_ends():
    def parameters(dialect, flag):
        with no_kernels():
            layer = OneExperts(config=dialect_config(dialect, flag=flag)).layer
        assert ("fp8linear" in type(layer.quant_method).__module__) == bool(flag)
        return {name: (p.shape, p.dtype, getattr(p, "quant_method", None)) for name, p in layer.named_parameters()}

    for name in ("fp8", "fp8 by tensor", "compressed"):
        assert parameters(FORMATS[name][0], "fp8linear") == parameters(FORMATS[name][0], None)


def test_scales_of_any_stored_type_and_shape_are_read_exactly():
    tensors, _ = stored_experts(CUT)
    exponents = {name: t.to(torch.float8_e8m0fnu) for name, t in tensors.items() if "scale" in name}
    values = {
        name: fl.Quantized(
            tensors[f"{name}.weight"], exponents[f"{name}.weight_scale_inv"].float(), (128, 128)
        ).dequantize(torch.float64)
        for name in plain_experts(CUT)
    }
    OneExperts(CUT, parallel=tensor_parallel(1, 2)).load(tensors | exponents).assert_holds(values)

    tensors, values = stored_experts(CUT, scale_name="weight_scale")
    tensors |= {name: t[:, None, :, None] for name, t in tensors.items() if "scale" in name}
    config = dialect_config({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"})
    OneExperts(CUT, config, parallel=tensor_parallel(1, 2)).load(tensors).assert_holds(values)


@pytest.mark.parametrize(
    ("name", "stored_as", "transposed"),
    [("fp8", "inv", False), ("fp8", "inv", True), ("rotated", "rotated", False), ("rotated", "rotated", True)],
)
def test_experts_stored_in_one_tensor(name, stored_as, transposed):
    dialect, scheme, *_ = FORMATS[name]
    tensors, values = stored_experts(CUT, scheme, f"weight_scale_{stored_as}")

    def stacked(leaf, *parts):
        each = [torch.cat([tensors[f"{expert}.{part}.{leaf}"] for part in parts]) for expert in range(EXPERTS)]
        return torch.stack(each).mT if transposed else torch.stack(each)

    fused = {
        f"{PREFIX}.{stack}{leaf.removeprefix('weight')}": stacked(leaf, *parts)
        for stack, parts in {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.items()
        for leaf in ("weight", f"weight_scale_{stored_as}")
    }
    config = dialect_config(dialect)
    arriving = config.quant_config.new_stream(torch.bfloat16).adapt(fused.items())
    model = OneExperts(CUT, config, parallel=tensor_parallel(1, 2), is_fused_checkpoint_transposed=transposed)
    model.load({key.removeprefix(f"{PREFIX}."): tensor for key, tensor in arriving}).assert_holds(values)


@pytest.mark.parametrize("name", ["gate_up_proj_scale_inv", "1.gate_up_proj.weight_scale_inv"])
def test_blocks_that_cover_both_gate_and_up_rows_are_refused(name):
    """With 224 rows each, the scales of one matrix have the shape that those of two would have."""
    config = OneExperts(Sizes(inner=224)).quant_config
    with pytest.raises(Error, match="both gate rows and up rows"):
        list(config.new_stream(torch.bfloat16).adapt([(f"{PREFIX}.{name}", torch.ones(4, 2))]))


def test_static_input_scales_are_taken_and_not_used():
    dialect, *stored = FORMATS["fp8 by tensor"]
    tensors, values = stored_experts(CUT, *stored)
    tensors |= {f"{name}.input_scale": torch.tensor(1e-9) for name in values}
    model = OneExperts(CUT, dialect_config(dialect)).load(tensors)
    model.assert_holds(values)
    model.assert_runs()


@pytest.mark.parametrize("scheme", ["fp8-block", "mxfp8", "int8-block", "int8-rotated"])
def test_16_bit_experts_are_quantized_as_a_converter_would(scheme):
    sizes, config = Sizes(200, 168), dialect_config(None, {"scheme": scheme})
    model = OneExperts(sizes, config, parallel=expert_parallel(1, 2))
    assert model.layer.w13_weight.is_meta
    model.load(as_checkpoint(plain_experts(sizes))).assert_holds(stored_experts(sizes, scheme)[1])
    model.assert_runs()


@pytest.mark.parametrize("scheme", ["fp8-block", "int8-block", "int8-rotated"])
def test_16_bit_experts_get_a_scale_for_each_row_of_a_ranks_share(scheme):
    config, plain = dialect_config(None, {"scheme": scheme, "block": "channel"}), plain_experts(CUT)
    model = OneExperts(CUT, config, parallel=tensor_parallel(1, 2)).load(as_checkpoint(plain))

    def rounded(matrix):
        return fl.quantize(matrix, scheme, block="channel").dequantize(torch.float64)

    halves = {name: matrix.chunk(2 if "down" in name else 1, 1) for name, matrix in plain.items()}
    model.assert_holds({name: torch.cat([rounded(half) for half in each], 1) for name, each in halves.items()})
    model.assert_runs()


@pytest.mark.parametrize("mode", ["layerwise", "direct", "on-load"])
def test_a_reload_keeps_every_address_and_the_kernel(mode, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "direct" if mode == "direct" else "layerwise")
    config = dialect_config(None if mode == "on-load" else FP8)

    def version(seed):
        weights = as_checkpoint(plain_experts(CUT, seed)) if mode == "on-load" else stored_experts(CUT, seed=seed)[0]
        return weights | {
            f"{name}.bias": torch.full(matrix.shape[:1], seed / 8).bfloat16()
            for name, matrix in plain_experts(CUT).items()
        }

    def fresh(seed):
        return OneExperts(CUT, config, parallel=tensor_parallel(1, 2), has_bias=True).load(version(seed))

    def addresses():
        return [model.layer.quant_method.moe_kernel, *(p.data_ptr() for p in model.parameters())]

    model = fresh(0)
    inputs, before = model.inputs(), addresses()
    first = model(*inputs)
    reload(model, version(1))
    assert torch.equal(model(*inputs), fresh(1)(*inputs))
    assert not torch.equal(model(*inputs), first)
    reload(model, version(0))
    assert torch.equal(model(*inputs), first)
    assert addresses() == before


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"2.up_proj.weight": None}, "weight of the up projection of local expert 2 in .* never reached"),
        ({"3.down_proj.weight_scale_inv": None}, "weight_scale_inv of the down projection of local expert 3 in"),
        ({"1.gate_proj.weight": lambda t: t[:100]}, r"expert 1, w1\): it has shape \(100, 256\), and the model needs"),
        ({"1.gate_proj.weight": lambda t: t.bfloat16()}, 'stored as torch.bfloat16.*name it in the "ignore"'),
        ({"0.down_proj.weight_scale_inv": lambda t: t[:1]}, r"the scales have shape \(1, 1\)"),
        ({"0.down_proj.weight_scale_inv": lambda t: t / 0}, "mlp.experts: a weight scale is NaN or infinite"),
    ],
)
def test_a_damaged_checkpoint_is_refused(edit, message):
    tensors = stored_experts()[0]
    for name, change in edit.items():
        tensor = tensors.pop(name)
        tensors |= {name: change(tensor)} if change else {}
    with pytest.raises(Error, match=message):
        OneExperts().load(tensors)


def test_experts_that_never_arrive_are_refused():
    with pytest.raises(Error, match="never reached the layer's loader"):
        OneExperts(config=dialect_config(None)).load({})
    with pytest.raises(Error, match=r"weight_scale_inv of the gate projection of local expert 0.* never reached"):
        OneExperts().load({name: tensor for name, tensor in stored_experts()[0].items() if "scale" not in name})


def test_a_packed_layer_refuses_a_plain_load():
    tensors = stored_experts()[0]
    with pytest.raises(Error, match="already packed"):
        OneExperts().load(tensors).load_weights(tensors.items())
