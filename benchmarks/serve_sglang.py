"""SGLang as an engine of `serve.py`."""

import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn

ENVIRONMENT = {"SGLANG_HOST_IP": "127.0.0.1"}

_SPREAD = 0.02  # the standard deviation of weights
_CODE_SPREAD = 112  # that of their FP8 codes, since a block's largest is about four times it
_PROMPT_CHUNKS = range(2048, 8193, 2048)  # SGLang's default graphs for prefill reach 8,192 tokens


def start(folder: Path, options: str | None, sizes: Collection[int], **changes: Any) -> Any:
    """Stock SGLang if there are no `options`. It has CUDA graphs for batches of these `sizes`."""
    # torch's TCP store listens on every interface, so the rank meets itself in a file.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/store-{os.getpid()}"
    from sglang.srt.entrypoints.engine import Engine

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
        "cuda_graph_bs_prefill": sorted({*(8 * size for size in sizes), *_PROMPT_CHUNKS}),
        "log_level": "info",
    }
    Engine.run_scheduler_process_func = staticmethod(run_scheduler)
    return Engine(model_path=str(folder), **settings | ours | changes)


def generate(llm: Any, prompts: list[list[int]], new_tokens: int) -> None:
    sampling = {"max_new_tokens": new_tokens, "ignore_eos": True, "temperature": 0}
    llm.generate(input_ids=prompts, sampling_params=sampling)


def run_scheduler(*arguments: Any) -> None:
    from sglang.srt.managers.scheduler import run_scheduler_process
    from sglang.srt.model_loader import loader

    loader.initialize_dummy_weights = give_usual_values
    run_scheduler_process(*arguments)


@torch.no_grad()
def give_usual_values(model: nn.Module) -> None:
    """SGLang's dummy codes are nearly all zero, which saves power, and its tokens all choose the same experts."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.dtype == torch.float8_e4m3fn:
            values = torch.empty_like(parameter, dtype=torch.bfloat16).normal_(std=_CODE_SPREAD)
            parameter.copy_(values.clamp_(-448, 448))
        elif "weight_scale" in name:
            parameter.fill_(_SPREAD / _CODE_SPREAD)
        elif parameter.dim() == 1:
            parameter.fill_(1)
        elif parameter.dim():
            parameter.normal_(std=1 if "embed_tokens" in name else _SPREAD)
