"""Every dialect gives back exactly what it stores, and the rest are refused by name."""

import math
import pickle
from contextlib import suppress
from fnmatch import fnmatch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fp8linear as fl
from fp8linear.checkpoint.convert import convert
from fp8linear.checkpoint.dialects import UnreadableError, find_dialect, parse_dialect
from fp8linear.checkpoint.read.reader import open_checkpoint

from .models import build, layers, outputs, read_tensors, write_checkpoint

FP8, INT8 = torch.float8_e4m3fn, torch.int8
BLOCK = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
WHOLE = 10**6


def compressed(storage, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float"} | weights}
    return {"quant_method": "compressed-tensors", "format": storage, "config_groups": {"group_0": group}}


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **more}


def quark(qscheme, **more):
    weight = {"dtype": "fp8_e4m3", "qscheme": qscheme, "is_dynamic": False} | more
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}}


def torchao(kind, granularity=None):
    return {
        "quant_method": "torchao",
        "quant_type": {"default": {"_type": kind, "_data": {"granularity": granularity}}},
    }


_CT_BLOCK = {"strategy": "block", "block_structure": [128, 128]}
# The config, the codes' type, what one scale covers, and the scales' name.
DIALECTS = {
    "fp8 block": (BLOCK, FP8, (128, 128), "weight_scale_inv"),
    "fp8 block, other name": (BLOCK | {"scale_fmt": "ue8m0"}, FP8, (128, 128), "weight_scale"),
    "fp8 rows": (BLOCK | {"weight_block_size": [1, 128]}, FP8, (1, 128), "weight_scale_inv"),
    "fp8 tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, FP8, (WHOLE, WHOLE), "weight_scale"),
    "fp8 tensor, Mistral": ({"quant_method": "fp8"}, FP8, (WHOLE, WHOLE), "qscale_weight"),
    "mxfp8": ({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, FP8, (1, 32), "weight_scale_inv"),
    "blockwise_int8": (BLOCK | {"quant_method": "blockwise_int8"}, INT8, (128, 128), "weight_scale_inv"),
    "CT block": (compressed("float-quantized", **_CT_BLOCK), FP8, (128, 128), "weight_scale"),
    "CT channel": (compressed("float-quantized", strategy="channel"), FP8, (1, WHOLE), "weight_scale"),
    "CT MXFP8": (compressed("mxfp8-quantized", strategy="group", group_size=32), FP8, (1, 32), "weight_scale"),
    "CT INT8": (compressed("int-quantized", type="int", **_CT_BLOCK), INT8, (128, 128), "weight_scale"),
    "ModelOpt block": (modelopt("FP8_PB_WO"), FP8, (128, 128), "weight_scale"),
    "ModelOpt MXFP8": (modelopt("MXFP8"), FP8, (1, 32), "weight_scale"),
    "ModelOpt INT8": (modelopt("INT8_PB_WO", group_size=256), INT8, (1, 256), "weight_scale"),
    "fbgemm": ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, FP8, (1, WHOLE), "weight_scale"),
    "Quark tensor": (quark("per_tensor"), FP8, (WHOLE, WHOLE), "weight_scale"),
    "Quark channel": (quark("per_channel", ch_axis=0), FP8, (1, WHOLE), "weight_scale"),
    "Quark block": (quark("per_block", block_size=[128, 128]), FP8, (128, 128), "weight_scale"),
}


