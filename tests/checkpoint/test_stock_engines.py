"""What we write is read without us, and we read what others write."""

from itertools import product

import pytest
import torch
import transformers

import fp8linear as fl
from fp8linear.checkpoint.convert import convert

from .models import build, distance, layers, outputs, read_config, read_tensors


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


@pytest.mark.parametrize(
    ("scheme", "fused", "warns"), [("fp8-block", False, False), ("fp8-block", True, True), ("int8-block", False, True)]
)
def test_experts_by_row_that_stock_transformers_misreads_get_a_warning(
    original, tmp_path, recwarn, scheme, fused, warns
):
    result = convert(original("qwen3-moe", fused), tmp_path / "out", scheme, block="channel", device="cpu")
    assert any("stock transformers cannot read" in warning for warning in result.warnings) == warns
    fl.load_model(tmp_path / "out", device="cpu").save_pretrained(tmp_path / "saved")
    assert any("own quantizers" in str(warning.message) for warning in recwarn) == warns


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
