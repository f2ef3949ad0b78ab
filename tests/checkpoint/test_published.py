"""Checkpoints in the shapes that publishers give them are read exactly, and their 8-bit layers stay 8-bit."""

import json

import pytest
import torch
from safetensors.torch import save_file

import fp8linear as fl
from fp8linear.checkpoint.convert import convert
from fp8linear.checkpoint.read.inspection import inspect_checkpoint
from fp8linear.checkpoint.read.reader import open_checkpoint

from .models import build, distance, layers, read_config, read_tensors, same_bits, write_checkpoint
from .test_dialects import BLOCK, DIALECTS, FP8, modelopt, stored_weight
from .write_foreign import FOREIGN

CHANNEL = DIALECTS["CT channel"][0]
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}


def values_in(folder):
    """Codes times scales of every 8-bit weight, in the orientation in which it is stored."""
    found = {}
    for name, weight in open_checkpoint(folder).weights.items():
        experts = range(weight.codes.shape[0]) if len(weight.codes.shape) == 3 else [None]
        found[name] = torch.stack([weight.read(expert).dequantize() for expert in experts]).view(weight.codes.shape)
    return found


def check_reading(source, expected, tmp_path):
    """The three commands that read a checkpoint agree with `expected`. Returns the conversion to fp8-block."""
    assert inspect_checkpoint(source).faults == []
    convert(source, tmp_path / "bf16", "bf16", device="cpu")
    plain = read_tensors(tmp_path / "bf16")
    assert same_bits({name: plain[name] for name in expected}, {name: v.bfloat16() for name, v in expected.items()})
    assert not [name for name in plain if "scale" in name]
    result = convert(source, tmp_path / "fp8", device="cpu")
    again = values_in(tmp_path / "fp8")
    assert again.keys() == expected.keys()
    assert all(distance(again[name], values) < 0.04 for name, values in expected.items())
    return result


def stack(dialect, n, k):
    return [torch.stack(parts) for parts in zip(*(stored_weight(dialect, n, k) for _ in range(3)), strict=True)]


@pytest.mark.parametrize("name", ["torchao-row", "torchao-by-name", "quark-tensor", "quark-row"])
def test_what_torchao_and_quark_wrote_has_the_values_that_they_give_it(tmp_path, name):
    expected, found = torch.load(FOREIGN / name / "values.pt"), values_in(FOREIGN / name)
    assert same_bits({key: found[key].to(values.dtype) for key, values in expected.items()}, expected)
    check_reading(FOREIGN / name, found, tmp_path)
    loaded = layers(fl.load_model(FOREIGN / name, device="cpu"))
    assert same_bits({f"{key}.weight": layer.dequantize() for key, layer in loaded.items()}, found)
    dialect = open_checkpoint(FOREIGN / name).dialect
    for key, weight in open_checkpoint(FOREIGN / name).weights.items():
        assert dialect.encoding_of(key.removesuffix(".weight")) == weight.encoding


def test_what_transformers_writes_as_fbgemm_fp8(tmp_path, monkeypatch):
    from transformers.integrations import fbgemm_fp8

    def quantize_rows(matrix):  # in place of FBGEMM's GPU kernel
        scales = matrix.float().abs().amax(1) / 448
        return (matrix / scales[:, None]).to(FP8), scales

    monkeypatch.setattr(fbgemm_fp8, "quantize_fp8_per_row", quantize_rows, raising=False)
    model = build("llama4")
    state, block = model.state_dict(), "model.layers.0.feed_forward"
    model.set_submodule(f"{block}.experts", fbgemm_fp8.FbgemmFp8Llama4TextExperts(model.config))
    names = [f"{block}.{end}" for end in ("experts.gate_up_proj", "experts.down_proj", "shared_expert.up_proj.weight")]
    tensors = {}
    for name in names:
        state[name] *= torch.rand(state[name].shape[-1]) + 0.1  # so that a scale along the wrong side shows
        tensors |= fbgemm_fp8.FbgemmFp8Quantize(None).convert({name: [state[name]]}, model)
    source = write_checkpoint(tmp_path / "in", tensors, DIALECTS["fbgemm"][0], model.config.to_dict())
    found = values_in(source)
    assert all(distance(found[name], state[name]) < 0.03 for name in names)
    check_reading(source, found, tmp_path)


def test_modelopts_llama_4_has_one_scale_for_all_experts(tmp_path):
    tensors, expected = {}, {}
    for part, shape, scale in (("gate_up_proj", (3, 128, 512), 0.25), ("down_proj", (3, 256, 128), 0.5)):
        name = f"model.layers.0.feed_forward.experts.{part}"
        tensors |= {name: torch.randn(shape).to(FP8), f"{name}_weight_scale": torch.tensor(scale)}
        tensors[f"{name}_input_scale"], expected[name] = torch.tensor(2.0), tensors[name].float() * scale
    source = write_checkpoint(tmp_path / "in", tensors, config={"model_type": "llama4_text"})
    side = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "exclude_modules": ["*router*"]}}
    (source / "hf_quant_config.json").write_text(json.dumps(side))
    assert sorted(check_reading(source, expected, tmp_path).dropped_scales) == sorted(
        f"{name}_input_scale" for name in expected
    )
    assert not (tmp_path / "fp8" / "hf_quant_config.json").exists()


