"""`convert --adapter` against PEFT: whatever it saves is merged as it would merge it, or is refused by name."""

import copy
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fp8linear as fl
from fp8linear.checkpoint.convert import convert, transcode
from fp8linear.checkpoint.convert.adapter import Merge, merged, read_adapter
from fp8linear.checkpoint.read.reader import open_checkpoint

from .folders import content, put
from .models import FAMILIES, build, distance, outputs, read_config, read_tensors, write_checkpoint

EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
TIED = {"ensure_weight_tying": True}
CASES = {
    "plain": ("llama", {"target_modules": "all-linear"}),
    "rsLoRA": ("llama", {"use_rslora": True}),
    "patterns": ("llama", {"rank_pattern": {"q_proj": 2, "proj": 3}, "alpha_pattern": {r"1\.self_attn\.._proj": 3}}),
    "DoRA": ("llama", {"use_dora": True, "target_modules": ["up_proj", "embed_tokens", "lm_head"]}),
    "Conv1D": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "Conv1D, DoRA": ("gpt2", {"target_modules": ["c_proj"], "use_dora": True}),
    "embedding": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "modules to save": ("llama", {"modules_to_save": ["lm_head", "norm", "layers.0.mlp"]}),
    "all biases": ("gpt2", {"bias": "all"}),
    "LoRA's own bias": ("gpt2", {"lora_bias": True, "bias": "lora_only"}),
    "tokens": ("llama", {"trainable_token_indices": {"embed_tokens": [5, 40, 7], "lm_head": [9]}}),
    "tied tokens": ("qwen3", {"trainable_token_indices": list(range(3, 90, 2))}),
    "tied, trained together": ("qwen3", {"modules_to_save": ["embed_tokens"]} | TIED),
    "tied, adapted together": ("qwen3", {"target_modules": ["embed_tokens"]} | TIED),
    "untied by the embedding": ("qwen3", {"target_modules": ["embed_tokens"]}),
    "untied by the head": ("qwen3", {"target_modules": ["lm_head"]}),
    "untied by a copy": ("qwen3", {"modules_to_save": ["embed_tokens"]}),
    "experts stored one by one": ("qwen3-moe", EXPERTS | {"rank_pattern": {"experts.down_proj": 2}}),
    "experts stored fused": ("qwen3-moe fused", EXPERTS),
    "experts saved whole": ("qwen3-moe", {"target_modules": ["q_proj"], "modules_to_save": ["experts"]}),
    "renamed experts, router": (
        "mixtral",
        {"target_modules": [], "target_parameters": ["gate_up_proj", "gate.weight"]},
    ),
    "transposed experts": ("gpt-oss", EXPERTS),
    "Llama 4's experts": ("llama4", EXPERTS),
    "renamed layers, convolution": ("llava", {"target_modules": ["q_proj", "linear_1", "patch_embedding"]}),
}


def train(model, folder, **options):
    """A PEFT model whose every trainable parameter has moved, saved in `folder`."""
    torch.manual_seed(1)
    tuned = peft.get_peft_model(model.float(), peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | copy.deepcopy(options)))
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    tuned.save_pretrained(folder)
    return tuned.eval()


def merged_model(base, adapter, folder, model_class):
    """The merged tensors before any rounding, loaded by transformers."""
    checkpoint = Merge(open_checkpoint(base), read_adapter(adapter)).checkpoint
    write_checkpoint(folder, {name: t.read() for name, t in checkpoint.tensors.items()}, config=checkpoint.config)
    model, report = model_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    return model


def edit(adapter, tensors=lambda saved: saved, **settings):
    config, weights = adapter / "adapter_config.json", adapter / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    save_file({name: tensor.clone() for name, tensor in tensors(load_file(weights)).items()}, weights)


