"""What we cannot serve in 8 bits goes to vLLM's own method or is dequantized, and the log says so."""

import copy
import importlib
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.config import LoRAConfig, set_current_vllm_config
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

import fp8linear as fl
from fp8linear.integrations.vllm.methods import PackedMethod
from fp8linear.integrations.vllm.quirks import quirks_of

from ..engines import checkpoints
from ..engines.checkpoints import CUT_QWEN3, FP8, FP8_BLOCK, MX, ROTATED
from .harness import RELEASE, dialect_config, not_on_0_34
from .models import CPU_ONLY
from .pieces import reload
from .published import encode_all, load_like_its_twin, tiny
from .whole import build, load, no_kernels

pytestmark = CPU_ONLY


def write_fp8(folder, config, tensors):
    return checkpoints.write(folder / "model", config | {"quantization_config": FP8}, tensors)


def method_of(config, name):
    with no_kernels(), set_current_vllm_config(config):
        layer = ReplicatedLinear(256, 256, False, quant_config=config.quant_config, prefix=name)
    return layer.quant_method


def test_the_4_bit_layers_of_a_mixed_checkpoint_go_to_vllm(log):
    four_bits = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
    dialect = copy.deepcopy(FP8_BLOCK) | {"format": "mixed-precision"}
    groups = dialect["config_groups"]
    groups["group_0"] |= {"targets": ["re:.*o_proj"], "format": "float-quantized"}
    groups["group_1"] = {"targets": ["re:.*down_proj"], "weights": four_bits, "format": "pack-quantized"}
    config = dialect_config(dialect)
    schemes = "vllm.model_executor.layers.quantization.compressed_tensors.schemes"
    with mock.patch(
        f"{schemes}.compressed_tensors_wNa16.choose_mp_linear_kernel", mock.MagicMock(__name__="")
    ) as choose:
        choose.return_value.__name__ = "a kernel for a GPU"
        assert type(method_of(config, "mlp.down_proj")).__name__ == "CompressedTensorsLinearMethod"
    assert isinstance(method_of(config, "self_attn.o_proj"), PackedMethod)
    (line,) = log()
    assert "some linear layers go to vLLM's CompressedTensorsLinearMethod (" in line


@pytest.mark.parametrize("load_format", ["sharded_state", "tensorizer"])
def test_so_do_weights_that_were_saved_from_a_loaded_model(load_format, log):
    assert type(method_of(dialect_config(FP8, load_format=load_format), "proj")).__name__ == "Fp8LinearMethod"
    assert f"--load-format {load_format} holds weights" in log()[0]


@pytest.mark.parametrize("model_type", ["llama", "glm5_next"])
def test_so_do_weights_that_a_specialized_decode_reads(model_type, monkeypatch, log):
    config = dialect_config(FP8)
    config.quant_config.model_type = model_type
    if model_type == "llama":
        config.additional_config = {"decode_backend": "latency_specialized"}
    else:  # which decides for itself, and only on a GPU
        if RELEASE < (0, 35):
            pytest.skip("vLLM 0.34 has no such model")
        runtime = importlib.import_module(quirks_of(model_type).own_decode)
        monkeypatch.setattr(runtime, "specialized_decode_config", lambda _: SimpleNamespace())
    assert type(method_of(config, "proj")).__name__ == "Fp8LinearMethod"
    assert "specialized decode reads their weights" in log()[0]


def test_a_model_can_edit_the_ignore_list_of_compressed_tensors():
    """As Voxtral does."""
    config = dialect_config(FP8_BLOCK)
    assert isinstance(config.quant_config, CompressedTensorsConfig)
    config.quant_config.ignore = ["whisper_encoder.fc1"]
    found = [isinstance(method_of(config, f"whisper_encoder.fc{n}"), PackedMethod) for n in (1, 2)]
    assert found == [False, True]


