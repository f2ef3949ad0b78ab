"""What we write is read without us, and we read what others write."""

from itertools import product

import pytest
import torch
import transformers

import fp8linear as fl
from fp8linear.checkpoint.convert import convert
from fp8linear.checkpoint.write.formats import is_barred_from_transformers

from ..support.forks import output_of
from .models import build, distance, layers, outputs, read_config, read_tensors, write_checkpoint


@pytest.mark.parametrize(
    ("family", "scheme", "block"),
    [
        *product(["llama", "qwen3", "llava"], ["fp8-block", "mxfp8"], [None]),
        *product(["llama-ragged"], ["fp8-block", "int8-block"], ["channel"]),
        *product(["qwen3-moe"], ["fp8-block"], [None, "channel"]),
    ],
)
def test_stock_transformers_loads_the_same_weights(original, tmp_path, family, scheme, block):
    is_native = scheme == "fp8-block" and block is None
    pytest.importorskip("accelerate" if is_native else "compressed_tensors")
    if torch.cuda.is_available() and is_native:
        pytest.skip("with a GPU, stock transformers downloads its FP8 kernels")
    convert(original(family), tmp_path / "ours", scheme, block=block, device="cpu")
    convert(tmp_path / "ours", tmp_path / "plain", "bf16", device="cpu")
    model_class = getattr(transformers, read_config(tmp_path / "ours")["architectures"][0])
    stock, report = model_class.from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not layers(stock)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    expected = model_class.from_pretrained(tmp_path / "plain")
    outputs(stock)  # compressed-tensors decompresses in the first call
    for name, parameter in expected.named_parameters():
        rounding = 2.0**-7 if block else 0  # compressed-tensors rounds the scales to BF16 first
        torch.testing.assert_close(stock.get_parameter(name), parameter, rtol=rounding, atol=0, msg=name)


_STOCK_TRANSFORMERS = """
import json, pathlib, sys, torch, transformers
results = {}
for folder in pathlib.Path(sys.argv[1]).iterdir():
    model_class = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    try:
        model = model_class.from_pretrained(folder, dtype=torch.float32)
        for module in model.modules():
            module.quantization_enabled = False  # or compressed-tensors would round the inputs too
        results[folder.name] = model(torch.arange(3, 27)[None])[0].detach()
    except Exception as error:
        results[folder.name] = str(error)
assert "fp8linear" not in sys.modules
torch.save(results, sys.argv[2])
"""
_STOCK = [("fp8-block", None), ("fp8-block", "channel"), ("int8-block", "channel"), ("mxfp8", None)]
_ALL = [*_STOCK, ("int8-block", None), ("int8-rotated", None), ("int8-rotated", "channel")]
_MODELS = [
    *product(["llama", "gpt2"], [False], [_ALL]),
    *product(["qwen3-moe"], [False, True], [_ALL]),
    *product(["llama-ragged", "llama-192"], [False], [_STOCK]),
    *product(["qwen2-moe-ragged", "deepseek-v3", "llama4", "gpt-oss", "nomic-bert"], [False], [_STOCK[:2]]),
]


def test_a_transformers_that_lacks_us_reads_what_we_write_rightly_or_raises(tmp_path):
    expected, folder = {}, tmp_path / "models"
    for family, fused, ways in _MODELS:
        model = build(family)
        for parameter in model.parameters():  # so that a misplaced scale shows
            if parameter.dim() > 1:
                parameter.data[..., 128:, :] /= 4
                parameter.data[..., 128:] /= 4
        model.save_pretrained(source := tmp_path / "source", save_original_format=not fused)
        for scheme, block in ways:
            name = f"{family}{'-fused' * fused} {scheme} {block}"
            convert(source, folder / name, scheme, block=block, search=False, device="cpu", workers=1)
            fl.load_model(source, scheme=scheme, block=block, device="cpu").save_pretrained(folder / f"{name} saved")
            for each in (name, f"{name} saved"):
                plain = fl.dequantize_model(fl.load_model(folder / each, device="cpu", dtype=torch.float32))
                expected[each] = plain(torch.arange(3, 27)[None])[0].detach()
    output_of(_STOCK_TRANSFORMERS, folder, tmp_path / "results.pt", CUDA_VISIBLE_DEVICES="")
    results = torch.load(tmp_path / "results.pt")
    read = {name: distance(result, expected[name]) for name, result in results.items() if not isinstance(result, str)}
    assert not {name: error for name, error in read.items() if not error < 1e-3}
    assert read.keys() >= {
        *(
            "llama fp8-block None",
            "llama fp8-block None saved",
            "qwen3-moe fp8-block None",
            "qwen3-moe fp8-block channel",
        ),
        *("llama-192 fp8-block channel", "llama-ragged int8-block channel saved"),
    }
    for name in ("llama-192 fp8-block None", "qwen3-moe-fused fp8-block None", "qwen3-moe mxfp8 None saved"):
        assert "fp8linear" in results[name]


