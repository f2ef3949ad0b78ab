"""Any of vLLM's models, built and filled on a CPU with or without the flag, and the weights that it ends up with."""

import sys
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import torch
from vllm.config import SpeculativeConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.online.fp8 import Fp8PerBlockOnlineMoEMethod
from vllm.model_executor.layers.quantization.online.mxfp8 import Mxfp8OnlineMoEMethod
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.reload import finalize_layerwise_processing
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.mla.triton_mla import TritonMLABackend

from fp8linear.integrations.vllm.experts import ExpertsMethod
from fp8linear.integrations.vllm.head import CopiedHeadMethod
from fp8linear.integrations.vllm.methods import PackedMethod
from fp8linear.ops.packed_experts import unpack_experts

from .harness import engine_config
from .pieces import held_by

_BACKENDS = "vllm.v1.attention.backends"
_CHOOSERS = {  # vLLM's functions that choose a GPU kernel, and what they return here
    "init_fp8_linear_kernel": mock.MagicMock(),
    "init_mxfp8_linear_kernel": mock.MagicMock(),
    "select_fp8_moe_backend": (mock.MagicMock(), None),
    "select_unquantized_moe_backend": (mock.MagicMock(), None),
    "select_mxfp8_moe_backend": (mock.MagicMock(), None),
}


class Loaded(NamedTuple):
    weights: dict[str, torch.Tensor]  # every parameter; an 8-bit one as codes times scales
    ours: set[str]  # the weights that our kernels serve
    eight_bit: set[str]  # those that any method holds in 8 bits


class SparseBackend(TritonMLABackend):
    """Stands in for the back end of the models with an indexer."""

    is_sparse = classmethod(lambda _: True)
    get_impl_cls = staticmethod(lambda: lambda *_, **__: mock.MagicMock(dcp_world_size=1))


def _attention_backend(_, selected=None, attn_selector_config=None, *more, **others):
    if getattr(attn_selector_config, "use_sparse", False):
        return f"{__name__}.SparseBackend"
    if getattr(attn_selector_config, "use_mla", False):
        return f"{_BACKENDS}.mla.triton_mla.TritonMLABackend"
    return f"{_BACKENDS}.triton_attn.TritonAttentionBackend"


@contextmanager
def no_kernels():
    """Lets vLLM build layers whose kernels need a GPU. Memory that nothing fills holds NaN meanwhile."""
    platform = type(current_platform)
    patches = [
        mock.patch.object(platform, "device_type", "cpu"),
        mock.patch.object(platform, "get_attn_backend_cls", classmethod(_attention_backend)),
        mock.patch.object(platform, "num_compute_units", classmethod(lambda *_, **__: 1)),
        mock.patch.object(torch.cuda, "Stream", mock.MagicMock),
        mock.patch.object(torch.cuda, "Event", mock.MagicMock),
        mock.patch.object(CompressedTensorsConfig, "_check_scheme_supported", return_value=True),
        mock.patch.object(Fp8PerBlockOnlineMoEMethod, "process_weights_after_loading"),
        mock.patch.object(Mxfp8OnlineMoEMethod, "process_weights_after_loading"),
    ]
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.model_executor."):
            for chooser in _CHOOSERS.keys() & vars(module).keys():
                patches.append(mock.patch.object(module, chooser, lambda *_, _c=chooser, **__: _CHOOSERS[_c]))
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        torch.use_deterministic_algorithms(True)
        stack.callback(torch.use_deterministic_algorithms, False)
        yield


def build(folder, options=None, *, draft=False, edit=None, **settings):
    """The model, or its draft, with only our own layers finished. `edit` may change the engine's config first."""
    with no_kernels():
        config = engine_config(folder, options, attention={"mla_prefill_backend": "CPU"}, **settings)
        model_config = config.model_config
        if getattr(config, "engram_config", None) is not None:
            config.engram_config.cpu_offload = False  # pinned memory needs a GPU
        if draft:
            config.speculative_config = SpeculativeConfig(
                **{"method": "mtp"} if draft is True else draft,
                num_speculative_tokens=1,
                target_model_config=model_config,
                target_parallel_config=config.parallel_config,
            )
            model_config = config.speculative_config.draft_model_config
        if edit is not None:
            edit(config)
        loader = get_model_loader(config.load_config)
        torch.manual_seed(0)
        with set_current_vllm_config(config), set_default_torch_dtype(model_config.dtype):
            model = loader.create_model(config, model_config)
            model.engine = config
            loader.load_weights(model, model_config)
            finalize_layerwise_processing(model, model_config)
            for layer in model.modules():
                if isinstance(getattr(layer, "quant_method", None), PackedMethod | ExpertsMethod | CopiedHeadMethod):
                    layer.quant_method.process_weights_after_loading(layer)
    return model