@pytest.mark.parametrize(("dialect", "scheme"), [(FP8, "fp8-block"), (MX, "mxfp8"), (ROTATED, "int8-rotated")])
def test_a_layer_that_vllm_builds_in_16_bits_is_dequantized(tmp_path, log, dialect, scheme):
    """Our first release stored a draft layer's input projection and head in 8 bits."""
    config, tensors = tiny(tmp_path, "Glm4MoeForCausalLM")
    config, stored = checkpoints.quantized(config, tensors, dialect, scheme)
    head = fl.quantize(tensors["model.layers.2.shared_head.head.weight"], scheme)
    (scale_name,) = [name.rpartition(".")[2] for name in stored if "eh_proj.weight_scale" in name]
    stored |= {"model.layers.2.shared_head.head.weight": head.codes}
    stored |= {f"model.layers.2.shared_head.head.{scale_name}": head.scales}
    found = load(checkpoints.write(tmp_path / "model", config, stored), draft=True).weights
    projection = fl.quantize(tensors["model.layers.2.eh_proj.weight"], scheme)
    for name, weight in (("eh_proj", projection), ("shared_head.head", head)):
        assert torch.equal(found[f"model.layers.2.{name}.weight"], weight.dequantize(torch.bfloat16).float())
    assert any("dequantized, because vLLM builds them in 16 bits: model.layers.2.eh_proj" in line for line in log())


def test_the_ignore_option_dequantizes_a_stored_layer(tmp_path):
    config, tensors = tiny(tmp_path, "Qwen3ForCausalLM", num_hidden_layers=1)
    stored, plain = encode_all(tensors, "block", "weight_scale_inv")
    found = load_like_its_twin(tmp_path, config, FP8, stored, plain, {"ignore": ["mlp"]})
    assert {name.split(".")[-2] for name in found.eight_bit} == {"qkv_proj", "o_proj"}


def test_a_layer_that_the_config_wrongly_calls_quantized_stays_in_16_bits(tmp_path, log):
    config, tensors = tiny(tmp_path, "Qwen3ForCausalLM", num_hidden_layers=1)
    stored, plain = encode_all(tensors, "block", "weight_scale_inv", r"mlp\..*weight")
    name = "model.layers.0.self_attn.o_proj.weight"
    assert torch.equal(load(write_fp8(tmp_path, config, stored)).weights[name], plain[name].float())
    assert "the config says 8 bits, but these layers hold 16: model.layers.0.self_attn.qkv_proj" in log()[0]


def test_so_do_experts_that_our_first_release_left_without_saying_so(tmp_path, log):
    config, tensors = tiny(tmp_path, "GraniteMoeForCausalLM", num_hidden_layers=1)
    found = load_like_its_twin(tmp_path, config, FP8, *encode_all(tensors, "block", "weight_scale_inv"))
    assert {name.split(".")[-2] for name in found.eight_bit} == {"qkv_proj", "o_proj"}
    assert "experts are served in 16 bits, because they are stored so" in log()[0]


def test_a_scale_that_the_model_drops_stops_the_start(tmp_path, monkeypatch):
    fill = Qwen3ForCausalLM.load_weights

    def skip_a_scale(model, weights):
        return fill(model, (pair for pair in weights if "1.mlp.down_proj.weight_scale" not in pair[0]))

    monkeypatch.setattr(Qwen3ForCausalLM, "load_weights", skip_a_scale)
    with pytest.raises(fl.Error, match=r"loads model.layers.1.mlp.down_proj.weight and drops the scales"):
        load(checkpoints.random_quantized_model(tmp_path, CUT_QWEN3))


def test_zaya_loads_the_name_that_our_first_release_gave_the_scales_of_fused_experts(tmp_path):
    config, tensors = tiny(tmp_path, "ZayaForCausalLM", num_hidden_layers=1)
    stored, plain = encode_all(tensors, "block", "weight_scale_inv", r"o_proj\.weight")
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts = [fl.quantize(matrix, "fp8-block") for matrix in tensors[name]]
        stored[name] = torch.stack([expert.codes for expert in experts])
        stored[f"{name}_scale_inv"] = torch.stack([expert.scales for expert in experts])
        plain[name] = torch.stack([expert.dequantize(torch.bfloat16) for expert in experts])
    assert any("w2_weight" in name for name in load(write_fp8(tmp_path, config, stored)).ours)
    load_like_its_twin(tmp_path, config, FP8, stored, plain, {"ignore": ["experts"]})


