"""PEFT on quantized models, through its public calls and with no warning."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fp8linear as fl
from fp8linear.checkpoint.convert import convert
from fp8linear.nn.rounded import check_history

from ..checkpoint.models import build, distance, layers, outputs, read_config, read_tensors, same_bits

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def lora(**options):
    """An adapter that starts as noise, so that losing it would show."""
    return peft.LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False, "r": 4} | options)


def adapted(model):
    return {name for name, module in model.named_modules() if isinstance(module, peft.tuners.lora.LoraLayer)}


def test_all_linear_adapts_quantized_and_plain_layers_alike():
    model = peft.get_peft_model(fl.quantize_model(build("llama"), ignore="layers.0"), lora())
    assert len(layers(model)) == 7
    assert adapted(model) == adapted(peft.get_peft_model(build("llama"), lora()))
    assert len(adapted(model)) == 14


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_an_adapter_gives_the_same_model_in_any_order(tmp_path, family):
    model = peft.get_peft_model(build(family), lora(target_modules=r".*(_proj|query|dense)")).eval()
    model.save_pretrained(tmp_path / "before")
    fl.quantize_model(model)
    model.save_pretrained(tmp_path / "after")
    assert same_bits(read_tensors(tmp_path / "after"), read_tensors(tmp_path / "before"))

    base = fl.quantize_model(build(family))
    assert {name.removeprefix("base_model.model.").removesuffix(".base_layer") for name in layers(model)} == set(
        layers(base)
    )
    expected = outputs(model)
    assert distance(outputs(base), expected) > 0.1
    assert torch.equal(outputs(peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "after")), expected)
    base.load_adapter(str(tmp_path / "after"))
    assert distance(outputs(base), expected) < 0.05  # transformers holds an adapter in BF16, and PEFT in FP32
    later = build(family)
    later.load_adapter(str(tmp_path / "after"))
    assert torch.equal(outputs(fl.quantize_model(later)), outputs(base))


def test_an_adapter_loads_with_its_8_bit_base_and_is_saved_alone(tmp_path):
    fl.save_model(fl.quantize_model(build("llama")), tmp_path / "base")
    model = peft.get_peft_model(fl.load_model(tmp_path / "base", device="cpu"), lora())
    model.save_pretrained(tmp_path / "adapter")
    options = {"quantization_config": fl.Fp8LinearConfig()}
    assert torch.equal(outputs(peft.AutoPeftModel.from_pretrained(tmp_path / "adapter", **options)), outputs(model))
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter", **options)
    assert (len(layers(again)), len(adapted(again))) == (14, 14)
    assert distance(outputs(again), outputs(model)) < 0.05
    again.save_pretrained(tmp_path / "again")
    assert read_tensors(tmp_path / "again").keys() == read_tensors(tmp_path / "adapter").keys()

    with pytest.raises(fl.Error, match="wrapped in adapters"):
        model.get_base_model().save_pretrained(tmp_path / "wrapped")
    fl.save_model(model, tmp_path / "whole")
    blank = peft.get_peft_model(build("llama"), lora())
    assert torch.equal(outputs(fl.load_weights(blank, tmp_path / "whole")), outputs(model))


def test_patterns_may_name_layers_with_or_without_the_wrappers():
    model = peft.get_peft_model(build("llama"), lora(target_modules=["down_proj", "up_proj", "lm_head"]))
    ignore = [r"re:model\..*down_proj$", "base_model.model.model.layers.0", "lora_A"]
    fl.quantize_model(model, ignore=ignore, include="lm_head")
    assert len(layers(model)) == 7
    assert type(model.lm_head.base_layer) is fl.RotatedInt8Linear


@pytest.mark.parametrize(
    "config",
    [
        lora(use_dora=True),
        peft.IA3Config(
            target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"], init_ia3_weights=False
        ),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, prefix_projection=True),
    ],
    ids=["dora", "ia3", "prefix"],
)
def test_other_adapters_stay_unquantized_and_train(config):
    first = peft.get_peft_model(fl.quantize_model(build("llama").float()), copy.deepcopy(config))
    second = fl.quantize_model(peft.get_peft_model(build("llama").float(), copy.deepcopy(config)))
    for model in (first, second):
        assert len(layers(model)) == 14
        tokens = torch.arange(3, 12)[None]
        model(input_ids=tokens, labels=tokens).loss.backward()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        assert trained
        assert all(parameter.grad.any() for parameter in trained)


def test_a_module_to_save_is_trained_even_if_it_was_quantized():
    config = lora(target_modules=["q_proj"], modules_to_save=["o_proj"])
    model = peft.get_peft_model(fl.quantize_model(build("llama")), config)
    model(torch.arange(3, 12)[None]).logits.sum().backward()
    assert model.get_base_model().model.layers[0].self_attn.o_proj.modules_to_save["default"].weight.grad.any()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_adapter_merges_after_dequantizing_and_is_not_rounded_away_again(family):
    model = peft.get_peft_model(build(family).float(), lora(use_dora=True, fan_in_fan_out=family == "gpt2")).eval()
    expected = outputs(model)
    assert distance(outputs(fl.quantize_model(model, "int8-rotated")), expected) < 0.03
    with pytest.raises(fl.Error, match="convert BASE DEST --adapter DIR"):
        model.merge_adapter()
    assert distance(outputs(fl.dequantize_model(model).merge_and_unload()), expected) < 0.03
    with pytest.raises(fl.Error, match=r"dequantized and then changed.*convert BASE DEST --adapter DIR"):
        fl.quantize_model(model.get_base_model())
    assert not layers(model)


@pytest.mark.parametrize("by", ["dequantize_model", "convert"])
def test_saving_and_loading_do_not_hide_that_a_merge_would_be_rounded_away(tmp_path, by):
    plain, merged = tmp_path / "plain", tmp_path / "merged"
    fl.save_model(model := fl.quantize_model(build("llama")), tmp_path / "fp8")
    if by == "convert":
        convert(tmp_path / "fp8", plain, "bf16", device="cpu")
    else:
        fl.dequantize_model(model).save_pretrained(plain)
    assert layers(fl.load_model(plain, scheme="int8-block", device="cpu"))  # nothing has changed yet
    assert "_fp8linear_dequantized" not in read_config(convert(plain, tmp_path / "again", device="cpu").dest)

    tuned = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(plain), lora())
    tuned.save_pretrained(tmp_path / "adapter")
    with pytest.raises(fl.Error, match="was dequantized, so the adapter's update would round away"):
        convert(plain, tmp_path / "out", adapter=tmp_path / "adapter", device="cpu")
    tuned.merge_and_unload().save_pretrained(merged)
    for quantize in (
        lambda: convert(merged, tmp_path / "out", device="cpu"),
        lambda: fl.load_model(merged, scheme="fp8-block", device="cpu"),
        lambda: fl.quantize_model(transformers.AutoModelForCausalLM.from_pretrained(merged)),
    ):
        with pytest.raises(fl.Error, match=r"dequantized and then changed.*--adapter DIR.*delete _fp8linear_deq"):
            quantize()

    config = {key: value for key, value in read_config(merged).items() if key != "_fp8linear_dequantized"}
    (merged / "config.json").write_text(json.dumps(config))
    assert layers(fl.load_model(merged, scheme="fp8-block", device="cpu"))


def test_a_dequantized_checkpoint_that_is_changed_by_hand_is_recognised_too(tmp_path):
    fl.dequantize_model(fl.quantize_model(build("llama"))).save_pretrained(plain := tmp_path / "plain")
    model, _ = transformers.AutoModelForCausalLM.from_pretrained(plain, output_loading_info=True)
    model.save_pretrained(tmp_path / "same")
    assert layers(fl.load_model(tmp_path / "same", scheme="fp8-block", device="cpu"))
    model.model.layers[1].mlp.up_proj.weight.data += 1e-4
    model.save_pretrained(tmp_path / "changed")
    for quantize in (lambda: fl.quantize_model(model), lambda: convert(tmp_path / "changed", tmp_path / "out")):
        with pytest.raises(fl.Error, match="dequantized and then changed"):
            quantize()


@pytest.mark.parametrize("by", ["dequantize_model", "convert"])
def test_a_change_by_a_program_without_fp8linear_is_recognised_and_a_cast_is_none(tmp_path, by):
    """Such a program writes new weights, and copies our keys of the config as they are."""
    plain, load = tmp_path / "plain", transformers.AutoModelForCausalLM.from_pretrained
    fl.save_model(model := fl.quantize_model(build("llama")), tmp_path / "fp8")
    if by == "convert":
        convert(tmp_path / "fp8", plain, "bf16", device="cpu")
    else:
        fl.dequantize_model(model).save_pretrained(plain)
    stored = {name: tensor.clone() for name, tensor in load_file(plain / "model.safetensors").items()}
    uses = (
        lambda: convert(plain, tmp_path / "out", device="cpu", force=True),
        lambda: fl.load_model(plain, scheme="fp8-block", device="cpu"),
        lambda: load(plain, quantization_config=fl.Fp8LinearConfig("fp8-block")),
        lambda: fl.quantize_model(load(plain)),
        lambda: check_history(transformers.AutoConfig.from_pretrained(plain).to_dict()),  # as the engines ask
    )
    for dtype in (torch.float16, torch.float32):
        save_file({name: tensor.to(dtype) for name, tensor in stored.items()}, plain / "model.safetensors")
        for use in uses:
            use()
    stored["model.layers.1.self_attn.v_proj.weight"] += 1e-4
    save_file(stored, plain / "model.safetensors")
    for use in uses:
        with pytest.raises(fl.Error, match="dequantized and then changed"):
            use()


def test_an_adapter_can_be_taken_off_again():
    base = fl.quantize_model(build("llama"))
    expected = outputs(base)
    assert torch.equal(outputs(peft.get_peft_model(base, lora()).unload()), expected)


@pytest.mark.parametrize(("family", "count"), [("qwen3-moe", 8), ("qwen2-moe-ragged", 16), ("gpt-oss", 8)])
def test_all_linear_leaves_routed_experts_in_8_bits(tmp_path, family, count):
    model = peft.get_peft_model(fl.quantize_model(build(family)), lora()).eval()
    assert len(adapted(model)) == count
    model.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(fl.quantize_model(build(family)), tmp_path)
    assert sum(isinstance(module, fl.QuantExperts) for module in again.modules()) == 2
    assert torch.equal(outputs(again), outputs(model))


@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]},
        {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]},
    ],
)
def test_an_adapter_for_experts_is_not_lost_on_a_quantized_base(tmp_path, targets):
    model = peft.get_peft_model(build("qwen3-moe").float(), lora(**targets)).eval()
    model.save_pretrained(tmp_path)
    base = fl.quantize_model(build("qwen3-moe").float(), "int8-rotated")
    with pytest.warns(fl.UnquantizedWarning, match="2 layers of experts are dequantized"):
        again = peft.PeftModel.from_pretrained(base, tmp_path)
    errors = (outputs(again) - outputs(model)).norm(dim=-1) / outputs(model).norm(dim=-1)
    assert errors.quantile(0.75) < 0.05  # a router's near-tie may flip at a few tokens
    assert not any(parameter.requires_grad for parameter in again.parameters())


def test_an_adapter_for_gpt2s_transposed_layers_loads(tmp_path):
    model = peft.get_peft_model(build("gpt2").float(), lora(fan_in_fan_out=True)).eval()
    model.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(fl.quantize_model(build("gpt2").float(), "int8-rotated"), tmp_path)
    assert distance(outputs(again), outputs(model)) < 0.03
    with pytest.raises(fl.Error, match=r"this is an adapter.*pass its base model"):
        fl.load_model(tmp_path)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_the_trainer_trains_an_adapter_and_resumes(tmp_path):
    def train(steps, **options):
        torch.manual_seed(0)
        model = peft.get_peft_model(fl.quantize_model(build("llama")), lora(task_type="CAUSAL_LM"))
        settings = {"save_steps": 1, "lr_scheduler_type": "constant", "learning_rate": 0.01, "use_cpu": True}
        arguments = transformers.TrainingArguments(tmp_path, max_steps=steps, report_to=[], **settings)
        data = [dict.fromkeys(("input_ids", "labels"), torch.arange(3, 12))]
        transformers.Trainer(model, arguments, train_dataset=data).train(**options)
        return outputs(model)

    once = train(1)
    assert torch.equal(resumed := train(2, resume_from_checkpoint=True), train(2))
    assert distance(resumed, once) > 0.05


def test_experts_that_an_adapter_changes_stay_unquantized():
    config = lora(target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    model = peft.get_peft_model(build("qwen3-moe").float(), config).eval()
    expected = outputs(model)
    with pytest.warns(fl.UnquantizedWarning, match="an adapter needs"):
        fl.quantize_model(model, "int8-rotated")
    assert len(layers(model)) == 8
    assert distance(outputs(model), expected) < 0.05