@pytest.mark.parametrize(
    ("name", "scales"),
    [
        ("block_sparse_moe.input_linear.weight", "block_sparse_moe.input_linear.weight_scale"),  # Granite
        ("mlp.output_linear.weight", "mlp.output_linear.weight_scale"),  # JetMoE
        ("moe.up_proj.weight", "moe.up_proj.weight_scale"),  # Step
        ("mlp.experts.fc1.weight", "mlp.experts.fc1.weight_scale"),  # Aria
        ("mlp.experts.w13_weight", "mlp.experts.w13_weight_scale"),  # Inkling
        ("mlp.experts.down_proj", "mlp.experts.down_proj_scale"),
        ("mlp.experts.down_proj", "mlp.experts.down_proj.weight_scale"),  # Zaya
    ],
)
def test_fused_experts_are_read_under_any_name(tmp_path, name, scales):
    codes, factors, values = stack("CT channel", 256, 128)
    source = write_checkpoint(tmp_path / "in", {f"layers.0.{name}": codes, f"layers.0.{scales}": factors}, CHANNEL)
    check_reading(source, {f"layers.0.{name}": values}, tmp_path)


def test_granites_experts_get_the_scale_names_that_vllm_loads(tmp_path):
    block = "model.layers.0.block_sparse_moe"
    tensors = {f"{block}.input_linear.weight": torch.randn(2, 256, 128).bfloat16()}
    for family, scales in (
        ("granitemoe", "experts.gate_up_proj_scale_inv"),
        ("granitemoehybrid", "input_linear.weight_scale"),
    ):
        convert(write_checkpoint(tmp_path / "in", tensors, config={"model_type": family}), tmp_path / family)
        assert read_tensors(tmp_path / family).keys() == {*tensors, f"{block}.{scales}"}
        assert all(distance(values, tensors[name]) < 0.03 for name, values in values_in(tmp_path / family).items())


@pytest.mark.parametrize("rows", [704, 512])
def test_each_chunk_of_mimos_qkv_has_a_grid_of_its_own(tmp_path, rows):
    codes, scales, values = (part.flatten(0, 1) for part in stack("fp8 block", rows, 256))
    name = "model.layers.0.self_attn.qkv_proj.weight"
    tensors = {name: codes, f"{name}_scale_inv": scales}
    config = {"architectures": ["MiMoV2ForCausalLM"], "num_key_value_heads": 3}
    source = write_checkpoint(tmp_path / "in", tensors, BLOCK, config)
    assert check_reading(source, {name: values}, tmp_path).serve_command
    assert same_bits(read_tensors(tmp_path / "fp8"), tensors)


@pytest.mark.parametrize("scheme", ["mxfp8", "int8-rotated", "bf16"])
def test_mimos_qkv_keeps_its_bits_in_any_scheme_and_gets_its_rows_in_order_in_16_bits(tmp_path, scheme):
    codes, scales, values = stack("fp8 block", 2 * 96 + 96 + 64, 128)
    name, other = "model.layers.0.self_attn.qkv_proj.weight", "model.layers.0.self_attn.o_proj.weight"
    tensors = {name: codes.flatten(0, 1), f"{name}_scale_inv": scales.flatten(0, 1)}
    tensors[other], tensors[f"{other}_scale_inv"], _ = stored_weight("fp8 block", 128, 384)
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 96, "v_head_dim": 64}
    source = write_checkpoint(tmp_path / "in", tensors, BLOCK, {"architectures": ["MiMoV2ForCausalLM"], **sizes})
    assert convert(source, tmp_path / "out", scheme, device="cpu").serve_command
    if scheme == "bf16":
        ordered = torch.cat([part.flatten(0, 1) for part in values.split([192, 96, 64], dim=1)])
        assert torch.equal(read_tensors(tmp_path / "out")[name], ordered.bfloat16())
    else:
        assert torch.equal(values_in(tmp_path / "out")[name], values.flatten(0, 1))
        assert open_checkpoint(tmp_path / "out").weights[other].encoding.scheme.name == scheme


def test_the_shards_of_an_8_bit_table_share_one_scale_and_keep_it(tmp_path):
    table, up = "model.layers.1.ple.ple_embedding.ngram_embedding", "model.layers.1.mlp.up_proj.weight"
    shards = {f"{table}.shard_{number}.weight": torch.randn(200, 64).to(FP8) for number in range(2)}
    codes, scales, values = stored_weight("fp8 block", 128, 128)
    tensors = shards | {f"{table}.weight_scale": torch.tensor([0.125]).bfloat16(), up: codes, f"{up}_scale_inv": scales}
    source = write_checkpoint(tmp_path / "in", tensors, BLOCK | {"modules_to_convert": ["ngram_embedding"]})
    check_reading(source, {name: shard.float() / 8 for name, shard in shards.items()} | {up: values}, tmp_path)
    assert same_bits(read_tensors(tmp_path / "fp8"), tensors)
    assert read_config(tmp_path / "fp8")["quantization_config"]["modules_to_convert"] == ["ngram_embedding"]


