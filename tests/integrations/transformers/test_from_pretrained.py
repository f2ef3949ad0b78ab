"""Loading by habit: `from_pretrained`, `pipeline`, and transformers' own arguments to `load_model`."""

import copy
import json
import pickle
import shutil
from functools import partial

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM
from transformers.trainer_utils import validate_quantization_for_training

import fp8linear as fl
from fp8linear.checkpoint.convert import convert
from fp8linear.checkpoint.dialects import MIXED_METHOD, ROTATED_METHOD
from fp8linear.integrations.transformers.registration import OWN_DIALECTS
from fp8linear.nn.state import quantized_weights
from fp8linear.paths import PREFER_WEIGHT_ONLY

from ...checkpoint.folders import content
from ...checkpoint.models import build, layers, outputs, read_config, read_tensors, same_bits, write_checkpoint
from ...support.forks import output_of
from ...support.oracle import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def converted(original, tmp_path):
    def make(family="llama", scheme="fp8-block"):
        convert(original(family), tmp_path / scheme, scheme, search=False, device="cpu")
        return tmp_path / scheme

    return make


def load(folder, **options):
    return fl.load_model(folder, device="cpu", **options)


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(read_config(folder) | changes))


@pytest.mark.parametrize("scheme", ["fp8-block", "mxfp8", "int8-block", "int8-rotated"])
@pytest.mark.parametrize("family", ["llama-ragged", "qwen3-moe"])
def test_our_config_puts_any_stored_scheme_on_our_layers(converted, family, scheme):
    folder = converted(family, scheme)
    config = fl.Fp8LinearConfig(batch_invariant=True)
    model, report = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, output_loading_info=True)
    assert not any(report.values())
    assert same_bits(model.state_dict(), load(folder).state_dict())
    assert {(layer.scheme.name, layer.batch_invariant) for layer in layers(model).values()} == {(scheme, True)}
    assert (model.config.quantization_config.scheme, config.scheme) == (scheme, "fp8-block")


@pytest.mark.parametrize("in_own_file", [False, True])
def test_a_dialect_that_transformers_does_not_know_loads(converted, tmp_path, in_own_file):
    folder = converted()
    tensors = {name.removesuffix("_inv"): tensor for name, tensor in read_tensors(folder).items()}
    config, dialect = read_config(folder), {"quant_algo": "FP8_PB_WO", "exclude_modules": ["lm_head"]}
    del config["quantization_config"]
    modelopt = write_checkpoint(tmp_path / "modelopt", tensors, None if in_own_file else dialect, config)
    if in_own_file:
        (modelopt / "hf_quant_config.json").write_text(json.dumps({"quantization": dialect}))
    model = AutoModelForCausalLM.from_pretrained(modelopt, quantization_config=fl.Fp8LinearConfig())
    assert same_bits(model.state_dict(), load(folder).state_dict())


def test_without_our_config_a_stock_dialect_goes_to_transformers(converted):
    assert not layers(AutoModelForCausalLM.from_pretrained(converted()))


def test_another_class_than_the_stored_one_loads(converted, original):
    config = fl.Fp8LinearConfig()
    folder = converted()
    assert same_bits(
        AutoModel.from_pretrained(folder, quantization_config=config).state_dict(), load(folder).model.state_dict()
    )
    classifier = transformers.BertForSequenceClassification.from_pretrained(
        original("bert"), quantization_config=config
    )
    assert len(layers(classifier)) == 12
    sizes = {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 1, "vocab_size": 96}
    transformers.DistilBertModel(transformers.DistilBertConfig(**sizes)).save_pretrained(folder)
    model = transformers.DistilBertForSequenceClassification.from_pretrained(folder, quantization_config=config)
    assert (len(layers(model)), type(model.pre_classifier)) == (6, torch.nn.Linear)  # which is new, and to be trained


def test_a_key_mapping_reaches_8_bit_weights(converted, tmp_path):
    folder = converted()
    tensors = {name.replace("layers", "blocks"): tensor for name, tensor in read_tensors(folder).items()}
    renamed = write_checkpoint(tmp_path / "renamed", tensors, config=read_config(folder))
    options = {"quantization_config": fl.Fp8LinearConfig(), "key_mapping": {"blocks": "layers"}}
    assert torch.equal(outputs(AutoModelForCausalLM.from_pretrained(renamed, **options)), outputs(load(folder)))


