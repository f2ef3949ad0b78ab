"""The converter quantizes only what engines read rightly, and prints a serve command only if it will work."""

import pytest
import torch
import transformers

import fp8linear as fl
from fp8linear.checkpoint.architecture.defaults import UNKNOWN
from fp8linear.checkpoint.convert import convert
from fp8linear.checkpoint.read.reader import open_checkpoint

from ..support.oracle import assert_same
from .models import layers, outputs, read_config, read_tensors, same_bits, write_checkpoint

LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
LAYER = "model.layers.0"
UP = f"{LAYER}.mlp.up_proj"


def run(tmp_path, names, scheme="fp8-block", config=LLAMA, shape=(128, 128), **options):
    """The result of converting matrices of these names, and the layers that came out in 8 bits."""
    tensors = {name + ".weight" * (len(shape) == 2): torch.randn(shape).bfloat16() for name in names}
    source = write_checkpoint(tmp_path / "in", tensors | {f"{UP}.weight": torch.randn(128, 128)}, config=config)
    result = convert(source, tmp_path / "out", scheme, force=True, device="cpu", search=False, **options)
    return result, set(result.errors) - {UP}


def left_because(result):
    return {name.removesuffix(".weight"): group.reason for group in result.left for name in group.names}


def test_the_projections_of_many_families_are_known(tmp_path):
    known = [
        *("self_attn.kv_a_proj_with_mqa", "self_attn.W_pack", "self_attention.query_key_value", "attn.Wqkv"),
        *("attention.wo", "attn.wq_a", "attn.wkv", "self_attn.attn_out", "linear_attn.in_proj_qkvz", "mixer.in_proj"),
        *("self_attn.indexer.wq_b", "self_attn.indexer.index_qk_proj", "mlp.dense_h_to_4h", "mlp.ff_out", "fc1"),
        *("feed_forward.intermediate_dense", "block_sparse_moe.experts.0.w3", "shared_mlp.input_linear"),
        *("linear", "shared_transformer.feed_forward.gate_up_proj_adapter_list.0.1"),
    ]
    names = {f"{LAYER}.{name}" for name in known}
    assert run(tmp_path, names)[1] == names


def test_other_matrices_are_left_and_listed_unless_they_are_included(tmp_path):
    unknown = [
        *("eh_proj", "mixer.x_proj", "linear_attn.in_proj_a", "self_attn.indexer.weights_proj", "self_attn.indexer.wk"),
        *("attn_hyper_connection.input_mix_weight_down", "attn.compressor.wkv", "something_new"),
    ]
    expected = {f"{LAYER}.{name}": UNKNOWN for name in unknown} | {
        "mtp.fc": UNKNOWN,
        "text_projection": UNKNOWN,
        f"{LAYER}.shared_head.head": "output head",
        f"{LAYER}.ple.ple_embedding.ngram_embedding.shard_0": "embedding",
        f"{LAYER}.self_attn.q_proj.lora_A": "adapter",
        "model.embed_audio.embedding_projection": "vision or audio tower",
        "mm_whisper_embeddings.whisper_encoder.transformer.layers.0.attention.wq": "vision or audio tower",
        "qformer.encoder.layer.0.attention.attention.query": "vision or audio tower",
    }
    result, quantized = run(tmp_path, expected)
    assert (quantized, left_because(result), result.warnings) == (set(), expected, [])
    assert all(map(open_checkpoint(tmp_path / "out").dialect.ignores, expected))

    result, quantized = run(tmp_path, expected, include=["eh_proj", "qformer"])
    assert quantized == {f"{LAYER}.eh_proj", "qformer.encoder.layer.0.attention.attention.query"}
    assert "No stock engine reads fp8linear_mixed" in result.warnings[0]


_SMALL = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_WHISPER = {
    f"{side}_{size}": 1 for side in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")
} | {"d_model": 8}


@pytest.mark.parametrize(
    ("architecture", "settings", "count"),
    [
        ("GPT2LMHeadModel", {"vocab_size": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}, 4),
        ("BertModel", _SMALL, 6),
        ("T5ForConditionalGeneration", {"vocab_size": 8, "d_model": 8, "d_ff": 8, "num_layers": 1}, 16),
        ("MT5ForConditionalGeneration", {"vocab_size": 8, "d_model": 8, "num_layers": 1, "num_decoder_layers": 1}, 18),
        ("WhisperForConditionalGeneration", _WHISPER, 16),
        ("ViTForImageClassification", _SMALL, 6),
        ("CLIPVisionModelWithProjection", _SMALL, 6),
    ],
)
def test_every_projection_of_an_encoder_or_a_decoder_is_quantized(tmp_path, architecture, settings, count):
    model_class = getattr(transformers, architecture)
    model_class(model_class.config_class(**settings)).save_pretrained(tmp_path / "in")
    assert convert(tmp_path / "in", tmp_path / "out", device="cpu").converted_tensors == count
    assert len(layers(fl.load_model(tmp_path / "out", device="cpu"))) == count