@not_on_0_34("refuses the 16-bit twin of this model")
def test_an_embedding_table_that_our_first_release_stored_in_blocks_is_dequantized(tmp_path):
    config, tensors = tiny(tmp_path, "Qwen4ExpForCausalLM")
    stored, plain = encode_all(tensors, "block", "weight_scale_inv", r"shard_\d+\.weight|o_proj\.weight")
    left = [name.removesuffix(".weight") for name, t in stored.items() if t.dim() > 1 and t.dtype == torch.bfloat16]
    found = load_like_its_twin(tmp_path, config, FP8 | {"ignored_layers": left}, stored, plain)
    assert {name.split(".")[-2] for name in found.eight_bit} == {"o_proj"}


@not_on_0_34("needs a transformers without Dory")
def test_scales_that_the_model_cannot_load_get_a_cure_that_works(tmp_path):
    """Dory's loader wants a row of scales for each row of a weight."""
    config, tensors = tiny(tmp_path, "DoryForCausalLM")
    stored, plain = encode_all(tensors, "block", "weight_scale_inv", r"(gate|up|down)_proj\.weight")
    with pytest.raises(fl.Error, match='cannot load such scales, so name the layer in the "ignore" option'):
        load(write_fp8(tmp_path, config, stored))
    load_like_its_twin(tmp_path, config, FP8, stored, plain, {"ignore": ["mixer"]})


def test_llama_4s_q_and_k_are_dequantized_if_a_head_spans_two_blocks(tmp_path, log):
    config, tensors = tiny(tmp_path, "Llama4ForCausalLM", head_dim=96, num_hidden_layers=1)
    stored, plain = encode_all(tensors, "block", "weight_scale_inv", r"self_attn.*_proj\.weight")
    found = load_like_its_twin(tmp_path, config, FP8_BLOCK | {"ignore": [r"re:(?!.*self_attn)"]}, stored, plain)
    assert {name.split(".")[-2] for name in found.eight_bit} == {"o_proj"}
    assert "reorders the rows of this model's Q and K" in log()[0]


@pytest.mark.parametrize(("dialect", "flag"), [(None, "on load"), (FP8, "stored")])
def test_a_drafter_that_multiplies_by_a_weight_itself_gets_its_values(tmp_path, log, dialect, flag):
    """Laguna's stacks the K and V rows of its layers once they have loaded."""
    target, (config, tensors) = tmp_path / "target", tiny(tmp_path, "Qwen3ForCausalLM", num_hidden_layers=1)
    checkpoints.write(target, config, tensors)
    own = {name.removeprefix("model."): each for name, each in tensors.items() if "layers" in name or ".norm" in name}
    own |= {"fc.weight": torch.eye(256).bfloat16()}
    own |= {f"{name}.weight": own["norm.weight"].clone() for name in ("hidden_norm", "aux_hidden_norms.0")}
    name = "layers.0.self_attn.qkv_proj.weight"
    own[name] = torch.cat([own.pop(f"layers.0.self_attn.{part}_proj.weight") for part in "qkv"])
    config |= {"architectures": ["DFlashLagunaForCausalLM"], "model_type": "laguna", "num_experts": 0, "gating": False}
    config |= {"sliding_window": 64, "mlp_only_layers": [0], "mlp_layer_types": ["dense"], "draft_vocab_size": 256}
    config |= {"block_size": 4, "dflash_config": {"target_layer_ids": [0], "mask_token_id": 5}}
    stored, plain = encode_all(own, "block", "weight_scale_inv", r"(qkv|o)_proj\.weight") if dialect else (own, own)
    left = ["fc", "lm_head", *(f"model.layers.{n}.mlp.{part}_proj" for n in (0, 1) for part in ("gate", "up", "down"))]
    config |= {"quantization_config": dialect | {"ignored_layers": left}} if dialect else {}
    draft = {
        "method": "dflash",
        "model": str(checkpoints.write(tmp_path / flag, config, stored)),
        "quantization": "fp8linear",
    }
    model = build(target, draft=draft)
    model.model._build_fused_kv_buffers()
    assert torch.equal(model.model._kv_weights[0], plain[name][256:])
    assert isinstance(model.model.layers[0].self_attn.o_proj.quant_method, PackedMethod)
    assert "16 bits, because the model's DFlashLagunaModel._build_context_kv_buffers reads" in log()[0]