def stored_weight(dialect, n, k, scale_dtype=torch.float32):
    """Random codes and scales as the dialect stores them, and their values worked out element by element."""
    _, code_dtype, (height, width), _ = DIALECTS[dialect]
    codes = (torch.randn(n, k) * 30).clamp(-127, 127).to(code_dtype)
    grid = (math.ceil(n / height), math.ceil(k / width))
    if width == 32 or scale_dtype in (torch.uint8, torch.float8_e8m0fnu):
        scales = torch.randint(114, 118, grid, dtype=torch.uint8)
        values = torch.exp2(scales.float() - 127)
        scales = scales.view(scale_dtype) if scale_dtype.itemsize == 1 else scales
    else:
        scales = (torch.rand(grid) * 1e-3 + 1e-4).to(scale_dtype)
        values = scales.float()
    expected = codes.float() * values[torch.arange(n)[:, None] // height, torch.arange(k) // width]
    shape = () if height == WHOLE else (grid[0], 1, grid[1], 1) if dialect == "ModelOpt block" else grid
    return codes, scales.view(shape), expected


@pytest.mark.parametrize("dialect", DIALECTS)
@given(
    n=st.integers(1, 300),
    k=st.integers(1, 600),
    scale_dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.uint8, torch.float8_e8m0fnu]),
)
def test_stored_values_are_used_exactly(dialect, n, k, scale_dtype):
    codes, scales, expected = stored_weight(dialect, n, k, scale_dtype)
    weight = parse_dialect(DIALECTS[dialect][0]).encoding.decode(codes, scales)
    assert weight.block in weight.scheme.blocks
    assert torch.equal(weight.dequantize(), expected)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_model_in_each_dialect_loads_saves_and_converts(tmp_path, dialect):
    model = build("llama-ragged")
    tensors, expected = model.state_dict(), {}
    for name in [name.removesuffix(".weight") for name in tensors if "_proj" in name]:
        codes, scales, expected[name] = stored_weight(dialect, *tensors[f"{name}.weight"].shape, torch.bfloat16)
        tensors |= {f"{name}.weight": codes, f"{name}.{DIALECTS[dialect][3]}": scales}
        tensors[f"{name}.input_scale"] = torch.ones(())
    source = write_checkpoint(tmp_path / "in", tensors, DIALECTS[dialect][0], model.config.to_dict())

    loaded = fl.load_model(source, device="cpu")
    fl.save_model(loaded, tmp_path / "saved")
    again = fl.load_model(tmp_path / "saved", device="cpu")
    assert torch.equal(outputs(again), outputs(loaded))
    convert(source, tmp_path / "bf16", "bf16", device="cpu")
    plain = read_tensors(tmp_path / "bf16")
    assert plain.keys() == model.state_dict().keys()
    for name, values in expected.items():
        assert torch.equal(layers(loaded)[name].dequantize(), values)
        assert torch.equal(layers(again)[name].dequantize(), values)
        assert torch.equal(plain[f"{name}.weight"], values.bfloat16())

    scheme = parse_dialect(DIALECTS[dialect][0]).scheme
    errors = convert(source, tmp_path / "ours", scheme.name, device="cpu").errors
    lossless = DIALECTS[dialect][2] in (scheme.block, (WHOLE, WHOLE))
    assert all(error == 0 if lossless else 0 < error < 0.04 for error in errors.values())
    if DIALECTS[dialect][2][1] == WHOLE:
        assert not any(convert(source, tmp_path / "rows", scheme.name, block="channel", device="cpu").errors.values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.uint8, torch.float8_e8m0fnu])
def test_a_scale_of_a_quarter_in_any_type_gives_32(tmp_path, dtype):
    scale = torch.tensor([[125]], dtype=torch.uint8).view(dtype) if dtype.itemsize == 1 else torch.tensor([[0.25]])
    tensors = {"proj.weight": torch.ones(128, 128).to(FP8), "proj.weight_scale_inv": scale.to(dtype)}
    layer = fl.BlockFP8Linear(open_checkpoint(write_checkpoint(tmp_path, tensors, BLOCK)).weights["proj.weight"].read())
    assert layer.to(torch.bfloat16)(torch.ones(1, 128, dtype=torch.bfloat16)).eq(32).all()
    assert layer.quantized().scales.dtype == torch.float32