def test_what_from_pretrained_cannot_do_is_refused(converted):
    folder, config = converted(), fl.Fp8LinearConfig()
    with pytest.raises(fl.Error, match="already quantized as fp8-block"):
        AutoModelForCausalLM.from_pretrained(folder, quantization_config=fl.Fp8LinearConfig("mxfp8"))
    with pytest.warns(UserWarning, match="have no effect"):
        AutoModelForCausalLM.from_pretrained(folder, quantization_config=fl.Fp8LinearConfig(ignore="layers.0"))
    stored = {"config": transformers.AutoConfig.from_pretrained(folder), "state_dict": read_tensors(folder)}
    with pytest.raises(fl.Error, match="cannot come from a `state_dict`"):
        transformers.LlamaForCausalLM.from_pretrained(None, quantization_config=config, **stored)
    shutil.copy(folder / "model.safetensors", folder / "model.other.safetensors")
    with pytest.raises(fl.Error, match="leave out `variant`"):
        AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, variant="other")
    edit_config(folder, quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(fl.Error, match="gptq"):
        AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


def test_importing_us_is_enough_for_our_int8_checkpoints(converted):
    """With us first, which needs the import hook. The other order is the plain call that test_other_libraries has."""
    imports = "import fp8linear; assert 'transformers' not in sys.modules; from transformers import LlamaForCausalLM"
    program = (
        f"import sys; {imports}; print(type(LlamaForCausalLM.from_pretrained(sys.argv[1]).model.layers[0].mlp.up_proj))"
    )
    output = output_of(program, converted(scheme="int8-block"))
    assert "BlockInt8Linear" in output


def test_every_dialect_of_our_own_is_registered():
    assert {ROTATED_METHOD, MIXED_METHOD} < set(OWN_DIALECTS)


@pytest.mark.parametrize("stored", [True, False], ids=["8-bit", "16-bit"])
@pytest.mark.parametrize("family", ["llama", "qwen3-moe"])
def test_a_device_map_counts_one_byte_for_each_quantized_weight(converted, original, family, stored):
    folder = converted(family) if stored else original(family)
    expected = load(folder, scheme="fp8-block")
    needed = sum(tensor.nbytes for tensor in expected.state_dict().values())
    options = {"scheme": "fp8-block", "device_map": "sequential"}
    # transformers keeps room for one more layer, in case it has to offload. In 16 bits the layers alone would not fit.
    model = fl.load_model(folder, max_memory={"cpu": int(needed * 1.55)}, **options)
    assert torch.equal(outputs(model), outputs(expected))
    with pytest.raises(fl.Error, match="offloads a part"):
        fl.load_model(folder, max_memory={"cpu": int(needed * 0.9)}, **options)


@pytest.mark.parametrize("stored", [True, False], ids=["8-bit", "16-bit"])
def test_a_model_spread_over_two_devices_keeps_its_hooks(converted, original, stored, monkeypatch):
    """accelerate dispatches over cpu:0 and cpu:1 as over two GPUs, once it accepts that both hold CPU tensors."""
    monkeypatch.setattr("accelerate.utils.modeling.check_device_same", lambda first, second: first.type == second.type)
    folder = converted("qwen3-moe") if stored else original("qwen3-moe")
    second = ["model.layers.1", "model.layers.0.self_attn.o_proj", "model.norm"]
    places = {"": "cpu:0"} | dict.fromkeys(second, "cpu:1")
    model = fl.load_model(folder, scheme="fp8-block", device_map=places)
    assert model.get_submodule(second[1])._hf_hook.execution_device == "cpu:1"
    assert torch.equal(outputs(model), outputs(load(folder, scheme="fp8-block")))
    assert not [name for name, _ in model.named_buffers() if "8_bit" in name]


@pytest.mark.gpu
@pytest.mark.parametrize("stored", [True, False], ids=["8-bit", "16-bit"])
def test_a_device_map_puts_the_layers_on_the_gpus(converted, original, stored):
    pytest.importorskip("accelerate")
    folder, last = converted("qwen3-moe") if stored else original("qwen3-moe"), torch.cuda.device_count() - 1
    expected = outputs(fl.load_model(folder, scheme="fp8-block", device="cuda"))
    for places in ("auto", {"": 0, "model.layers.1": last}):
        model = fl.load_model(folder, scheme="fp8-block", device_map=places)
        assert all(layer.weight.is_cuda and layer.path != "reference" for layer in layers(model).values())
        assert torch.equal(outputs(model), expected)
    assert model.model.layers[1].self_attn.q_proj.weight.device.index == last


def test_load_model_takes_transformers_arguments(original, tmp_path):
    shutil.copytree(original("llama"), tmp_path / "inner")
    options = {"scheme": "int8-block", "block": (1, 128), "batch_invariant": True, "subfolder": "inner"}
    model = load(tmp_path, attn_implementation="eager", use_cache=False, local_files_only=True, **options)
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert {(layer.layout.block, layer.batch_invariant) for layer in layers(model).values()} == {((1, 128), True)}


def test_dtype_auto_is_the_stored_type(converted):
    folder = converted()
    edit_config(folder, dtype="float16")
    assert [load(folder, dtype=dtype).dtype for dtype in ("auto", "float32")] == [torch.float16, torch.float32]
    edit_config(folder, dtype=None)
    assert load(folder, dtype="auto").dtype == torch.bfloat16  # that of the tensors, and not of the FP32 scales


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": "cpu"}, "both `device` and `device_map`"),
        ({"dtype": "float17"}, "dtype float17"),
        ({"dtype": None}, "dtype None"),
        ({"atn_implementation": "eager"}, "atn_implementation"),
        ({"attn_implementation": "fast"}, 'attn_implementation="fast"` is not supported'),
        ({"trust_remote_code": True}, "does not take `trust_remote_code`"),
        ({"include": "lm_head"}, "`include` applies only"),
        ({"scheme": "mxfp8", "block": (128, 128)}, "no block"),
        ({"scheme": "mxfp8", "ignore": [0]}, "not a string"),
        ({"path": "fast"}, "unknown path"),
        ({"batch_invariant": "no"}, "True or False"),
        ({"revision": "v2"}, "only to a Hub id"),
        ({"subfolder": "absent"}, "no such folder"),
        ({"config": "config.json"}, "pass a config object"),
    ],
)
def test_a_bad_argument_is_named(original, options, message):
    with pytest.raises(fl.Error, match=message):
        load(original("llama"), **options)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"architectures": 5}, "config.json: `architectures` is 5"),
        ("config.json", {"text_config": "x"}, "config.json: `text_config` is 'x'"),
        ("config.json", {"pad_token_id": 500}, "(?i)pad.*config.json"),
        ("config.json", {"model_type": "new", "architectures": ["NewModel"]}, "does not know the model_type 'new'"),
        ("config.json", {"quantization_config": {"quant_method": None}}, "config.json: .*quant_method"),
        ("generation_config.json", {"max_new_tokens": -1}, "/generation_config.json: transformers rejects it"),
    ],
)
def test_a_bad_config_is_named(converted, file, changes, message):
    path = converted() / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(fl.Error, match=message):
        load(path.parent)


