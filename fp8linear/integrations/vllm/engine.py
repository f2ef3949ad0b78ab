"""All that the plugin takes from vLLM. Its other modules import these names from here, and never from vLLM itself.

`serving/compatibility.py` explains the entries, and checks them against a version that we have not tested.
"""

import importlib
from typing import Any

from ...serving.compatibility import Interface

_LAYERS = "vllm.model_executor.layers"
_MOE, _QUANTIZATION = f"{_LAYERS}.fused_moe", f"{_LAYERS}.quantization"
_LOADER = "vllm.model_executor.model_loader"
_SIZES = "input_size_per_partition, output_partition_sizes, input_size, output_size, params_dtype, extra_weight_attrs"

USED = {
    "vllm": ["envs", "envs.VLLM_BATCH_INVARIANT", "envs.VLLM_RELOAD_MODE"],
    "vllm.compilation.passes.inductor_pass": [
        "get_pass_context()",
        "InductorPass.hash_dict(dict_)",
        "InductorPass.is_applicable_for_range(compile_range)",
        "def InductorPass.uuid()",
        "def InductorPass.__call__(graph)",
    ],
    "vllm.config": [
        "get_current_vllm_config()",
        "get_current_vllm_config_or_none()",
        "CompilationMode.STOCK_TORCH_COMPILE",
        "CompilationMode.VLLM_COMPILE",
        "LoadConfig(load_format=)",
        "ParallelConfig.enable_elastic_ep",
        "CompilationConfig.inductor_compile_config",
        "CompilationConfig.splitting_ops",
        "CompilationConfig.static_forward_context",
        *(f"VllmConfig.{part}_config" for part in ("aux_output", "offload", "quant", "speculative", "weight_transfer")),
    ],
    "vllm.distributed": [
        "get_ep_group()",
        "get_pp_group()",
        "get_tp_group()",
        "tensor_model_parallel_all_reduce(input_)",
    ],
    "vllm.forward_context": ["get_forward_context()", "is_forward_context_available()"],
    "vllm.lora.layers.base_linear": [
        "def BaseLinearLayerWithLoRA._apply_sync(x, bias)",
        "BaseLinearLayerWithLoRA._apply_lora_to_output(x, output)",
    ],
    "vllm.lora.ops.triton_ops.lora_kernel_metadata": [
        f"LoRAKernelMeta.{field}"
        for field in ("token_indices_sorted_by_lora_ids", "lora_token_start_loc", "active_lora_ids", "no_lora_flag_cpu")
    ],
    "vllm.lora.punica_wrapper.punica_gpu": ["PunicaWrapperGPU"],
    f"{_LAYERS}.activation": ["SiluAndMul"],
    f"{_LAYERS}.attention": ["Attention"],
    _MOE: [
        "FusedMoEMethodBase.supports_eplb",
        "FusedMoEMethodBase.is_monolithic",
        "FusedMoEMethodBase.topk_indices_dtype",
        "def FusedMoEMethodBase.__init__(moe)",
        "def FusedMoEMethodBase.create_weights(layer, num_experts, hidden_size, intermediate_size_per_partition, "
        "params_dtype, extra_weight_attrs)",
        "def FusedMoEMethodBase.get_fused_moe_quant_config(layer)",
        "def FusedMoEMethodBase.apply(layer, x, topk_weights, topk_ids, shared_experts, shared_experts_input)",
        "def FusedMoEMethodBase.apply_monolithic(layer, x, router_logits, input_ids)",
        "def RoutedExperts.weight_loader(param, loaded_weight, weight_name, shard_id, expert_id, return_success)",
        "RoutedExperts._map_global_expert_id_to_local_expert_id(expert_id)",
        "RoutedExperts._expert_routing_tables()",
    ],
    f"{_MOE}.activation": [
        *(f"ApplyMoEActivationConfig.{number}" for number in ("clamp_limit", "alpha", "beta")),
        *(f"MoEActivation.{kind}" for kind in ("SILU", "SWIGLUOAI", "SWIGLUOAI_UNINTERLEAVE")),
    ],
    f"{_MOE}.all2all_utils": ["maybe_roundup_layer_hidden_size(hidden_size, act_dtype, moe_parallel_config)"],
    f"{_MOE}.config": [
        *(f"FusedMoEConfig.{fact}" for fact in ("has_bias", "is_act_and_mul", "is_lora_enabled", "moe_backend")),
        *(f"FusedMoEConfig.{fact}" for fact in ("hidden_dim_unpadded", "tp_rank", "w13_num_shards")),
        "FusedMoEConfig.require_partial_expert_execution",
        "FusedMoEQuantConfig(_a1, _a2, _w1, _w2, gemm1_alpha=, gemm1_beta=, gemm1_clamp_limit=)",
        "FusedMoEQuantDesc(dtype)",
    ],
    f"{_MOE}.modular_kernel": [
        "FusedMoEActivationFormat.PaddedStandard",
        "FusedMoEKernel.apply(hidden_states, w1, w2, topk_weights, topk_ids, activation=, global_num_experts=, "
        "expert_map=, apply_router_weight_on_input=, shared_experts=, shared_experts_input=)",
        "FusedMoEExpertsModular(moe_config, quant_config)",
        "FusedMoEExpertsModular.activation(activation, output, input)",
        "FusedMoEExpertsModular.expects_unquantized_inputs",
        *(
            f"FusedMoEExpertsModular._supports_{what}"
            for what in ("activation", "current_device", "no_act_and_mul", "parallel_config", "quant_scheme")
        ),
        "def FusedMoEExpertsModular.activation_format()",
        "def FusedMoEExpertsModular.finalize_weight_and_reduce_impl()",
        "def FusedMoEExpertsModular.moe_problem_size(a1, w1, w2, topk_ids)",
        "FusedMoEExpertsModular.workspace_shapes",
        "def FusedMoEExpertsModular.apply(output, hidden_states, w1, w2, topk_weights, topk_ids, activation, "
        "global_num_experts, expert_map, a1q_scale, a2_scale, workspace13, workspace2, expert_tokens_meta, "
        "apply_router_weight_on_input)",
    ],
    f"{_MOE}.oracle.base": [
        "make_moe_kernel(moe_quant_config, moe_config, experts_cls, routing_tables, prepare_finalize_kwargs)"
    ],
    f"{_MOE}.router.base_router": ["get_moe_padding_mask(num_tokens)"],
    f"{_MOE}.router.gate_linear": ["GateLinear.forward(x)"],
    f"{_MOE}.router.fused_topk_bias_router": ["FusedTopKBiasRouter"],
    f"{_MOE}.router.grouped_topk_router": ["GroupedTopKRouter"],
    f"{_MOE}.router.fused_topk_router": [
        "FusedTopKRouter.select_experts(hidden_states, router_logits, topk_indices_dtype, input_ids=)"
    ],
    f"{_MOE}.runner.moe_runner": [
        "MoERunner._forward_impl(hidden_states, router_logits, shared_experts_input, input_ids)",
        "_layer_name_type",
        "_resolve_layer_name(layer_name)",
        "get_layer_from_name(layer_name)",
    ],
    f"{_MOE}.topk_weight_and_reduce": ["TopKWeightAndReduceNoOP()"],
    f"{_LAYERS}.fusion.fused_act_quant": ["maybe_fused_act_quant(act_fn, x, linear)"],
    f"{_LAYERS}.fusion.quant_activation": [
        "QuantizedActivation(data, scale, orig_dtype, orig_shape, quant_key)",
        "expose_input_quant_key(layer, kernel)",
    ],
    f"{_LAYERS}.linear": [
        "LinearBase.update_param_tp_status()",
        "ColumnParallelLinear",
        "ReplicatedLinear",
        "RowParallelLinear",
        "def MergedColumnParallelLinear.weight_loader_v2(param, loaded_weight, loaded_shard_id)",
        "def QKVParallelLinear.weight_loader_v2(param, loaded_weight, loaded_shard_id)",
        "UnquantizedLinearMethod()",
        "register_weight_loader_v2_supported_method(cls)",
        *(f"LinearMethodBase.{trait}" for trait in ("supports_pre_processed_weights", "uses_meta_device")),
        f"def LinearMethodBase.create_weights(layer, {_SIZES})",
        "def LinearMethodBase.process_weights_after_loading(layer)",
        "def LinearMethodBase.apply(layer, x, bias)",
        "def LinearMethodBase.tie_weights(layer, embed_tokens)",
    ],
    f"{_LAYERS}.logits_processor": ["LogitsProcessor"],
    _QUANTIZATION: [
        "QuantizationMethods",
        "get_quantization_config(quantization)",
        "register_quantization_config(quantization)",
    ],
    f"{_QUANTIZATION}.base_config": [
        "QuantizationConfig.online_quantization_config",
        *(
            f"def QuantizationConfig.get_{fact}()"
            for fact in ("name", "config_filenames", "min_capability", "supported_act_dtypes", "cache_scale_mapper")
        ),
        "def QuantizationConfig.get_checkpoint_weight_mapper()",
        "def QuantizationConfig.from_config(config)",
        "def QuantizationConfig.override_quantization_method(hf_quant_cfg, user_quant, hf_config)",
        "def QuantizationConfig.maybe_update_config(model_name, hf_config, revision)",
        "def QuantizationConfig.apply_vllm_mapper(hf_to_vllm_mapper)",
        "def QuantizationConfig.get_quant_method(layer, prefix)",
    ],
    f"{_QUANTIZATION}.fp8": [
        "Fp8Config(is_checkpoint_fp8_serialized, weight_block_size=)",
        "Fp8KVCacheMethod(quant_config)",
        "Fp8MoEMethod(quant_config, layer)",
    ],
    f"{_QUANTIZATION}.input_quant_fp8": ["QuantFP8(static, group_shape, column_major_scales=, use_ue8m0=)"],
    f"{_QUANTIZATION}.kv_cache": ["BaseKVCacheMethod"],
    f"{_QUANTIZATION}.online.fp8": [
        "Fp8PerBlockOnlineMoEMethod(moe=)",
        "Fp8PtpcOnlineMoEMethod(moe=)",
        "OnlineLinearBase()",
    ],
    f"{_QUANTIZATION}.online.moe_base": ["OnlineMoEMethodBase(moe)"],
    f"{_QUANTIZATION}.online.mxfp8": ["Mxfp8OnlineMoEMethod(moe=)"],
    f"{_QUANTIZATION}.utils.quant_utils": [
        "GroupShape(row, col)",
        "kFp8Dynamic128Sym",
        "kFp8DynamicTokenSym",
        "kInt8DynamicTokenSym",
    ],
    f"{_LAYERS}.vocab_parallel_embedding": [
        "ParallelLMHead",
        "VocabParallelEmbedding",
        "def UnquantizedEmbeddingMethod.apply(layer, x, bias)",
    ],
    _LOADER: [
        "LoadFormats",
        "DummyModelLoader(load_config)",
        "RunaiModelStreamerLoader(load_config)",
        "DefaultModelLoader(load_config)",
        "def DefaultModelLoader.load_model(vllm_config, model_config, prefix)",
        "def DefaultModelLoader.create_model(vllm_config, model_config, prefix)",
        "def DefaultModelLoader.load_weights(model, model_config)",
        "def DefaultModelLoader.get_all_weights(model_config, model)",
        "DefaultModelLoader.track_weights_loading(model, loaded_weights)",
        "get_model_loader_cls(load_config)",
        "register_model_loader(load_format)",
    ],
    f"{_LOADER}.reload.direct": ["direct_reload_enabled()"],
    f"{_LOADER}.reload.layerwise": [
        "finalize_layerwise_processing(model, model_config)",
        "get_layerwise_info(layer)",
        "initialize_online_processing(layer)",
        "record_metadata_for_reloading(model)",
    ],
    f"{_LOADER}.reload.types": [f"LayerReloadingInfo.{each}" for each in ("load_numel", "loaded_weights", "reset()")],
    f"{_LOADER}.weight_utils": ["finalize_model_weights"],
    "vllm.model_executor.models.utils": ["WeightsMapper(orig_to_new_suffix=)", "WeightsMapper.map_name(key)"],
    "vllm.model_executor.parameter": [
        f"{kind}Parameter"
        for kind in ("ModelWeight", "BlockQuantScale", "ChannelQuantScale", "GroupQuantScale", "PerTensorScale")
    ],
    "vllm.model_executor.utils": ["is_weights_pre_processed()", "replace_parameter(layer, param_name, new_tensor)"],
    "vllm.transformers_utils.config": ["get_safetensors_params_metadata(model)"],
    "vllm.utils.multi_stream_utils": [
        "execute_in_parallel(default_fn, aux_fns, start_event, done_events, aux_streams, enable=)"
    ],
}

INTERFACE = Interface("vLLM", USED, oldest=(0, 34), newest=(0, 36))
INTERFACE.homes["_LOAD_FORMAT_TO_MODEL_LOADER"] = _LOADER  # for vLLM 0.34 alone


def has(name: str) -> bool:
    """For the few names that an older version lacks."""
    return hasattr(importlib.import_module(INTERFACE.homes[name]), name)


def __getattr__(name: str) -> Any:
    return INTERFACE.get(name)