@pytest.mark.parametrize(
    ("rows", "method", "barred"),
    [
        ({"q_proj": 256, "k_proj": 128, "v_proj": 128}, "fp8", False),
        ({"q_a_proj": 1536, "kv_a_proj_with_mqa": 576}, "fp8", False),  # DeepSeek-V3
        ({"q_a_proj": 768, "kv_a_proj_with_mqa": 288}, "fp8", True),  # which transformers takes for 3 blocks of 96
        ({"q_proj": 576, "k_proj": 192, "v_proj": 192}, "compressed-tensors", True),  # SmolLM2
    ],
)
def test_a_ragged_model_leaves_fp8_only_if_vllm_would_shift_its_blocks(tmp_path, rows, method, barred):
    tensors = {f"model.layers.0.self_attn.{name}.weight": torch.randn(n, 128) for name, n in rows.items()}
    convert(write_checkpoint(tmp_path / "in", tensors), tmp_path / "out", search=False, device="cpu")
    config = read_config(tmp_path / "out")["quantization_config"]
    assert (config["quant_method"], is_barred_from_transformers(config)) == (method, barred)


@pytest.mark.parametrize(
    ("family", "options"),
    [("gpt-oss", {}), ("llava", {"include": "vision_tower"}), ("gpt2", {"ignore": ["c_attn", "mlp"]})],
)
def test_a_model_that_stock_vllm_would_misread_is_saved_in_a_format_of_our_own(tmp_path, family, options):
    fl.save_model(fl.quantize_model(build(family), **options), tmp_path)
    assert read_config(tmp_path)["quantization_config"]["quant_method"] == "fp8linear_mixed"
    assert all(codes.shape[-1] == 1 for codes in read_tensors(tmp_path).values() if codes.itemsize == 1)


@pytest.mark.parametrize("scheme", ["fp8-block", "mxfp8"])
def test_stock_vllm_passes_over_the_entry_that_stops_transformers(original, tmp_path, scheme):
    pytest.importorskip("vllm")
    from vllm.model_executor.layers.quantization import get_quantization_config

    convert(original("qwen3-moe", fused=True), tmp_path / "out", scheme, search=False, device="cpu")
    config = read_config(tmp_path / "out")["quantization_config"]
    assert is_barred_from_transformers(config)
    parsed = get_quantization_config(config["quant_method"]).from_config(config)
    if scheme == "mxfp8":
        assert parsed._is_mxfp8(parsed.target_scheme_map["Linear"]["weights"])
    else:
        assert parsed.weight_block_size == [128, 128]


@pytest.mark.parametrize("preset", ["FP8_BLOCK", "FP8_DYNAMIC", "MXFP8", "W8A8"])
def test_we_load_what_compressed_tensors_writes(tmp_path, preset):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = build("llama")
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            down, across = module.weight_scale.shape
            blocks = module.weight.detach().unflatten(1, (across, -1)).unflatten(0, (down, -1))
            arguments = module.quantization_scheme.weights
            module.weight_scale.data = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments)[0]
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    loaded, stored = layers(fl.load_model(tmp_path, device="cpu")), read_tensors(tmp_path)
    assert len(loaded) == 14
    for name, layer in loaded.items():
        assert torch.equal(layer.quantized().codes.view(torch.uint8), stored[f"{name}.weight"].view(torch.uint8))
        assert distance(layer.dequantize(), weights[f"{name}.weight"]) < 0.04


def test_stock_vllm_parses_our_configs(original, tmp_path):
    pytest.importorskip("vllm")
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
    from vllm.model_executor.layers.quantization.compressed_tensors.utils import should_ignore_layer
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config
    from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
    from vllm.model_executor.models.utils import WeightsMapper

    configs = {}
    for scheme in ("fp8-block", "mxfp8"):
        convert(original("llava"), tmp_path / scheme, scheme, device="cpu")
        configs[scheme] = read_config(tmp_path / scheme)["quantization_config"]
    block = Fp8Config.from_config(configs["fp8-block"])
    assert (block.weight_block_size, block.activation_scheme) == ([128, 128], "dynamic")
    mx = CompressedTensorsConfig.from_config(configs["mxfp8"])
    assert mx._is_mxfp8(mx.target_scheme_map["Linear"]["weights"])

    tower = next(name for name in block.ignored_layers if name.endswith("0.self_attn.q_proj"))
    tower = tower.replace("vision_tower.", "visual.").replace("q_proj", "qkv_proj")
    fused = {"qkv_proj": ["q_proj", "k_proj", "v_proj"]}
    for config in (block, mx):
        config.apply_vllm_mapper(WeightsMapper(orig_to_new_prefix={"vision_tower.": "visual."}))
    for name, left in ((tower, True), ("language_model.model.layers.0.self_attn.qkv_proj", False)):
        assert is_layer_skipped(name, block.ignored_layers, fused) == left
        assert should_ignore_layer(name, mx.ignore, fused) == left


@pytest.mark.parametrize(("scheme", "test"), [("fp8-block", "_is_fp8_w8a8"), ("int8-block", "_is_dynamic_token_w8a8")])
def test_stock_vllm_takes_a_scale_a_row_for_its_own_w8a8(original, tmp_path, scheme, test):
    pytest.importorskip("vllm")
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig

    assert not convert(original("llama-ragged"), tmp_path / "out", scheme, block="channel", device="cpu").warnings
    config = CompressedTensorsConfig.from_config(read_config(tmp_path / "out")["quantization_config"])
    weights, inputs = (config.target_scheme_map["Linear"][key] for key in ("weights", "input_activations"))
    assert getattr(config, test)(weights, inputs)
    assert (weights.strategy, inputs.strategy, inputs.dynamic) == ("channel", "token", True)