def test_mistrals_format_stays_in_mistrals_format(tmp_path):
    tensors, expected = {"layers.0.attention.wo.weight": torch.randn(128, 128).bfloat16()}, {}
    for layer in ("layers.0.attention.wq", "layers.0.feed_forward.w2"):
        codes, scale, expected[f"{layer}.weight"] = stored_weight("fp8 tensor", 128, 128)
        tensors |= {f"{layer}.weight": codes, f"{layer}.qscale_weight": scale, f"{layer}.qscale_act": torch.ones(())}
    (source := tmp_path / "in").mkdir()
    save_file(tensors, source / "consolidated.safetensors")
    params = {"dim": 128, "n_heads": 1}
    quantization = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
    (source / "params.json").write_text(json.dumps(params | {"quantization": quantization}))

    assert check_reading(source, expected, tmp_path).serve_command
    assert json.loads((tmp_path / "bf16" / "params.json").read_text()) == params
    assert {path.name for path in (tmp_path / "fp8").glob("[!.]*")} == {
        "README.md",
        "params.json",
        "consolidated.safetensors",
    }
    assert open_checkpoint(tmp_path / "fp8").dialect.ignores("model.layers.0.self_attn.o_proj")  # vLLM's name


def test_of_a_model_in_two_formats_mistrals_weights_are_not_carried_over(tmp_path):
    source = write_checkpoint(tmp_path / "in", {"model.layers.0.mlp.up_proj.weight": torch.randn(8, 8)}, config=LLAMA)
    (source / "params.json").write_text("{}")
    (source / "consolidated.safetensors").write_bytes(b"vLLM would prefer these")
    assert convert(source, tmp_path / "out", device="cpu").skipped_files == ["consolidated.safetensors", "params.json"]
    assert open_checkpoint(tmp_path / "out").weights


@pytest.mark.parametrize("place", ["k_proj.k_scale", "k_scale", "v_proj.output_scale"])
@pytest.mark.parametrize("scheme", ["fp8-block", "mxfp8", "int8-block", "bf16"])
def test_cache_scales_stay_where_the_dialect_has_a_place_for_them_and_are_listed_otherwise(tmp_path, place, scheme):
    attention = "model.layers.0.self_attn"
    codes, scale, _ = stored_weight("fp8 tensor", 128, 128)
    cache, unused = f"{attention}.{place}", [f"{attention}.o_proj.{kind}_scale" for kind in ("input", "output")]
    tensors = {f"{attention}.o_proj.weight": codes, f"{attention}.o_proj.weight_scale": scale}
    tensors |= {name: torch.tensor(0.25) for name in (cache, *unused)}
    source = write_checkpoint(tmp_path / "in", tensors, modelopt("FP8"))
    dropped = convert(source, tmp_path / "out", scheme, device="cpu").dropped_scales
    kept = {cache} if scheme == "fp8-block" else set()
    assert read_tensors(tmp_path / "out").keys() & {cache, *unused} == kept
    assert set(dropped) == {cache, *unused} - kept


@pytest.mark.parametrize(
    "config",
    [
        CHANNEL | {"ignore": ["model.layers.10.linear_attn", "model.layers.10.linear_attn.norm"]},
        modelopt("FP8_PER_CHANNEL_PER_TOKEN", exclude_modules=["model.layers.1"]),
        read_config(FOREIGN / "torchao-row")["quantization_config"] | {"modules_to_not_convert": ["linear_attn"]},
    ],
)
def test_an_entry_that_its_writer_does_not_apply_to_a_layer_is_no_fault(tmp_path, config):
    codes, scales, values = stored_weight("CT channel", 16, 128)
    name = "model.layers.10.linear_attn.out_proj.weight"
    source = write_checkpoint(tmp_path / "in", {name: codes, f"{name}_scale": scales}, config)
    check_reading(source, {name: values}, tmp_path)


def test_the_family_need_not_be_one_that_transformers_has(original, tmp_path):
    """Kimi K2 is DeepSeek-V3's architecture under a `model_type` of its own."""
    convert(original("deepseek-v3"), tmp_path / "known", device="cpu")
    config = read_config(tmp_path / "known") | {"model_type": "kimi_k2"}
    source = write_checkpoint(tmp_path / "in", read_tensors(tmp_path / "known"), config=config)
    assert check_reading(source, values_in(tmp_path / "known"), tmp_path).serve_command
    assert same_bits(*(fl.load_model(folder, device="cpu").state_dict() for folder in (source, tmp_path / "known")))