def test_a_known_architecture_loads_under_another_model_type(converted):
    folder = converted("deepseek-v3")
    expected = outputs(load(folder))
    edit_config(folder, model_type="kimi_k2")
    assert torch.equal(outputs(load(folder)), expected)


def test_t5_keeps_its_fp32_layer_on_every_way_in(tmp_path):
    config = transformers.T5Config(vocab_size=96, d_model=32, d_ff=64, d_kv=16, num_heads=2, num_layers=1)
    model = transformers.T5ForConditionalGeneration(config)
    model.encoder.block[0].layer[1].DenseReluDense.wi.weight.data *= 100
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 5000  # the output passes FP16's largest value
    model.save_pretrained(tmp_path / "source")
    convert(tmp_path / "source", tmp_path / "fp8", device="cpu")
    half, quantized = {"dtype": torch.float16}, {"quantization_config": fl.Fp8LinearConfig()}
    for loaded in (
        load(tmp_path / "source", scheme="fp8-block", **half),
        load(tmp_path / "fp8", **half),
        type(model).from_pretrained(tmp_path / "fp8", **half, **quantized),
        fl.quantize_model(type(model).from_pretrained(tmp_path / "source", **half)),
        fl.load_weights(type(model).from_pretrained(tmp_path / "source", **half), tmp_path / "fp8"),
    ):
        dense = loaded.encoder.block[0].layer[1].DenseReluDense
        assert (type(dense.wo), dense.wo.dtype, dense.wi.dtype) == (fl.BlockFP8Linear, torch.float32, torch.float16)
        assert 65504 < dense(torch.ones(1, 32, **half)).abs().max() < torch.inf


