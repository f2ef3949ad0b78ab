"""All that the plugin takes from SGLang. Its other modules import these names from here, and never from SGLang itself.

`serving/compatibility.py` explains the entries. Importing this module does not import SGLang.
"""

import logging
from typing import Any

from ...serving.compatibility import Interface

logger = logging.getLogger("sglang.fp8linear")

_SRT = "sglang.srt"
_LAYERS, _LOADER = f"{_SRT}.layers", f"{_SRT}.model_loader"
_SIZES = "input_size_per_partition, output_partition_sizes, input_size, output_size, params_dtype, extra_weight_attrs"

USED = {
    f"{_SRT}.configs.model_config": ["ModelConfig._verify_quantization()"],
    f"{_SRT}.environ": ["envs"],
    f"{_SRT}.distributed.utils": ["get_group_rank_size(group)"],
    f"{_LAYERS}.activation": ["SiluAndMul"],
    f"{_LAYERS}.layer_boundary.contracts": ["BatchVariant.ORDINARY"],
    f"{_LAYERS}.layernorm": ["RMSNorm"],
    f"{_LAYERS}.linear": [
        "WEIGHT_LOADER_V2_SUPPORTED",
        "LinearBase.tp_group",
        "ReplicatedLinear.weight_loader(param, loaded_weight)",
        "ColumnParallelLinear.weight_loader_v2(param, loaded_weight)",
        "RowParallelLinear.weight_loader_v2(param, loaded_weight)",
        "def MergedColumnParallelLinear.weight_loader_v2(param, loaded_weight, loaded_shard_id)",
        "def QKVParallelLinear.weight_loader_v2(param, loaded_weight, loaded_shard_id)",
    ],
    f"{_LAYERS}.logits_processor": [
        "def LogitsProcessor._compute_lm_head(hidden_states, lm_head, embedding_bias, out)"
    ],
    f"{_LAYERS}.moe": [
        "get_moe_a2a_backend()",
        "get_moe_runner_backend()",
        *(f"MoeRunnerConfig.{fact}" for fact in ("activation", "is_gated", "no_combine", "routed_scaling_factor")),
        *(f"MoeRunnerConfig.{fact}" for fact in ("gemm1_alpha", "gemm1_clamp_limit", "swiglu_limit", "top_k")),
        "MoeRunnerConfig.apply_router_weight_on_input",
    ],
    f"{_LAYERS}.moe.fused_moe_triton.layer": [
        "def FusedMoE.weight_loader(param, loaded_weight, weight_name, shard_id, expert_id)",
        "FusedMoE._weight_loader_expert_ids(param, expert_id)",
        "FusedMoE._weight_loader_impl(param, loaded_weight, weight_name, shard_id, expert_id)",
    ],
    f"{_LAYERS}.moe.token_dispatcher.standard": ["StandardCombineInput(hidden_states)"],
    f"{_LAYERS}.moe.topk": ["TopK", "TopKOutputFormat.BYPASSED"],
    f"{_LAYERS}.parameter": [
        f"{kind}Parameter"
        for kind in ("ModelWeight", "BlockQuantScale", "ChannelQuantScale", "GroupQuantScale", "PerTensorScale")
    ],
    f"{_LAYERS}.quantization.base_config": [
        f"def LinearMethodBase.create_weights(layer, {_SIZES})",
        "def LinearMethodBase.process_weights_after_loading(layer)",
        "def LinearMethodBase.apply(layer, x, bias)",
        "def FusedMoEMethodBase.create_weights(layer, num_experts, hidden_size, intermediate_size_per_partition, "
        "params_dtype, extra_weight_attrs)",
        "def FusedMoEMethodBase.create_moe_runner(layer, moe_runner_config)",
        "def FusedMoEMethodBase.apply(layer, dispatch_output)",
        *(
            f"def QuantizationConfig.get_{fact}()"
            for fact in ("name", "config_filenames", "min_capability", "supported_act_dtypes", "scaled_act_names")
        ),
        "def QuantizationConfig.from_config(config)",
        "def QuantizationConfig.can_fuse_shared_expert()",
        "def QuantizationConfig.get_quant_method(layer, prefix)",
    ],
    f"{_LAYERS}.quantization.fp8": ["Fp8KVCacheMethod(quant_config)"],
    f"{_LAYERS}.quantization.unquant": ["UnquantizedLinearMethod()"],
    f"{_LAYERS}.radix_attention": ["RadixAttention"],
    f"{_LAYERS}.vocab_parallel_embedding": ["ParallelLMHead", "VocabParallelEmbedding"],
    _LOADER: [
        "def loader._get_quantization_config(model_config, load_config)",
        "def loader._initialize_model(model_config, load_config, quant_config)",
    ],
    f"{_LOADER}.checkpoint_quantization": ["resolve_checkpoint_quant_spec(hf_config)"],
    f"{_LOADER}.loader": [
        "def DefaultModelLoader._get_all_weights(model_config, model)",
        "def RunaiModelStreamerLoader._get_all_weights(model_config, model)",
        "def DefaultModelLoader.load_weights_only(model, weights, target_device, validate_complete)",
        "def DefaultModelLoader.postprocess_weights(model, target_device)",
    ],
    f"{_LOADER}.utils": ["get_model_architecture(model_config)"],
    f"{_SRT}.model_executor.model_runner_components.weight_updater": [
        "def WeightUpdater.update_weights_from_disk(model_path, load_format, weight_name_filter, recapture_cuda_graph)",
        "def WeightUpdater.update_weights_from_tensor(named_tensors, load_format)",
        "def WeightUpdater.end_weight_update(run_post_load)",
    ],
    f"{_SRT}.plugins": ["load_plugins()"],
    f"{_SRT}.plugins.hook_registry": ["HookRegistry.register(target, hook, hook_type)", "HookType.AROUND"],
    f"{_SRT}.runtime_context": [f"get_{part}()" for part in ("device", "exec", "forward", "lora", "model", "parallel")],
    f"{_SRT}.server_args": ["add_quantization_method_choices(iterable)"],
    f"{_SRT}.utils": ["is_cuda()"],
    f"{_SRT}.weight_cache.daemon": ["run_weight_cache_daemon"],
}

INTERFACE = Interface("SGLang", USED, oldest=(1, 0), newest=(1, 0))


def __getattr__(name: str) -> Any:
    return INTERFACE.get(name)