def _with_lora(engine):
    engine.lora_config = LoRAConfig(target_modules=["o_proj", "lm_head"])


@pytest.mark.parametrize(
    ("stored", "options", "settings", "stops"),
    [
        (r"_proj\.weight", {}, {}, ""),
        (r"_proj\.weight", {"ignore": ["o_proj"], "experts": "vllm"}, {}, ""),
        (r"mlp\..*_proj\.weight", {}, {}, "the config says 8 bits, but these layers hold 16"),
        (r"attn\..*_proj\.weight", {}, {}, "experts are served in 16 bits"),
        (r"_proj\.weight", {}, {"load_format": "sharded_state"}, "some linear layers go to vLLM's"),
        (
            r"_proj\.weight",
            {"include": ["lm_head"]},
            {"edit": _with_lora},
            "(the output head is served in 16 bits|no LoRA)",
        ),
    ],
)
def test_strict_stops_the_start_for_what_nobody_asked_for(tmp_path, stored, options, settings, stops):
    config, tensors = tiny(tmp_path, "Qwen3MoeForCausalLM", num_hidden_layers=1)
    folder = write_fp8(tmp_path, config, encode_all(tensors, "block", "weight_scale_inv", stored)[0])
    with pytest.raises(fl.Error, match=f'{stops}.*the option "strict" forbids that') if stops else nullcontext():
        assert len(load(folder, options | {"strict": True}, **settings).ours) == (1 if options else 4)


def test_an_error_that_may_be_a_changed_api_is_never_taken_for_a_refusal(monkeypatch):
    monkeypatch.setattr(Fp8Config, "get_quant_method", lambda self, layer, prefix, more: None)
    with pytest.raises(TypeError, match="more"):
        method_of(dialect_config(FP8), "proj")


@pytest.mark.parametrize("options", [None, {"ignore": ["o_proj"]}], ids=["packed", "dequantized"])
@pytest.mark.parametrize(
    ("leaf", "value", "refusal"),
    [
        ("pre_quant_scale", 2, "o_proj.pre_quant_scale: this tensor lies beside an 8-bit weight"),
        ("weight_scale_2", 2, "o_proj.weight_scale_2: this tensor lies beside an 8-bit weight"),
        ("weight_zero_point", 3, "o_proj.weight_zero_point: the zero point is not zero"),
        ("weight_zero_point", 0, ""),
        ("input_amax", 2, ""),
    ],
)
def test_what_a_model_skips_beside_an_8_bit_weight_is_harmless_or_refused(
    tmp_path, monkeypatch, options, leaf, value, refusal
):
    """At the start, and in an update. Many families' loaders pass over a name that they do not know."""
    fill = Qwen3ForCausalLM.load_weights
    monkeypatch.setattr(
        Qwen3ForCausalLM,
        "load_weights",
        lambda model, pairs: fill(model, (pair for pair in pairs if leaf not in pair[0])),
    )
    config, tensors = tiny(tmp_path, "Qwen3ForCausalLM", num_hidden_layers=1)
    stored, _ = encode_all(tensors, "block", "weight_scale_inv")
    with_more = stored | {f"model.layers.0.self_attn.o_proj.{leaf}": torch.full((256,), value)}
    model = build(write_fp8(tmp_path, config, stored), options)
    for step in (
        lambda: build(write_fp8(tmp_path, config, with_more), options),
        lambda: reload(model, with_more, model.engine),
    ):
        with pytest.raises(fl.Error, match=refusal) if refusal else nullcontext(), no_kernels():
            step()
