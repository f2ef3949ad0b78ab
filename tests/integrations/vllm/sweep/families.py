from collections.abc import Callable
from dataclasses import dataclass, field

from ...engines.checkpoints import QWEN3_5, add_draft_layer
from .tiny import add_qwen_draft


@dataclass(frozen=True)
class Family:
    architecture: str
    changes: dict = field(default_factory=dict)  # to the config, beyond `tiny.SMALL`
    published: dict = field(default_factory=dict)  # keys that published configs have and transformers does not write
    draft: Callable | None = None  # adds a layer for multi-token prediction
    tower: str | None = None  # a pattern for the option `include`
    renames: dict = field(default_factory=dict)  # for tensors that transformers does not save as they are published
    transposed: str = ""  # a regular expression for those of them that are published K×N
    without: tuple[str, ...] = ()  # the starts of tensors' names to leave out
    refused: tuple[str, ...] = ()  # schemes whose scales vLLM's code for the model cannot load, flag or no flag
    settings: dict = field(default_factory=dict)  # of the engine
    heads: tuple[str, ...] = ("on load", "stored")  # the ways in which to include an `lm_head`


_MLA = {"kv_lora_rank": 512, "head_dim": 64}
_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_ONE_EXPERT = {"num_experts_per_tok": 1}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_MROPE = {"rope_parameters": QWEN3_5["rope_parameters"]}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 64, "mamba_n_groups": 1}
_QWEN_VISION = {"num_position_embeddings": 16, "deepstack_visual_indexes": []}
_LLAMA4_VISION = {"intermediate_size": 1024, "image_size": 28, "vision_output_dim": 256}
_LLAMA4_VISION |= {"projector_input_dim": 256, "projector_output_dim": 256}
_QWEN4 = _HYBRID | {"hc_count": 2, "hc_lowrank": 64, "ple_layer_ids": [1], "heads_per_ngram": 1}
_QWEN4 |= {"ngram_vocab_size_base": 200, "split_ngram_parts": 2, "output_gate_type": "sigmoid", "indexer_n_heads": 2}
_QWEN4 |= {"indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_budget": 64, "indexer_compress_ratio": 4}

_KDA = {"kda_layers": [1], "full_attn_layers": [2], "head_dim": 128, "num_heads": 2, "short_conv_kernel_size": 4}
_INKLING = {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "local_layer_ids": [0], "use_embed_norm": True}
_INKLING |= {"q_bias": False, "o_bias": False, "sconv_kernel_size": 4, "use_gate_bias": True, "norm_after_topk": True}
_INKLING |= {"gate_activation": "sigmoid", "use_global_scale": True, "final_logit_softcapping": None}
_INKLING_TOWERS = {"vision_config": {"n_layers": 1, "patch_size": 8}, "audio_config": {"n_mel_bins": 4}}
_HY_NAMES = {
    r"(mlp|experts)\.linear_gate": r"\1.gate_proj",
    r"hc_pre\.(hc_\w+_layer)": r"\1.hc_pre",
    r"hc_pre\.hc_head": "hc_head",
}
_DORY_PARTS = {
    "self_attn": (0, "mixer"),
    "mlp": (1, "mixer"),
    "lambda_1": (0, "attn_alpha"),
    "lambda_2": (1, "mlp_alpha"),
}
_DORY_NAMES = {  # each layer is published as two
    r"layers\.(\d)\.(\w+)": lambda at: f"layers.{2 * int(at[1]) + _DORY_PARTS[at[2]][0]}.{_DORY_PARTS[at[2]][1]}"
}
_GEMMA4 = {"enable_moe_block": True, "top_k_experts": 2}
_NESTED_TOWER = {r"^vision_tower\.": "vision_tower.vision_model."}