def load(folder, options=None, *, joined=None, **settings):
    """`joined` names two layers that the model fuses only if they are stored alike. They come back fused."""
    return weights_of(build(folder, options, **settings), joined)


def weights_of(model, joined=None):
    loaded = Loaded({}, set(), set())
    for prefix, module in model.named_modules():
        ours = _our_values(module)
        for leaf, parameter in module.named_parameters(recurse=False):
            name, values = f"{prefix}.{leaf}", parameter.data
            if leaf in ours:
                values = ours[leaf]
                loaded.ours.add(name)
            elif values.dtype == torch.float8_e4m3fn and leaf.endswith("weight"):
                values = _stock_values(module, leaf)
            if parameter.element_size() == 1 and leaf.endswith("weight"):
                loaded.eight_bit.add(name)
            if not (("_scale" in leaf or "_zero_point" in leaf) and isinstance(module, LinearBase | RoutedExperts)):
                loaded.weights[name] = values.float()
    for name in [name for name in loaded.weights if joined and joined[1] in name]:
        first = name.replace(joined[1], joined[0])
        loaded.weights[first] = torch.cat([loaded.weights[first], loaded.weights.pop(name)])
    return loaded


def _our_values(module):
    """The weights that our kernels multiply by, under their parameters' names."""
    method = getattr(module, "quant_method", None)
    if isinstance(method, ExpertsMethod):
        experts, count = unpack_experts(method.moe_quant_config.packed()), module.local_num_experts
        stacks = {"w13_weight": experts.up, "w2_weight": experts.down}
        return {name: torch.stack([each.expert(n).dequantize() for n in range(count)]) for name, each in stacks.items()}
    return {"weight": held_by(module).dequantize()} if isinstance(method, PackedMethod) else {}


def _stock_values(module, leaf):
    """Codes times scales, as the kernels of stock vLLM read them."""
    codes = getattr(module, leaf).data.float()
    scales = next(getattr(module, name) for name in (f"{leaf}_scale_inv", f"{leaf}_scale") if hasattr(module, name))
    if scales.dtype == torch.uint8:
        return codes * (2.0 ** (scales.float() - 127)).repeat_interleave(32, -1)
    scales, (n, k) = scales.data.float(), codes.shape[-2:]
    if scales.dim() < codes.dim() and scales.shape != codes.shape[:-1]:  # one for each fused part
        scales = scales.reshape(*codes.shape[:-2], -1)
        widths = getattr(module, "logical_widths", [n // scales.shape[-1]] * scales.shape[-1])
        scales = scales.repeat_interleave(torch.tensor(widths), -1)
    if scales.shape in (codes.shape[:-1], (*codes.shape[:-1], 1)):
        return codes * scales.view(*codes.shape[:-1], 1)
    return codes * scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :n, :k]


def differences(found, expected, tolerance=0.0):
    """What differs between two models' weights. Each row of a matrix may be off by `tolerance` of its own size."""
    faults = []
    for name, wanted in expected.weights.items():
        got = found.weights.get(name)
        if got is None and name.rpartition(".")[2].endswith(("_scale", "_zero_point")):
            continue  # a KV-cache scale that only one of them has room for
        if got is None or got.shape != wanted.shape:
            faults.append(f"{name} is {'missing' if got is None else f'of shape {tuple(got.shape)}'}")
        elif not got.is_meta and wanted.numel():
            filled = ~wanted.isnan()  # some parameters are in no checkpoint
            error, size = (torch.where(filled, each, 0).norm(dim=-1) for each in (got - wanted, wanted))
            if not (error <= (tolerance if wanted.dim() > 1 else 0) * size).all():
                faults.append(f"{name} is off by {(error / size).nan_to_num(0, 1e9).max():.3g}")
    return faults