@pytest.fixture
def adapter(tmp_path):
    train(build("llama"), tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize("case", CASES)
def test_the_merge_is_pefts(original, tmp_path, monkeypatch, case):
    monkeypatch.setattr(transcode, "strip_elements", lambda device, workers: 1)
    monkeypatch.setattr(transcode, "_COPY_BYTES", 9_000)
    monkeypatch.setattr(merged, "_STRIP", 5_000)
    family, *fused = CASES[case][0].split()
    base, tuned = original(family, bool(fused)), train(build(family), tmp_path / "adapter", **CASES[case][1])
    ours = merged_model(base, tmp_path / "adapter", tmp_path / "merged", getattr(transformers, FAMILIES[family][0]))
    trained = outputs(tuned)
    assert distance(outputs(ours), trained) < 1e-4 < 1e-2 < distance(outputs(build(family).float()), trained)
    # merge_and_unload adds each update of a tied weight to both of its uses, which is not the model that was trained.
    if "tied" not in case or case == "tied tokens":
        torch.testing.assert_close(ours.state_dict(), tuned.merge_and_unload().state_dict(), rtol=1e-5, atol=1e-6)

    result = convert(base, tmp_path / "out", "int8-block", adapter=tmp_path / "adapter", block="channel", device="cpu")
    expected, written = read_tensors(tmp_path / "merged"), open_checkpoint(result.dest)
    for name, tensor in expected.items():
        if name not in written.weights:
            assert torch.equal(written.tensors[name].read(), tensor.to(written.tensors[name].dtype)), name
    assert distance(outputs(fl.load_model(result.dest, device="cpu", dtype=torch.float32)), trained) < 0.1
    is_untied = case.startswith("untied")
    assert any("no longer tied" in warning for warning in result.warnings) == is_untied
    assert read_config(result.dest)["tie_word_embeddings"] == (
        read_config(base)["tie_word_embeddings"] and not is_untied
    )


def test_an_update_far_below_the_sources_precision_arrives(original, tmp_path):
    tuned = train(build("llama"), tmp_path / "adapter", target_modules="all-linear", lora_alpha=0.02)
    dest = convert(original("llama"), tmp_path / "out", "int8-rotated", adapter=tmp_path / "adapter", device="cpu").dest
    before, after = build("llama").state_dict(), tuned.merge_and_unload().state_dict()
    got = {name: weight.read().dequantize() for name, weight in open_checkpoint(dest).weights.items()}
    found, wanted = (torch.cat([(state[name] - before[name]).flatten() for name in got]) for state in (got, after))
    assert float(found @ wanted / (wanted @ wanted)) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_new_tokens_come_with_the_adapters_tokenizer(original, tmp_path, family):
    base = put(tmp_path / "base", content(original(family)))
    put(base, dict.fromkeys(["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "README.md"], b"base"))
    model = build(family)
    model.resize_token_embeddings(100, mean_resizing=False)
    tuned = train(model, adapter := tmp_path / "adapter")
    tuned.save_pretrained(adapter, save_embedding_layers=True)
    put(adapter, dict.fromkeys(["tokenizer.json", "tokenizer_config.json", "README.md"], b"tuned"))
    dest = convert(base, tmp_path / "out", "int8-block", adapter=adapter, device="cpu").dest
    assert distance(outputs(fl.load_model(dest, device="cpu")), outputs(tuned)) < 0.05
    side = {name: data for name, data in content(dest).items() if data in (b"base", b"tuned")}
    assert side == {"tokenizer.json": b"tuned", "tokenizer_config.json": b"tuned"}
    assert "\nbase\n" in (dest / "README.md").read_text()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("base_model.model.", ""),
        ("base_model.model.model.", "base_model.model."),
        ("base_model.model.", "_orig_mod.base_model.model."),
        (".weight", ".default.weight"),
    ],
)
def test_other_spellings_of_the_keys_give_the_same_model(original, adapter, tmp_path, old, new):
    expected = convert(original("llama"), tmp_path / "expected", adapter=adapter, device="cpu").dest
    edit(adapter, lambda saved: {name.replace(old, new): tensor for name, tensor in saved.items()})
    found = convert(original("llama"), tmp_path / "out", adapter=adapter, device="cpu").dest
    assert content(found)["model.safetensors"] == content(expected)["model.safetensors"]


@pytest.mark.parametrize("config", [None, {"architectures": ["OwnCode"]}])
def test_an_adapter_may_use_the_stored_names(original, adapter, tmp_path, config):
    base = write_checkpoint(
        tmp_path / "base", read_tensors(original("mixtral")), config=config or read_config(original("mixtral"))
    )
    layer, a, b = "model.layers.1.block_sparse_moe.experts.2.w3", torch.randn(4, 128), torch.randn(256, 4)
    edit(adapter, lambda _: {f"base_model.model.{layer}.lora_{n}.weight": t for n, t in (("A", a), ("B", b))})
    merge = Merge(open_checkpoint(base), read_adapter(adapter))
    assert merge.changed == {f"{layer}.weight"}
    expected = read_tensors(base)[f"{layer}.weight"] + 1.5 * b @ a
    torch.testing.assert_close(merge.checkpoint.tensors[f"{layer}.weight"].read(), expected)


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        ({"peft_type": "IA3"}, {}, "peft_type is 'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "changes the base weights"),
        ({"alora_invocation_tokens": [1]}, {}, "alora_invocation_tokens is set"),
        ({"layer_replication": [[0, 1]]}, {}, "layer_replication is set"),
        ({"next_years_variant": True}, {}, "next_years_variant is set"),
        ({"r": 8}, {}, "the settings give the rank 8"),
        ({"lora_alpha": "big"}, {}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, {}, "not a regular expression"),
        ({"rank_pattern": {r"(.?){40}(.?){40}\3\4\d": 1}}, {}, "takes too long"),
        ({"use_dora": True}, {}, "no lora_magnitude_vector"),
        ({}, {f"{Q}.lora_magnitude_vector": torch.ones(128)}, "give .*lora_magnitude_vector no meaning"),
        ({}, {f"{Q}.lora_B.weight": None}, "no lora_B"),
        ({}, {f"{Q}.lora_E": torch.ones(4, 1)}, "the model has no .*lora_E"),
        ({}, {f"{Q}.lora_A.other.weight": torch.ones(4, 128)}, "the model has no .*other"),
        ({}, {f"{Q}.lora_B.bias": torch.ones(128)}, "the model has no .*q_proj.bias"),
        ({}, {f"{Q}.lora_B.weight": torch.ones(64, 4)}, r"its update is \(64, 128\)"),
        ({}, {f"{Q}.lora_B.weight": torch.full((128, 4), torch.nan)}, "q_proj.weight: with the adapter it holds NaN"),
        ({}, {"base_model.model.score.weight": torch.ones(2, 128)}, "the model has no score.weight"),
        ({}, {"base_model.model.model.norm.weight": torch.ones(64)}, r"its shape is \(64,\)"),
        ({}, {"base_model.model.lm_head.weight": torch.ones(99, 128)}, "99 rows, but not model.embed_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_merged_is_named(original, adapter, tmp_path, settings, tensors, cause):
    edit(adapter, lambda saved: {name: t for name, t in (saved | tensors).items() if t is not None}, **settings)
    with pytest.raises(fl.Error, match=f"{cause}.*; "):
        convert(original("llama"), tmp_path / "out", adapter=adapter, device="cpu")
    assert list(tmp_path.iterdir()) == [adapter]


def test_a_layer_that_transformers_rearranges_is_refused(original, tmp_path):
    train(build("nomic-bert"), tmp_path / "adapter", target_modules=["q_proj"])
    with pytest.raises(fl.Error, match=r"rearranges .*Wqkv"):
        convert(original("nomic-bert"), tmp_path / "out", adapter=tmp_path / "adapter", device="cpu")


def test_a_head_is_not_untied_where_vllm_would_tie_it_again(tmp_path):
    model = transformers.CohereForCausalLM(transformers.CohereConfig(**FAMILIES["llama"][1]))
    model.save_pretrained(tmp_path / "base")
    train(model, tmp_path / "adapter", target_modules=["lm_head"])
    with pytest.raises(fl.Error, match="vLLM would ignore this family's head"):
        convert(tmp_path / "base", tmp_path / "out", adapter=tmp_path / "adapter", device="cpu")


@pytest.mark.parametrize(
    ("family", "merged", "refused"),
    [
        ("qwen3-moe", ["0.19.1", "0.20.0", "1.0.0"], [None, "0.18.1", "0.19.0", "0.19.1.dev0@UNKNOWN"]),
        ("gpt-oss", [None, "0.18.1", "0.19.1"], ["0.18.2.dev0@UNKNOWN", "0.19.0"]),
    ],
)
def test_square_experts_merge_only_if_their_peft_agrees_on_the_sides(tmp_path, family, merged, refused):
    def merge(version):
        edit(tmp_path / "adapter", peft_version=version)
        return Merge(open_checkpoint(tmp_path / "base"), read_adapter(tmp_path / "adapter"))

    name, settings = FAMILIES[family]
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**settings | {"intermediate_size": 128}))
    model.save_pretrained(tmp_path / "base")
    train(model, tmp_path / "adapter", **EXPERTS)
    assert all(merge(version).changed for version in merged)
    for version in refused:
        with pytest.raises(fl.Error, match="down_proj is square"):
            merge(version)


def test_bad_arguments_are_named(original, adapter, tmp_path):
    base, out = original("llama"), tmp_path / "out"
    quantized = convert(base, tmp_path / "fp8", device="cpu").dest
    for arguments, cause in {
        (quantized, out, "fp8-block", adapter): "already quantized",
        (base, out, "bf16", adapter): "choose an 8-bit scheme",
        (base, out, "fp8-block", base): "no adapter_config.json",
        (base, adapter, "fp8-block", adapter): "holds the source",
    }.items():
        with pytest.raises(fl.Error, match=cause):
            convert(*arguments[:3], adapter=arguments[3], force=True, device="cpu")


def test_an_adapter_in_the_sources_folder_is_applied_once(original, adapter, tmp_path):
    other = put(tmp_path / "other", content(adapter))
    both = put(adapter, content(original("llama")))
    assert "adapter_config.json" not in content(convert(both, tmp_path / "out", adapter=both, device="cpu").dest)
    with pytest.raises(fl.Error, match="an adapter of its own"):
        convert(both, tmp_path / "out", adapter=other, device="cpu")


@pytest.mark.parametrize("change", [None, "alpha", "weights", "no adapter"])
def test_shards_are_resumed_only_for_the_same_adapter(original, adapter, tmp_path, change):
    def run(dest, **options):
        return convert(original("llama"), tmp_path / dest, device="cpu", shard_bytes=50_000, search=False, **options)

    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run("out", adapter=adapter, progress=interrupt)
    if change == "alpha":
        config = adapter / "adapter_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 7}))
    if change == "weights":
        edit(adapter, lambda saved: {name: 2 * tensor for name, tensor in saved.items()})
    options = {} if change == "no adapter" else {"adapter": adapter}
    resumed, fresh = run("out", **options), run("fresh", **options)
    assert content(resumed.dest) == content(fresh.dest)
    assert (resumed.resumed_shards == len(list(fresh.dest.glob("*.safetensors"))) - 1) == (change is None)
    assert run("out", **options).already_done
    with pytest.raises(fl.Error, match="not empty"):
        run("out", **({} if options else {"adapter": adapter}))
