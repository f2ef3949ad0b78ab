"""SGLang as an engine of `serve.py`."""

import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fp8linear as fl

ENVIRONMENT = {"SGLANG_HOST_IP": "127.0.0.1", "NCCL_SOCKET_IFNAME": "lo"}


def start(folder: Path, options: str | None, sizes: Collection[int], **changes: Any) -> Any:
    """Stock SGLang if there are no `options`. It has CUDA graphs for batches of these `sizes`."""
    # torch's TCP store listens on every interface, so the rank meets itself in a file.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/store-{os.getpid()}"
    import sglang

    overrides = json.dumps({"fp8linear": json.loads(options or "{}")})
    ours = {} if options is None else {"quantization": "fp8linear", "json_model_override_args": overrides}
    settings = {
        "load_format": "dummy",
        "host": "127.0.0.1",
        "skip_tokenizer_init": True,
        "attention_backend": "triton",
        "sampling_backend": "pytorch",
        "grammar_backend": "none",
        "context_length": 2200,
        "max_total_tokens": 20480,
        "max_running_requests": max(sizes),
        "mem_fraction_static": 0.98,  # only `max_total_tokens` limits the cache, since other engines share the card
        "disable_radix_cache": True,
        "cuda_graph_bs_decode": sorted(sizes),
        "cuda_graph_bs_prefill": [8 * size for size in sorted(sizes)],
        "log_level": "info",
    }
    llm = sglang.Engine(model_path=str(folder), **settings | ours | changes)
    llm.begin_weight_update()
    tensors = usual_weights(json.loads((folder / "config.json").read_text()))
    for succeeded, message in (llm.update_weights_from_tensor(list(tensors.items())), llm.end_weight_update()):
        if not succeeded:
            raise RuntimeError(message)
    return llm


def generate(llm: Any, prompts: list[list[int]], new_tokens: int) -> None:
    sampling = {"max_new_tokens": new_tokens, "ignore_eos": True, "temperature": 0}
    llm.generate(input_ids=prompts, sampling_params=sampling)


def usual_weights(config: dict[str, Any]) -> dict[str, Tensor]:
    """SGLang's dummy codes are nearly all zero, which saves power. Here matrices of one shape share their values."""
    hidden, head, stored = config["hidden_size"], config["head_dim"], config.get("quantization_config")
    queries, pairs = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    experts, inner = config.get("num_experts", 0), config.get("moe_intermediate_size", config["intermediate_size"])
    shapes = {
        f"self_attn.{kind}_proj": (rows, hidden) for kind, rows in zip("qkv", (queries, pairs, pairs), strict=True)
    }
    shapes["self_attn.o_proj"] = hidden, queries
    for mlp in [f"mlp.experts.{expert}" for expert in range(experts)] or ["mlp"]:
        shapes |= {f"{mlp}.{part}_proj": (inner, hidden) for part in ("gate", "up")} | {
            f"{mlp}.down_proj": (hidden, inner)
        }

    def normal(rows: int, columns: int) -> Tensor:
        """A long table repeats its rows, since a CPU draws them slowly."""
        drawn = (0.02 * torch.randn(min(rows, 16384), columns)).bfloat16()
        return drawn[torch.arange(rows) % len(drawn)]

    def matrix(shape: tuple[int, int]) -> dict[str, Tensor]:
        if stored is None:
            return {"weight": normal(*shape)}
        is_blockwise = "weight_block_size" in stored
        weight = fl.quantize(normal(*shape), "fp8-block", block=None if is_blockwise else "channel")
        return {"weight": weight.codes, "weight_scale_inv" if is_blockwise else "weight_scale": weight.scales}

    matrices, gains = {shape: matrix(shape) for shape in set(shapes.values())}, torch.ones(hidden, dtype=torch.bfloat16)
    table = normal(config["vocab_size"], hidden)
    tensors = {"model.embed_tokens.weight": table, "lm_head.weight": table, "model.norm.weight": gains}
    for layer in range(config["num_hidden_layers"]):
        own = {f"{name}.{leaf}": tensor for name, shape in shapes.items() for leaf, tensor in matrices[shape].items()}
        own |= {f"{name}_layernorm.weight": gains for name in ("input", "post_attention")}
        own |= {f"self_attn.{kind}_norm.weight": gains[:head].clone() for kind in "qk"}
        own |= {"mlp.gate.weight": normal(experts, hidden)} if experts else {}
        tensors |= {f"model.layers.{layer}.{name}": tensor for name, tensor in own.items()}
    return tensors
