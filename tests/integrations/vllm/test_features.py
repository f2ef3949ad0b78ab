"""vLLM's features around a loaded layer: compilation, fusion, reloads, LoRA, MLA and batch invariance."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from vllm.config import LoRAConfig
from vllm.lora.layers import LoRAMapping, RowParallelLinearWithLoRA
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.model_executor.layers.attention.mla_attention import _get_kv_b_proj_input_dtype
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation, get_input_quant_key
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights, kFp8Dynamic128Sym

import fp8linear as fl
from fp8linear.kernels.layout import parse_layout

from ..engines.checkpoints import FP8, INT8
from .harness import OneLayer, column, dialect_config, row, stored
from .pieces import as_rank, assert_product, held, ones, random_weight, reload, reloadable

FUSE = {"fuse_inputs": ["proj"]}


@pytest.mark.parametrize(("options", "operator"), [(None, "linear"), (FUSE, "linear_quantized")])
def test_one_traced_graph_serves_every_batch(options, operator):
    tensors = stored(proj=random_weight(192, 256)) | {"proj.bias": torch.randn(192).bfloat16()}
    model = OneLayer(column(256, 192, bias=True), dialect_config(FP8, options)).load(tensors)
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for tokens in (8, 3, 5, 127, 129):
        x = torch.randn(tokens, 256).bfloat16()
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert torch.equal(compiled(x), model(x))
    assert f"torch.ops.fp8linear.{operator}(" in backend.graphs[-1].code


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_result_has_the_models_type(dtype):
    weight, x = random_weight(192, 200), torch.randn(2, 3, 200).to(getattr(torch, dtype))
    out = OneLayer(column(200, 192), dialect_config(dtype=dtype)).load(stored(proj=weight))(x)
    assert out.dtype == x.dtype
    assert torch.equal(out, fl.BlockFP8Linear(weight)(x))


def test_a_fused_layer_takes_inputs_that_vllm_has_quantized():
    weight, x = random_weight(192, 256), torch.randn(5, 256).bfloat16()
    model = OneLayer(row(256, 192), dialect_config(FP8, FUSE)).load(stored(proj=weight))
    assert get_input_quant_key(model.layer) == kFp8Dynamic128Sym
    tokens = fl.quantize(x, "fp8-block", block=(1, 128))
    by_columns = tokens.scales.T.contiguous().T
    given = QuantizedActivation(tokens.codes, by_columns, x.dtype, x.shape, kFp8Dynamic128Sym)
    assert_product(model(given), tokens.dequantize(torch.float64), weight.dequantize(torch.float64))
    whole = torch.randint(-1, 2, (5, 256))  # exact under vLLM's rounding too
    assert_product(model(whole.bfloat16()), whole.double(), weight.dequantize(torch.float64))


@pytest.mark.parametrize(("options", "k", "size"), [(None, 256, 1), (FUSE, 192, 1), (FUSE, 384, 2)])
def test_other_layers_quantize_their_own_inputs(options, k, size):
    with as_rank(size - 1, size):
        model = OneLayer(row(k, 64, reduce_results=False), dialect_config(FP8, options))
    assert get_input_quant_key(model.load(stored(proj=random_weight(64, k))).layer) is None
    assert model(torch.randn(2, k // size).bfloat16()).shape == (2, 64)


@pytest.mark.parametrize("mode", ["layerwise", "direct", "on-load"])
def test_a_reload_equals_a_fresh_load_and_moves_nothing(mode, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise" if mode == "on-load" else mode)
    fresh, first, second = reloadable(mode)
    model, x = fresh(first), torch.randn(3, 320).bfloat16()
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    for tensors in (second, first):
        reload(model, tensors)
        assert torch.equal(model(x), fresh(tensors)(x))
        assert [parameter.data_ptr() for parameter in model.parameters()] == addresses


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_a_reload_restores_scales_that_were_held_for_whole_blocks(mode, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    model = OneLayer(column(256, 256), dialect_config()).load(stored(proj=random_weight(256, 256)))
    address, weight = model.layer.weight_scale_inv.data_ptr(), random_weight(256, 256, seed=1)
    reload(model, stored(proj=weight))
    assert torch.equal(held(model).dequantize(), weight.dequantize())
    assert model.layer.weight_scale_inv.data_ptr() == address


def test_an_update_that_would_leave_a_layer_wrong_is_refused():
    fresh, first, second = reloadable("layerwise")
    with pytest.raises(fl.Error, match=r"gate_proj.weight: the layer is already packed.*reload_weights"):
        fresh(first).load_weights(second.items())
    del second["up_proj.weight_scale_inv"]
    with pytest.raises(fl.Error, match=r"^up_proj.weight_scale_inv never reached"):
        reload(fresh(first), second)


@pytest.mark.parametrize(("dialect", "scheme"), [(FP8, "fp8-block"), (INT8, "int8-block")])
def test_mla_recovers_kv_b_proj_and_leaves_its_input_alone(dialect, scheme):
    weight = fl.quantize(torch.randn(320, 256), scheme)
    model = OneLayer(column(256, 320), dialect_config(dialect)).load(stored(proj=weight))
    torch.testing.assert_close(get_and_maybe_dequant_weights(model.layer), weight.dequantize(), rtol=1e-6, atol=0)
    assert _get_kv_b_proj_input_dtype(model.layer, use_fp8_prefill=True) is None
    cached = torch.randn(3, 256).to(torch.float8_e4m3fn)
    assert torch.equal(model(cached), model(cached.bfloat16()))


@pytest.mark.parametrize("options", [None, FUSE])
@pytest.mark.parametrize(("scale", "adapter", "expected"), [(0, 1, 64), (3, 0, 192), (3, 1, 256)])
def test_a_lora_adapter_adds_to_the_layer(options, scale, adapter, expected, monkeypatch):
    monkeypatch.setattr("vllm.utils.torch_utils.PIN_MEMORY", False)  # which needs a GPU
    base = OneLayer(row(128, 128), dialect_config(FP8, options)).load(stored(proj=ones(128, 128, [scale])))
    layer, punica = RowParallelLinearWithLoRA(base.layer), PunicaWrapperCPU(8, 1, "cpu")
    layer.create_lora_weights(1, LoRAConfig(max_lora_rank=1, lora_dtype=torch.bfloat16))
    layer.set_lora(0, torch.ones(1, 128), torch.full((128, 1), adapter))
    layer.set_mapping(punica)
    punica.update_metadata(LoRAMapping((1,), (1,)), [1], 1, 256)
    x = torch.full((1, 128), 0.5, dtype=torch.bfloat16)
    assert layer(x).tolist() == [[expected] * 128]
    assert (x == 0.5).all()
    assert get_input_quant_key(layer) is None  # the adapter needs the unquantized input


def test_batch_invariance_reaches_the_operator(monkeypatch):
    def invariant():
        model = OneLayer(column(128, 128)).load(stored(proj=random_weight(128, 128)))
        return parse_layout(model.layer.quant_method.key).batch_invariant

    assert not invariant()
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert invariant()