@pytest.mark.parametrize(("n", "k"), [(128, 256), (130, 160)])
def test_mxfp8_scales_are_read_in_plain_order(tmp_path, n, k):
    exponents = 120 + (3 * torch.arange(n)[:, None] + torch.arange(k // 32)) % 11
    tensors = {"proj.weight": torch.ones(n, k).to(FP8), "proj.weight_scale_inv": exponents.to(torch.uint8)}
    source = write_checkpoint(tmp_path / "in", tensors, DIALECTS["mxfp8"][0])
    convert(source, tmp_path / "out", "mxfp8", device="cpu")
    for folder in (source, tmp_path / "out"):
        layer = fl.MXFP8Linear(open_checkpoint(folder).weights["proj.weight"].read())
        assert torch.equal(
            layer(torch.eye(k).bfloat16()).float(), torch.exp2(exponents - 127.0).repeat_interleave(32, 1).T
        )


LAYERS = [
    f"{prefix}{layer}"
    for prefix in ("model.layers.1.", "model.layers.10.", "visual.layers.1.")
    for layer in ("mlp.gate", "mlp.gate_proj", "mlp.experts.1.w1", "linear_attn.out_proj", "self_attn.q_b_proj")
]
ENTRIES = ["gate", "mlp.gate", "b_proj", "layers.1", "model.layers.1", "model.layers.1.", "visual", "experts.1"]
ENTRIES += ["model.layers.1.linear_attn", "model.layers.1.mlp.gate", "model.layers.*.mlp", "visual.*"]


@pytest.mark.parametrize("entry", ENTRIES)
def test_each_ignore_list_matches_as_its_owner_does(entry):
    from compressed_tensors.utils.match import match_name
    from transformers.quantizers.quantizers_utils import should_convert_module

    owners = [
        (BLOCK | {"modules_to_not_convert": [entry]}, lambda name: not should_convert_module(name, [entry])),
        (DIALECTS["CT block"][0] | {"ignore": [entry]}, lambda name: match_name(name, entry)),
        (DIALECTS["CT block"][0] | {"ignore": [f"re:{entry}"]}, lambda name: match_name(name, f"re:{entry}")),
        (modelopt("FP8", exclude_modules=[entry]), lambda name: entry in name or fnmatch(name, entry)),
        (quark("per_tensor") | {"exclude": [entry]}, lambda name: fnmatch(name, entry)),
    ]
    for config, ignores in owners:
        assert list(filter(parse_dialect(config).ignores, LAYERS)) == list(filter(ignores, LAYERS)), config


def test_an_ignore_list_that_contradicts_the_stored_types_raises(tmp_path):
    tensors = {"layers.1.proj.weight": torch.ones(4, 4).to(FP8), "layers.1.proj.weight_scale_inv": torch.ones(1, 1)}
    with pytest.raises(fl.Error, match=r"layers\.1\.proj\.weight: it is stored in 8 bits.*'layers\.1\.proj'"):
        open_checkpoint(write_checkpoint(tmp_path, tensors, BLOCK | {"ignored_layers": ["layers.1.proj"]}))
    for config in (BLOCK | {"ignored_layers": ["proj"]}, DIALECTS["CT block"][0] | {"ignore": ["layers.1"]}):
        assert open_checkpoint(write_checkpoint(tmp_path, tensors, config)).weights  # as stock vLLM reads them


def rotations(*locations):
    uses = [{"targets": ["re:.*down_proj$"], "location": location} for location in locations]
    return DIALECTS["CT block"][0] | {"transform_config": {"config_groups": {"R": {"apply": uses}}}}


def with_4_bits(targets):
    group = {"targets": targets, "format": "pack-quantized", "weights": {"num_bits": 4, "group_size": 128}}
    config = DIALECTS["CT block"][0]
    return config | {"format": "mixed-precision", "config_groups": config["config_groups"] | {"group_1": group}}


_BY_LAYER = {"mlp.experts": {"quant_algo": "NVFP4", "group_size": 16}, "attn.q_proj": {"quant_algo": "FP8"}}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (with_4_bits(["re:.*experts"]), "INT4"),
        (rotations("input", "weight_input"), "rotates activations"),
        (BLOCK | {"store_dtype": "mxfp4"}, "mxfp4"),
        (modelopt("MIXED_PRECISION", quantized_layers=_BY_LAYER), "NVFP4"),
    ],
)
def test_layers_that_we_cannot_read_can_be_handed_to_another_library(config, named):
    with pytest.raises(UnreadableError, match=named):
        parse_dialect(config)
    dialect = pickle.loads(pickle.dumps(parse_dialect(config, partial=True)))
    assert dialect.encoding_of("attn.q_proj").scheme.name == "fp8-block"
    assert named in dialect.group_of("mlp.experts.0.down_proj").unreadable


def test_a_checkpoint_with_no_layer_for_us_is_refused_even_in_part():
    with pytest.raises(UnreadableError, match="FP4"):
        parse_dialect(compressed("nvfp4-pack-quantized", num_bits=4), partial=True)


def test_options_that_change_nothing_are_let_pass():
    for config in (BLOCK | {"fmt": "float8_e4m3fn"}, rotations("weight_input", "weight_output")):
        assert parse_dialect(config).encoding_of("mlp.down_proj").stored_block == (128, 128)