def test_from_an_8_bit_source_exactly_the_same_layers_are_8_bit(tmp_path):
    names = [f"{LAYER}.eh_proj", "visual.blocks.0.attn.qkv", f"{LAYER}.mlp.down_proj"]
    _, quantized = run(tmp_path, names, include=["eh_proj", "visual"], ignore="down_proj")
    for scheme in ("mxfp8", "int8-rotated"):
        result = convert(tmp_path / "out", tmp_path / scheme, scheme, device="cpu")
        assert set(result.errors) == {*quantized, UP} == {*names[:2], UP}
        assert left_because(result) == {names[2]: "unquantized in the source"}


def test_gpt_oss_keeps_its_experts_since_vllm_would_drop_their_scales(tmp_path):
    config, experts = (
        {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"]},
        f"{LAYER}.mlp.experts.down_proj",
    )
    for include in (None, "experts"):
        result, quantized = run(tmp_path, [experts], config=config, shape=(2, 128, 128), include=include)
        assert not quantized
        assert "scales of this family's experts" in left_because(result)[experts]
        assert result.serve_command


@pytest.mark.parametrize(
    ("family", "scheme", "shape", "safe"),
    [
        ("zaya", "fp8-block", (2, 128, 256), False),
        ("qwen3_vl_moe", "mxfp8", (2, 256, 128), False),
        ("qwen3_vl_moe", "mxfp8", (2, 128, 256), True),
        ("qwen3_vl_moe", "fp8-block", (2, 256, 128), True),
    ],
)
def test_other_fused_experts_whose_scales_vllm_misplaces_are_left(tmp_path, family, scheme, shape, safe):
    config = {"model_type": family, "hidden_size": 128}
    assert bool(run(tmp_path, [f"{LAYER}.mlp.experts.down_proj"], scheme, config, shape)[1]) == safe


def test_layers_that_vllm_fuses_behind_a_narrow_one_are_left_out_of_tall_blocks(tmp_path):
    names = {f"{LAYER}.self_attn.{part}_proj" for part in ("q", "b", "f_a", "o")}
    assert run(tmp_path, names, shape=(32, 128))[1] == {f"{LAYER}.self_attn.o_proj"}
    assert run(tmp_path, names, "mxfp8", shape=(32, 128))[1] == names


def test_a_layer_that_vllm_renames_is_also_listed_under_a_name_that_vllm_finds(tmp_path):
    run(tmp_path, ["model.altup_projections.1", "model.per_layer_model_projection"], config={"model_type": "gemma3n"})
    dialect = open_checkpoint(tmp_path / "out").dialect
    assert dialect.ignores("model.self_decoder.altup_projections.1")
    assert dialect.ignores("model.self_decoder.per_layer_model_projection")
    parts = [f"{LAYER}.self_attn.qkv_proj.{part}" for part in ("q_proj", "k_proj", "v_proj_current", "v_proj_delayed")]
    for scheme, key in (("fp8-block", "ignored_layers"), ("mxfp8", "ignore")):
        run(tmp_path, parts, scheme, {"model_type": "zaya"})
        assert f"{LAYER}.self_attn.qkv_proj.proj" in read_config(tmp_path / "out")["quantization_config"][key]
    run(tmp_path, [f"{LAYER}.mlp.experts.down_proj"], "mxfp8", {"model_type": "gpt_oss"}, (2, 128, 128))
    matching = open_checkpoint(tmp_path / "out").dialect.ignore.matching(f"{LAYER}.mlp.experts.0.down_proj")
    assert any("down_proj" not in pattern for pattern in matching)


@pytest.mark.parametrize(
    ("scheme", "head", "safe"),
    [("fp8-block", 128, True), ("mxfp8", 128, True), ("int8-rotated", 128, False), ("fp8-block", 96, False)],
)
def test_llama_4_keeps_q_k_and_v_where_vllm_would_part_rows_from_their_scales(tmp_path, scheme, head, safe):
    config = {"architectures": ["Llama4ForCausalLM"], "model_type": "llama4_text", "head_dim": head}
    names = {f"{LAYER}.self_attn.{part}_proj" for part in "qkv"}
    result, quantized = run(tmp_path, names, scheme, config)
    assert quantized == (names if safe else set())
    assert result.serve_command


@pytest.mark.parametrize(
    ("config", "options", "advice"),
    [
        (LLAMA, {}, "--quantization fp8linear"),
        (LLAMA | {"auto_map": {}}, {}, "--quantization fp8linear --trust-remote-code"),
        (LLAMA, {"ignore": "k_proj"}, "load_model"),
        (LLAMA, {"ignore": "self_attn"}, "--quantization fp8linear"),
        (LLAMA, {"scheme": "int8-block"}, "--quantization fp8linear"),
        (LLAMA, {"shape": (128, 192)}, "--quantization fp8linear"),
        ({"model_type": "dory", "architectures": ["DoryForCausalLM"]}, {}, "load_model"),
        ({"model_type": "dory", "architectures": ["DoryForCausalLM"]}, {"scheme": "mxfp8"}, "vllm serve"),
        ({"model_type": "t5", "architectures": ["T5Model"]}, {}, "load_model"),
        ({"model_type": "novel", "auto_map": {}}, {}, "load_weights"),
        ({"size": 1}, {}, "load_weights"),
    ],
)
def test_the_summary_ends_with_a_way_to_load_that_works(tmp_path, config, options, advice):
    names = [f"{LAYER}.{name}" for name in ("self_attn.q_proj", "self_attn.k_proj", "mlp.experts.0.down_proj")]
    result, _ = run(tmp_path, names, config=config, **options)
    assert advice in (result.serve_command or result.load_code[-1])


def test_fused_experts_whose_gate_ends_inside_a_block_get_no_serve_command(tmp_path):
    names = [f"{LAYER}.mlp.experts.gate_up_proj"]
    assert run(tmp_path, names, shape=(2, 384, 128))[0].serve_command is None
    assert run(tmp_path, names, shape=(2, 384, 128), aligned_only=True)[0].serve_command
    assert run(tmp_path, names, "mxfp8", shape=(2, 384, 128))[0].serve_command


def test_an_included_head_is_rotated_int8_in_the_mixed_dialect(original, tmp_path):
    convert(original("llama"), tmp_path / "out", include="lm_head", search=False, device="cpu")
    assert read_config(tmp_path / "out")["quantization_config"] == {
        "quant_method": "fp8linear_mixed",
        "version": 3,
        "groups": [
            {"scheme": "int8-rotated", "block": "channel", "layers": ["lm_head"]},
            {"scheme": "fp8-block", "block": [128, 128]},
        ],
        "ignored_layers": ["model.embed_tokens"],
    }
    loaded = fl.load_model(tmp_path / "out", device="cpu")
    in_memory = fl.quantize_model(fl.load_model(original("llama"), device="cpu"), include="lm_head")
    assert loaded.lm_head.scheme.name == "int8-rotated"
    assert torch.equal(outputs(loaded), outputs(in_memory))
    convert(tmp_path / "out", tmp_path / "again", device="cpu")
    assert same_bits(read_tensors(tmp_path / "again"), read_tensors(tmp_path / "out"))


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_a_tied_head_is_quantized_from_the_embedding_which_stays(original, tmp_path, family):
    convert(original(family), tmp_path / "out", include="lm_head", search=False, device="cpu")
    model = fl.load_model(original(family), device="cpu")
    table = model.get_input_embeddings().weight.clone()
    fl.save_model(fl.quantize_model(model, include="lm_head"), tmp_path / "saved")
    assert same_bits(read_tensors(tmp_path / "saved"), read_tensors(tmp_path / "out"))
    on_load = fl.load_model(original(family), device="cpu", scheme="fp8-block", include="lm_head")
    for each in (model, on_load, *(fl.load_model(tmp_path / name, device="cpu") for name in ("out", "saved"))):
        assert_same(each.lm_head.quantized(), fl.quantize(table, "int8-rotated", block="channel"))
        assert torch.equal(each.get_input_embeddings().weight, table)
        assert torch.equal(outputs(each), outputs(model))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"include": "eh_prj"}, "'eh_prj' matches no linear layer; use whole parts"),
        ({"include": "embed_tokens"}, "matches no linear layer"),
        ({"include": "lm_head", "config": LLAMA | {"tie_word_embeddings": False}}, "tied to the embedding"),
        ({"ignore": [0]}, "ignore: the pattern 0 is not a string"),
    ],
)
def test_a_pattern_that_can_have_no_effect_is_refused(tmp_path, options, cause):
    with pytest.raises(fl.Error, match=cause):
        run(tmp_path, ["model.embed_tokens"], **options)
    assert not (tmp_path / "out").exists()