def test_jamba_gives_the_same_bits_after_a_round_trip(tmp_path):
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_experts": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "attn_layer_period": 2, "attn_layer_offset": 1}
    config = transformers.JambaConfig(**sizes, **heads, num_experts_per_tok=1, initializer_range=0.3)
    model = fl.quantize_model(transformers.JambaForCausalLM(config).eval())
    fl.save_model(model, tmp_path)
    assert torch.equal(outputs(load(tmp_path, dtype="auto")), outputs(model))


def test_a_loaded_model_can_be_pickled_and_copied(converted):
    model = AutoModelForCausalLM.from_pretrained(converted(), quantization_config=fl.Fp8LinearConfig())
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert torch.equal(outputs(twin), outputs(model))


def test_a_model_that_was_quantized_part_by_part_saves_rightly(tmp_path):
    model = build("llama")
    fl.quantize_model(model.model.layers[1])
    model.save_pretrained(tmp_path)
    assert same_bits(load(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("family", "scheme"), [("llama-ragged", "fp8-block"), ("gpt2", "fp8-block"), ("mixtral", "mxfp8")]
)
def test_importing_us_is_enough_for_what_stock_transformers_refuses(tmp_path, family, scheme):
    model = fl.quantize_model(build(family), scheme)
    model.save_pretrained(tmp_path)
    assert torch.equal(outputs(AutoModelForCausalLM.from_pretrained(tmp_path)), outputs(model))


def test_save_pretrained_replaces_a_quantized_model_and_never_the_original(original, tmp_path):
    folder = shutil.copytree(original("llama"), tmp_path / "original")
    model, before = load(folder, scheme="fp8-block"), content(folder)
    with pytest.raises(fl.Error, match=r"model\.safetensors: .*unquantized original.*force=True"):
        model.save_pretrained(folder)
    assert content(folder) == before
    for _ in range(2):
        model.save_pretrained(save_directory=str(tmp_path / "saved"))
    assert torch.equal(outputs(load(tmp_path / "saved")), outputs(model))


def test_save_pretrained_never_drops_a_state_dict_in_silence(tmp_path):
    model = fl.quantize_model(build("llama"))
    state = copy.deepcopy(model.state_dict())
    model.save_pretrained(tmp_path / "own", state_dict=dict(state))
    assert same_bits(load(tmp_path / "own").state_dict(), state)
    state["model.norm.weight"] *= 2
    with pytest.raises(fl.Error, match=r"^model\.norm\.weight: .*load_state_dict first"):
        model.save_pretrained(tmp_path / "other", state_dict=state)
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize("wrap", [torch.nn.DataParallel, lambda model: torch.compile(model, backend="eager")])
def test_a_wrapper_leaves_no_trace_in_a_checkpoint(tmp_path, wrap):
    model, blank = fl.quantize_model(build("llama")), build("llama")
    fl.save_model(wrap(model), tmp_path)
    assert fl.load_weights(wrapped := wrap(blank), tmp_path) is wrapped
    for again in (load(tmp_path), blank):
        assert same_bits(again.state_dict(), model.state_dict())


@pytest.mark.parametrize("place", ["~nouser/x", "x" * 300, None], ids=["no-such-user", "too-long", "none"])
def test_a_bad_path_is_named(place):
    model = fl.quantize_model(build("llama"))
    for call in (fl.load_model, partial(fl.save_model, model), partial(fl.load_weights, model)):
        with pytest.raises(fl.Error, match=r"no such user|too long|is None"):
            call(place)


@pytest.mark.parametrize(("family", "fused"), [("nomic-bert", False), ("qwen3-moe", False), ("qwen3-moe", True)])
def test_every_loader_asks_for_16_bit_inputs_if_the_checkpoint_was_made_for_them(original, tmp_path, family, fused):
    def wanted(model):
        return {
            module._wanted_path for module in model.modules() if isinstance(module, fl.QuantLinear | fl.QuantExperts)
        }

    folder = convert(original(family, fused), tmp_path / "out", block="channel", search=False, device="cpu").dest
    assert wanted(load(folder)) == {"auto"}
    config = read_config(folder)["quantization_config"]
    config["config_groups"]["group_0"]["input_activations"] = None
    edit_config(folder, quantization_config=config)
    by_habit = type(load(folder)).from_pretrained(folder, quantization_config=fl.Fp8LinearConfig())
    for model in (load(folder), by_habit, fl.load_weights(build(family), folder)):
        assert wanted(model) == {PREFER_WEIGHT_ONLY}
    forced = load(folder, path="reference")
    assert wanted(forced) == {"reference"}
    fl.save_model(forced, tmp_path / "saved")
    assert (
        read_config(tmp_path / "saved")["quantization_config"]["config_groups"]["group_0"]["input_activations"] is None
    )
    exact = load(tmp_path / "saved", dtype=torch.float32)
    torch.testing.assert_close(outputs(exact), outputs(fl.dequantize_model(exact)), atol=1e-4, rtol=1e-4)
    assert wanted(load(folder, scheme="int8-rotated")) == {"auto"}


@pytest.mark.parametrize("block", [None, "channel"])
@pytest.mark.parametrize(
    ("family", "stored"), [("llama-ragged", "fp8-block"), ("qwen2-moe-ragged", "fp8-block"), ("llama", "mxfp8")]
)
def test_a_stored_checkpoint_is_reencoded_as_rotated_on_request(converted, tmp_path, family, stored, block):
    folder = converted(family, stored)
    expected = fl.dequantize_model(load(folder, dtype=torch.float32)).state_dict()
    config = fl.Fp8LinearConfig("int8-rotated", block=block)
    model = load(folder, scheme="int8-rotated", block=block, dtype=torch.float32)
    by_habit = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=torch.float32)
    assert same_bits(by_habit.state_dict(), model.state_dict())
    for name, weight in quantized_weights(model).items():
        matrices = expected[name] if weight.stacked else [expected[name]]
        for layer, values in zip(weight.layers, matrices, strict=True):
            assert_same(layer.quantized(), fl.quantize(values, "int8-rotated", block=block))
    fl.save_model(model, tmp_path / "saved")
    again = load(tmp_path / "saved", scheme="int8-rotated", block=block, dtype=torch.float32)
    assert same_bits(again.state_dict(), model.state_dict())


def test_an_adapter_in_the_models_folder_is_applied(converted):
    peft, folder = pytest.importorskip("peft"), converted()
    base = outputs(load(folder))
    trained = peft.get_peft_model(load(folder), peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    trained.save_pretrained(folder)
    wanted = outputs(trained.eval())
    assert (outputs(load(folder)) - wanted).norm() < 0.2 * (base - wanted).norm()


def test_a_quantized_model_casts_and_needs_an_adapter_to_train(converted):
    for model in (load(converted()), fl.quantize_model(build("llama"))):
        codes = layers(model)["model.layers.0.mlp.up_proj"].dequantize()
        assert (model.half().dtype, outputs(model).isfinite().all(), model.float().dtype) == (
            torch.float16,
            True,
            torch.float32,
        )
        assert torch.equal(model.model.layers[0].mlp.up_proj.dequantize(), codes)
        with pytest.raises(ValueError, match="attach trainable adapters"):
            validate_quantization_for_training(model)
        validate_quantization_for_training(fl.dequantize_model(model))