_PLAIN = """
    Apertus Arcee Cohere Cohere2 Cohere2Moe Cwm Ernie4_5 Ernie4_5_Moe Exaone4 FalconH1 FlexOlmo Gemma
    Gemma2 Gemma3 Glm Glm4 GPTBigCode GPTJ GptOss Granite GraniteMoe GraniteMoeShared GraniteMoeSWA
    GraniteSWA HrmText HunYuanDenseV1 HunYuanMoEV1 HyperCLOVAX Jais2 Kolibri1 Lfm3 Llama Mellum
    Ministral3 Mistral Mixtral ModernBertDecoder Nemotron Olmo Olmo2 Olmo3 Olmoe OPT Phi Phi3 Qwen2 Qwen2Moe Qwen3
    Qwen3Moe SeedOss SmolLM3 StableLm Starcoder2 VaultGemma DeepseekV2 ExaoneMoe
"""
_FAMILIES = [
    *(Family(f"{name}ForCausalLM") for name in _PLAIN.split()),
    Family("BeamForCausalLM", heads=()),  # whose logits need Triton
    Family("BloomForCausalLM", heads=("on load",)),  # vLLM's loader takes no tensor for its head
    Family("GPTNeoXForCausalLM", heads=()),
    Family("AXK1ForCausalLM", {"head_dim": 64}),
    Family("MiniCPM3ForCausalLM", {"head_dim": 32, "v_head_dim": 64}),
    Family("YoutuForCausalLM", {"head_dim": 64}),
    Family("Llama4ForCausalLM", _ONE_EXPERT),
    Family("GPT2LMHeadModel"),
    Family("Gemma4ForCausalLM", _GEMMA4),
    Family("HYV4ForCausalLM", _MLA, renames=_HY_NAMES),
    Family(
        "KimiLinearForCausalLM",
        _MLA | _HYBRID | {"linear_num_heads": 2},
        {"mla_use_nope": True, "first_k_dense_replace": 1, "linear_attn_config": _KDA},
        renames={r"0\.block_sparse_moe": "0.mlp"},
    ),
    Family("LagunaForCausalLM", settings={"extra": {"enable_weights_track": False}}),  # it misreports a bias
    Family(
        "DoryForCausalLM",
        {"n_input_layers": 0, "n_output_layers": 1, "n_recurrent_layers": 1},
        renames=_DORY_NAMES,
        refused=("fp8-block", "int8-block"),
    ),
    Family(
        "InklingForConditionalGeneration",
        {"text_config": _INKLING} | _INKLING_TOWERS,
        without=("model.audio", "model.visual"),
        heads=(),
    ),
    Family("AfmoeForCausalLM", {"n_group": 1, "topk_group": 1}, {"score_func": "sigmoid", "route_norm": True}),
    Family("DeepseekV3ForCausalLM", _MLA, _ROUTING, add_draft_layer),
    Family("DeepseekV32ForCausalLM", _MLA, _ROUTING, add_draft_layer),
    Family("GlmMoeDsaForCausalLM", _MLA, _ROUTING, add_draft_layer),
    Family("Glm4MoeForCausalLM", {"head_dim": 128}, draft=add_draft_layer),
    Family("Glm4MoeLiteForCausalLM", _MLA | {"first_k_dense_replace": 1}, _ROUTING, add_draft_layer),
    Family("FalconForCausalLM", {"ffn_hidden_size": 1024}),
    Family("Gemma3nForCausalLM", {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0, 0.0]}),
    Family("GraniteMoeHybridForCausalLM", _MAMBA | {"layer_types": ["mamba", "attention"]}),
    Family(
        "HYV3ForCausalLM", {"first_k_dense_replace": 1}, {"expert_hidden_dim": 128, "route_norm": True, "qk_norm": True}
    ),
    Family(
        "Lfm2ForCausalLM",
        {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
        {"block_dim": 256, "conv_dim": 256, "block_ff_dim": 384},
    ),
    Family("Lfm2MoeForCausalLM", {"layer_types": ["conv", "full_attention"]}),
    Family(
        "LongcatFlashForCausalLM",
        _MLA | {"num_layers": 1},
        {"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "zero_expert_type": "identity"},
    ),
    Family("Mamba2ForCausalLM", {"num_heads": 4, "n_groups": 1}),
    Family("MiniMaxM2ForCausalLM", {}, {"rotary_dim": 128, "scoring_func": "sigmoid", "use_routing_bias": True}),
    Family(
        "MiMoV2FlashForCausalLM",
        {"num_attention_heads": 4},
        {
            "hybrid_layer_pattern": [0, 1],
            "moe_layer_freq": [0, 1],
            "layernorm_epsilon": 1e-5,
            "swa_num_attention_heads": 4,
            "swa_num_key_value_heads": 4,
            "swa_head_dim": 128,
            "swa_v_head_dim": 128,
            "sliding_window_size": 128,
            "add_swa_attention_sink_bias": True,
            "topk_method": "noaux_tc",
        },
    ),
    Family(
        "NemotronHForCausalLM",
        {"layers_block_type": ["mamba", "attention", "mlp"], "mamba_num_heads": 8, "n_groups": 1},
    ),
    Family(
        "OlmoHybridForCausalLM",
        {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
        renames={"attention_layer_norm": "input_layernorm", "feedforward_layer_norm": "post_attention_layernorm"},
    ),
    Family("Zamba2ForCausalLM", {"layers_block_type": ["mamba", "hybrid"]}),
    Family("ZayaForCausalLM", _ONE_EXPERT),
    Family("Qwen3NextForCausalLM", _HYBRID, draft=add_qwen_draft),
    Family("Qwen3_5ForCausalLM", _HYBRID | _MROPE),
    Family("Qwen3_5MoeForCausalLM", _HYBRID | _MROPE),
    Family("Qwen4ExpForCausalLM", _QWEN4, settings={"joined": ("qkv_proj", "indexer.index_qk_proj")}),
    Family(
        "Qwen3_5ForConditionalGeneration",
        {"text_config": _HYBRID | _MROPE, "vision_config": _QWEN_VISION},
        draft=add_qwen_draft,
        tower="visual",
    ),
    Family(
        "Qwen3_5MoeForConditionalGeneration",
        {"text_config": _HYBRID | _MROPE, "vision_config": _QWEN_VISION},
        draft=add_qwen_draft,
        tower="visual",
    ),
    Family("Qwen3VLForConditionalGeneration", {"text_config": _MROPE, "vision_config": _QWEN_VISION}, tower="visual"),
    Family(
        "Qwen3VLMoeForConditionalGeneration",
        {"text_config": _MROPE | {"norm_topk_prob": True, "moe_intermediate_size": 384}, "vision_config": _QWEN_VISION},
        transposed=r"experts\.\w+_proj$",
        tower="visual",
    ),
    Family("Llama4ForConditionalGeneration", {"text_config": _ONE_EXPERT, "vision_config": _LLAMA4_VISION}),
    Family("Gemma3ForConditionalGeneration", renames=_NESTED_TOWER, tower="vision_tower"),
    Family("Gemma4ForConditionalGeneration", {"text_config": _GEMMA4, "vision_config": {}}),
    Family(
        "Glm4vMoeForConditionalGeneration",
        {"text_config": {"head_dim": 128, "use_qk_norm": False} | _MROPE},
        tower="visual",
    ),
    Family("Qwen2_5_VLForConditionalGeneration", tower="visual"),
    Family("Mistral3ForConditionalGeneration", tower="vision_tower"),
    Family("LlavaForConditionalGeneration", renames=_NESTED_TOWER, tower="vision_tower"),
    Family("Idefics3ForConditionalGeneration"),
    Family("Qwen2AudioForConditionalGeneration"),
    Family("WhisperForConditionalGeneration", heads=()),
    Family("BertModel", heads=()),
    Family("RobertaModel", heads=()),
    Family("ModernBertModel", heads=()),
]
FAMILIES = {family.architecture: family for family in _FAMILIES}