def test_groups_of_compressed_tensors_keep_their_own_encodings():
    config = compressed("float-quantized", **_CT_BLOCK) | {"ignore": ["re:.*lm_head"]}
    channel = compressed("float-quantized", strategy="channel")["config_groups"]["group_0"]
    config["config_groups"]["group_1"] = channel | {"targets": [r"re:.*self_attn\."]}
    dialect = parse_dialect(config)
    assert dialect.encoding_of("model.layers.0.self_attn.q_proj").granularity == "channel"
    assert dialect.encoding_of("model.layers.0.mlp.up_proj").granularity == "block"
    assert dialect.encoding_of("language_model.lm_head") is None


def test_a_layers_own_name_wins_over_the_wildcards_of_earlier_groups():
    by_row, by_block = quark("per_channel"), quark("per_block", block_size=[128, 128])
    groups = {"*.up_proj": by_row, "layers.*": by_block} | {f"layers.{n}.up_proj": by_block for n in range(1, 2000)}
    named = {name: config["global_quant_config"] for name, config in groups.items()}
    dialect = parse_dialect(quark("per_tensor") | {"layer_quant_config": named})
    found = [dialect.encoding_of(name).granularity for name in ("layers.0.up_proj", "layers.7.up_proj", "other")]
    assert found == ["channel", "block", "tensor"]


def test_the_config_is_found_wherever_it_sits():
    assert find_dialect({"text_config": {"quantization_config": BLOCK}}).method == "fp8"
    assert find_dialect({"compression_config": DIALECTS["CT MXFP8"][0]}).scheme.name == "mxfp8"
    nested = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "MXFP8", "exclude_modules": ["lm_*"]}}
    assert find_dialect({}, nested).ignores("lm_head")
    assert find_dialect({"quantization_config": None}) is None


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "gptq", "bits": 8}, "gptq"),
        ({"quant_method": "awq"}, "awq"),
        (quark("per_group", dtype="fp4"), "fp4"),
        (quark("per_channel", ch_axis=1), "axis 1"),
        (quark("per_tensor") | {"algo_config": [{"name": "rotation", "r4": True}]}, "rotation of activations"),
        (torchao("Int4WeightOnlyConfig"), "Int4WeightOnlyConfig"),
        ({"quant_method": None}, "quant_method is None; name one"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        (modelopt("NVFP4"), "NVFP4"),
        (modelopt("MIXED_PRECISION"), "MIXED_PRECISION"),
        (modelopt("INT8_PB_WO", group_size=64), "1×64"),
        (compressed("nvfp4-pack-quantized", num_bits=4), "FP4"),
        (compressed("pack-quantized", type="int", strategy="channel"), "pack-quantized"),
        (compressed("int-quantized", type="int", strategy="channel", symmetric=False), "asymmetric"),
        (BLOCK | {"weight_block_size": [32, 32]}, "32×32"),
        (BLOCK | {"fmt": "e5m2"}, "e5m2"),
        (BLOCK | {"expert_dtype": "fp4"}, "fp4"),
        (BLOCK | {"weight_block_size": "128"}, "weight_block_size"),
        (BLOCK | {"ignored_layers": ["re:("]}, "regular expression"),
    ],
)
def test_what_we_cannot_read_is_refused_by_name(config, named):
    with pytest.raises(fl.Error, match=named):
        parse_dialect(config)


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("re:(*a", max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("re:(*a", max_size=5), inner, max_size=3),
    max_leaves=4,
)


def _damaged(data, value):
    if not isinstance(value, dict) or data.draw(st.integers(0, 5)) == 5:
        return data.draw(_JSON)
    key = data.draw(st.sampled_from(list(value)))
    return value | {key: _damaged(data, value[key])}


@pytest.mark.parametrize("dialect", ["fp8 block", "CT block", "CT MXFP8", "ModelOpt INT8", "Quark block"])
@given(data=st.data())
def test_a_damaged_config_is_refused_or_gives_a_block_that_runs(dialect, data):
    sound = DIALECTS[dialect][0]
    assert parse_dialect(sound | {"comment": data.draw(_JSON)}).encoding == parse_dialect(sound).encoding
    with suppress(fl.Error):
        encoding = parse_dialect(_damaged(data, sound)).encoding
        assert encoding.block in encoding.scheme.blocks
