"""The engines that the tests start, and how close each must come to the reference path.

A bound is on `Distance.prefill`. Running the oracle in BF16, with errors of 2^-11 on each product, puts it 0.017 from
itself for the random models, 0.013 for SmolLM2 and 0.040 for a freshly initialised Llama. Doubling the first scale of
the first down_proj puts it at least 0.050, 0.039 and 0.23 away.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from . import checkpoints
from .checkpoints import (
    CUT_LLAMA,
    CUT_QWEN3,
    CUT_QWEN3_MOE,
    DEEPSEEK_V3,
    FP8_BLOCK,
    LLAMA,
    QWEN3_5,
    QWEN3_5_MOE,
    QWEN3_MOE,
    RAGGED_LLAMA,
    by_rows,
    random_model,
    random_quantized_model,
)
from .oracle import Distance


@dataclass(frozen=True)
class Scenario:
    build: Callable[[Path], Path]
    flags: dict = field(default_factory=dict)
    environment: dict = field(default_factory=dict)
    bound: float = 0.03
    logged: tuple[str, ...] = ()  # what each of the plugin's log lines must also say
    asks_for: str = "auto"  # the path that the checkpoint itself calls for
    adapter: bool = False
    fused: bool = True  # on Hopper, if it is compiled: our kernels do the norms and gates
    compiles: bool = True  # false for a model that vLLM runs in plain CUDA graphs
    fused_eagerly: str = ""  # on Hopper: what each of its models must have fused without the compiler
    small: int = 0  # on Hopper: small 16-bit layers that run on our kernel in each of its models, routers among them
    joins_norms: bool = True  # those layers also do the norms before them
    loads: int = 1  # models that each log a line: one for each rank, and for each draft
    experts: int = 0  # layers of routed experts that our kernels serve in each of those models
    drafts_itself: bool = False  # the checkpoint is also its own draft model
    start_from: Callable[[Path], Path] | None = None  # another checkpoint, whose weights a reload then replaces

    @property
    def options(self) -> dict:
        return self.flags.get("hf-overrides", {}).get("fp8linear", {})

    @property
    def path(self) -> str:
        return self.environment.get("FP8LINEAR_PATH", self.asks_for)

    @property
    def is_quick(self) -> bool:
        """The others start first."""
        return "enforce-eager" in self.flags and self.loads == 1 and "gdn-prefill-backend" not in self.flags

    def accepts(self, distance: Distance) -> bool:
        """Fewer tokens give a noisier mean, so decoding and single tokens get more room."""
        return all(value <= room * self.bound for value, room in zip(distance, (1, 1.5, 4), strict=True))


def _smollm2(folder):
    prepared = os.environ.get("FP8LINEAR_TEST_SMOLLM2")
    return Path(prepared).resolve() if prepared else checkpoints.smollm2_cut(folder)


def _given(path, _):
    return Path(path).resolve()


_llama = partial(random_quantized_model, config=LLAMA)
_EAGER = {"enforce-eager": True}
_NO_GRAPHS = {"compilation-config": {"cudagraph_mode": "NONE"}}  # compiled, but no graph can capture gloo
_LORA = {"enable-lora": True, "max-lora-rank": 8}
_INVARIANT = {"VLLM_BATCH_INVARIANT": "1"}
_qwen3_moe = partial(random_quantized_model, config=CUT_QWEN3_MOE)
_qwen3_5_moe = partial(random_quantized_model, config=QWEN3_5_MOE)
_deepseek = partial(random_quantized_model, config=DEEPSEEK_V3)
_BY_EXPERT = {"enable-expert-parallel": True}
_DELTA_NET = {"gdn-prefill-backend": "triton"}  # FlashInfer's would compile with nvcc
# vLLM's MLA prefill in plain PyTorch is called CPU, but runs on any device and needs no FlashAttention.
_MLA = {"attention-backend": "TRITON_MLA", "attention-config": {"mla_prefill_backend": "CPU"}}
_DRAFTS = {"num_speculative_tokens": 2, "attention_backend": "TRITON_ATTN"}
_MTP = {
    "speculative-config": _DRAFTS | {"method": "mtp", "draft_sample_method": "probabilistic"},
    "compilation-config": {"cudagraph_capture_sizes": [1, 3, 4, 12]},
}
_TIED, _PADDED = {"tie_word_embeddings": True}, {"vocab_size": 300}  # which vLLM pads to 320
_HEAD = {"hf-overrides": {"fp8linear": {"include": ["lm_head"]}}}
_REFINED = {"hf-overrides": {"fp8linear": {"head": "refined"}}}
_ROTATED_BY_ROW = {"scheme": "int8-rotated", "block": "channel"}
_HEAD_LOGGED = "1 linear layers run int8-rotated by row"
# Whether a token gets one scale depends on the others in its step, so the oracle may round it otherwise. If it does so
# for every token, that alone puts it 0.023 away.
_FP8_BY_ROW_BOUND = 0.04
_fp8_by_row = partial(random_quantized_model, dialect=by_rows(), block="channel")
_ALL_OF_HYBRID = "4 norms, 2 MLPs"
_AMPERE = {"FP8LINEAR_PATH": "ampere"}
_REENCODED = tuple(f"{kind} run int8-rotated by row (re-encoded from fp8-block)" for kind in ("layers", "experts"))


def _on_one_card(build, kind, ranks, more_flags=(), environment=(), mode=_EAGER, **others):
    flags = {
        f"{kind}-parallel-size": ranks,
        "worker-cls": f"{__package__}.shared_card.SharedCardWorker",
        "distributed-executor-backend": "mp",
        "disable-custom-all-reduce": True,
        "gpu-memory-utilization": 0.02,
    }
    without_nccl = {
        "VLLM_DISABLE_PYNCCL": "1",
        "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
        "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
        "VLLM_PP_TRANSPORT": "nccl",  # which means torch.distributed, and so gloo here
    }
    return Scenario(build, mode | flags | dict(more_flags), without_nccl | dict(environment), loads=ranks, **others)


SCENARIOS = {
    "fp8_block": Scenario(partial(_llama, dialect=FP8_BLOCK)),
    "shared_norms": Scenario(  # one doubled scale changes only a 32nd of a layer's outputs, so the bound is tighter
        partial(random_quantized_model, config=LLAMA | {"hidden_size": 4096}), bound=0.02
    ),
    "smollm2": Scenario(_smollm2, _EAGER, bound=0.024),
    "ragged": Scenario(partial(random_quantized_model, config=RAGGED_LLAMA)),
    "on_load": Scenario(partial(random_model, config=RAGGED_LLAMA), _EAGER),
    "fp16": Scenario(partial(random_quantized_model, config=LLAMA | {"dtype": "float16"}), _EAGER),
    "fused_inputs": Scenario(
        _llama,
        {"hf-overrides": {"fp8linear": {"fuse_inputs": ["*"]}}},
        logged=("8 take inputs quantized by vLLM",),
        fused=False,
    ),
    "lora": Scenario(_llama, _EAGER | _LORA, adapter=True),
    "lora_compiled": Scenario(_llama, _LORA, adapter=True, fused=False),  # the adapter reads a layer's input too
    "lora_tp2": _on_one_card(_llama, "tensor", 2, _LORA | {"max-lora-rank": 32, "max-loras": 4}, adapter=True),
    "batch_invariant": Scenario(_llama, _EAGER, _INVARIANT),
    "batch_invariant_compiled": Scenario(_llama, environment=_INVARIANT),
    "ampere": Scenario(_qwen3_moe, _EAGER, _AMPERE, logged=(*_REENCODED, "the path weight-only"), experts=1),
    "ampere_tp2": _on_one_card(_qwen3_moe, "tensor", 2, environment=_AMPERE, logged=_REENCODED, experts=1),
    "reencoded": Scenario(
        _qwen3_moe, {"hf-overrides": {"fp8linear": _ROTATED_BY_ROW | {"strict": True}}}, logged=_REENCODED, experts=1
    ),
    "mxfp8": Scenario(partial(_llama, dialect=checkpoints.MX, scheme="mxfp8"), _EAGER, logged=("run mxfp8",)),
    "ada": Scenario(_llama, _EAGER, {"FP8LINEAR_PATH": "ada"}),
    "weight_only": Scenario(_llama, _EAGER, {"FP8LINEAR_PATH": "weight-only"}),
    "rotated": Scenario(
        partial(random_quantized_model, config=RAGGED_LLAMA, dialect=checkpoints.ROTATED, scheme="int8-rotated"),
        logged=("run int8-rotated",),
    ),
    "fp8_by_row": Scenario(
        partial(_fp8_by_row, config=LLAMA),
        _HEAD,
        bound=_FP8_BY_ROW_BOUND,
        logged=("8 linear layers run fp8-block by row", _HEAD_LOGGED),
    ),
    "fp8_by_row_tp2": _on_one_card(
        partial(_fp8_by_row, config=CUT_QWEN3_MOE | _PADDED),
        "tensor",
        2,
        _HEAD,
        bound=_FP8_BY_ROW_BOUND,
        logged=("6 linear layers run fp8-block by row", "experts run fp8-block by row", _HEAD_LOGGED),
        experts=1,
    ),
    "fp8_by_row_invariant": Scenario(
        partial(_fp8_by_row, config=QWEN3_MOE), _EAGER | _HEAD, _INVARIANT, bound=_FP8_BY_ROW_BOUND, experts=1
    ),
    "w8a16": Scenario(
        partial(_fp8_by_row, config=RAGGED_LLAMA, dialect=by_rows(rounds_inputs=False)),
        _EAGER,
        logged=("8 linear layers run fp8-block by row on path weight-only",),
        asks_for="weight-only",
    ),
    "w8a8": Scenario(
        partial(
            random_quantized_model,
            config=RAGGED_LLAMA,
            dialect=by_rows(kind="int"),
            scheme="int8-block",
            block="channel",
        ),
        _EAGER,
        logged=("8 linear layers run int8-block by row",),
    ),
    "rotated_by_row_tp2": _on_one_card(
        partial(checkpoints.model_with_8_bit_head, config=CUT_QWEN3_MOE | _PADDED, **_ROTATED_BY_ROW),
        "tensor",
        2,
        logged=("7 linear layers run int8-rotated by row", "experts run int8-rotated by row"),
        experts=1,
    ),
    "rotated_by_row_on_load": Scenario(
        partial(random_model, config=QWEN3_MOE | _TIED),
        {"hf-overrides": {"fp8linear": _ROTATED_BY_ROW | {"include": ["lm_head"]}}},
        logged=("7 linear layers run int8-rotated by row", "experts run int8-rotated by row"),
        experts=1,
    ),
    "qwen3_moe": Scenario(_qwen3_moe, experts=1, small=1),
    "qwen3_moe_on_load": Scenario(partial(random_model, config=QWEN3_MOE), _EAGER, experts=1),
    "qwen3_moe_tp2": _on_one_card(_qwen3_moe, "tensor", 2, experts=1),
    "qwen3_moe_tp2_compiled": _on_one_card(_qwen3_moe, "tensor", 2, mode=_NO_GRAPHS, experts=1, small=1),
    "qwen3_moe_ep2": _on_one_card(_qwen3_moe, "tensor", 2, _BY_EXPERT, experts=1, small=1, joins_norms=False),
    "qwen3_moe_on_load_ep2": _on_one_card(  # no shard cuts a block, so the ranks round as the oracle does
        partial(random_model, config=QWEN3_MOE | {"intermediate_size": 512}), "tensor", 2, _BY_EXPERT, experts=1
    ),
    "qwen3_moe_rotated_tp2": _on_one_card(
        partial(_qwen3_moe, dialect=checkpoints.ROTATED, scheme="int8-rotated"), "tensor", 2, experts=1
    ),
    "qwen3_moe_invariant": Scenario(_qwen3_moe, _EAGER, _INVARIANT, experts=1),
    "qwen3_moe_by_vllm": Scenario(
        _qwen3_moe,
        _EAGER | {"hf-overrides": {"fp8linear": {"experts": "vllm"}}},
        logged=("experts go to vLLM's Fp8MoEMethod",),
    ),
    "qwen3_5_moe": Scenario(_qwen3_5_moe, _EAGER | _DELTA_NET, experts=2, fused_eagerly=_ALL_OF_HYBRID, small=2),
    "qwen3_5_moe_graphs": Scenario(
        checkpoints.hybrid_with_small_layers,
        _DELTA_NET,
        compiles=False,
        experts=2,
        fused_eagerly=_ALL_OF_HYBRID,
        small=3,
    ),
    "qwen3_5_moe_tp2": _on_one_card(_qwen3_5_moe, "tensor", 2, _DELTA_NET, experts=2),
    "qwen3_5_moe_ep2": _on_one_card(_qwen3_5_moe, "tensor", 2, _DELTA_NET | _BY_EXPERT, experts=2),
    "qwen3_next": Scenario(  # compiled, but for its shared expert; its norms multiply by 1 + weight
        partial(random_quantized_model, config=checkpoints.QWEN3_NEXT),
        _DELTA_NET,
        experts=1,
        fused_eagerly="1 MLPs",
        small=1,
    ),
    "deepseek_v3": Scenario(_deepseek, _EAGER | _MLA, experts=1, fused_eagerly="0 norms, 2 MLPs"),
    "deepseek_v3_grouped": Scenario(
        checkpoints.model_with_grouped_router, _EAGER | _MLA, experts=1, small=1, joins_norms=False
    ),
    "deepseek_v3_tp2": _on_one_card(_deepseek, "tensor", 2, _MLA, experts=1),
    "deepseek_v3_ep2": _on_one_card(_deepseek, "tensor", 2, _MLA | _BY_EXPERT, experts=1),
    # Runs of 64 and of 32 rows share their scales here, and runs of 16 in "ragged".
    "tp2": _on_one_card(partial(random_quantized_model, config=CUT_LLAMA | {"intermediate_size": 448}), "tensor", 2),
    "tp2_compiled": _on_one_card(partial(random_quantized_model, config=CUT_QWEN3), "tensor", 2, mode=_NO_GRAPHS),
    "tp4": _on_one_card(partial(random_quantized_model, config=CUT_QWEN3), "tensor", 4),
    "pp2": _on_one_card(partial(random_quantized_model, config=CUT_QWEN3), "pipeline", 2, logged=("4 linear layers",)),
    "hybrid": Scenario(
        partial(random_quantized_model, config=QWEN3_5),
        _EAGER | _DELTA_NET,
        logged=("9 linear layers",),
        fused_eagerly=_ALL_OF_HYBRID,
    ),
    "hybrid_graphs": Scenario(
        partial(random_quantized_model, config=QWEN3_5), _DELTA_NET, compiles=False, fused_eagerly=_ALL_OF_HYBRID
    ),
    "hybrid_by_row_tp2": _on_one_card(  # vLLM's own norm gives the first layer a scale for each token
        partial(_fp8_by_row, config=QWEN3_5 | {"linear_num_key_heads": 2}),
        "tensor",
        2,
        _DELTA_NET,
        bound=_FP8_BY_ROW_BOUND,
        fused_eagerly="2 MLPs",  # vLLM keeps the norms if it has FlashInfer to join them with the all-reduce
    ),
    "hybrid_tied_head": Scenario(  # whose head is the embedding module itself
        partial(random_quantized_model, config=QWEN3_5 | _TIED),
        _EAGER | _DELTA_NET | _HEAD,
        logged=("9 linear layers", _HEAD_LOGGED),
    ),
    "draft_model": Scenario(
        partial(random_quantized_model, config=CUT_QWEN3),
        _EAGER | {"speculative-config": _DRAFTS | {"method": "draft_model", "quantization": "fp8linear"}},
        loads=2,
        drafts_itself=True,
    ),
    "mtp": Scenario(
        checkpoints.model_with_draft_layer,
        _EAGER | {"speculative-config": _DRAFTS | {"method": "mtp"}},
        _INVARIANT,  # or vLLM's kernel for GLM's FP32 router would need the CuTe DSL
        experts=1,
        loads=2,
    ),
    "cache_scales": Scenario(
        checkpoints.model_with_cache_scales,
        _EAGER | {"kv-cache-dtype": "fp8"},
        bound=0.05,  # the oracle's attention is not in 8 bits
        logged=("KV-cache scales go to vLLM's",),
    ),
    "reloaded": Scenario(
        partial(random_quantized_model, config=RAGGED_LLAMA | _TIED),
        _HEAD,
        {"VLLM_SERVER_DEV_MODE": "1"},  # for /collective_rpc
        logged=(_HEAD_LOGGED,),
        start_from=partial(random_quantized_model, config=RAGGED_LLAMA | _TIED, seed=1),
    ),
    "reloaded_directly": Scenario(  # with no 16-bit layer to quantize, vLLM 0.36 writes over the packed weights
        _qwen3_moe,
        environment={"VLLM_SERVER_DEV_MODE": "1"},
        experts=1,
        small=1,
        start_from=partial(_qwen3_moe, seed=1),
    ),
    "head": Scenario(checkpoints.model_with_8_bit_head, _EAGER, logged=("1 linear layers run int8-rotated",)),
    "refined": Scenario(partial(random_quantized_model, config=LLAMA | {"vocab_size": 5000}), _REFINED),
    "refined_tp2": _on_one_card(partial(random_quantized_model, config=CUT_QWEN3 | _PADDED), "tensor", 2, _REFINED),
    "refined_reloaded": Scenario(
        partial(random_quantized_model, config=RAGGED_LLAMA | _TIED),
        _EAGER | _REFINED,
        {"VLLM_SERVER_DEV_MODE": "1"},
        start_from=partial(random_quantized_model, config=RAGGED_LLAMA | _TIED, seed=1),
    ),
    "refined_mtp": Scenario(  # the draft's graphs hold the head, and vLLM keeps its logits in the model's type
        checkpoints.hybrid_with_draft_layer,
        _DELTA_NET | _REFINED | _MTP,
        compiles=False,
        loads=2,
    ),
    "head_mtp": Scenario(checkpoints.hybrid_with_draft_layer, _EAGER | _DELTA_NET | _HEAD | _MTP, loads=2),
    "offloaded": Scenario(partial(random_model, config=CUT_QWEN3), _EAGER | {"cpu-offload-gb": 1}),
}
for _folder in filter(None, os.environ.get("FP8LINEAR_TEST_CHECKPOINTS", "").split(os.pathsep)):
    SCENARIOS[f"extra_{Path(_folder).name}"] = Scenario(partial(_given, _folder), bound=0.065)
