"""Tokens a second of a Qwen3-8B-shaped model with random weights, in vLLM.

    python benchmarks/serve.py fp8linear
    python benchmarks/serve.py stock-fp8
    python benchmarks/serve.py fp8linear --options '{"fuse_inputs": ["qkv_proj", "gate_up_proj"]}'

Decoding writes 128 tokens after 8-token prompts. Prefill reads 8 prompts of 2,048 tokens. Each figure is from the
fastest of three runs. The result is one line of JSON, among the lines that vLLM logs.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

MODEL = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "hidden_act": "silu",
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
DECODE_BATCHES = (1, 16, 64)
REPEATS = 3


def start_engine(arguments: argparse.Namespace, folder: Path) -> Any:
    from vllm import LLM

    config = MODEL | {"num_hidden_layers": arguments.layers}
    if arguments.linear != "bf16":
        config["quantization_config"] = FP8
    (folder / "config.json").write_text(json.dumps(config))
    plugin = {"quantization": "fp8linear", "hf_overrides": {"fp8linear": arguments.options}}
    return LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        attention_backend=arguments.attention_backend,
        gpu_memory_utilization=arguments.gpu_memory_utilization,
        enable_prefix_caching=False,
        max_model_len=2200,
        max_num_seqs=max(DECODE_BATCHES),
        max_num_batched_tokens=8192,
        compilation_config={"cudagraph_capture_sizes": list(DECODE_BATCHES)},
        **(plugin if arguments.linear == "fp8linear" else {}),
    )


def best_seconds(engine: Any, requests: int, prompt_tokens: int, new_tokens: int) -> float:
    from vllm import SamplingParams

    prompts = [
        {"prompt_token_ids": [token % 1000 for token in range(7 * request, 7 * request + prompt_tokens)]}
        for request in range(requests)
    ]
    greedy = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    best = float("inf")
    for _ in range(REPEATS):
        started = time.perf_counter()
        engine.generate(prompts, greedy, use_tqdm=False)
        best = min(best, time.perf_counter() - started)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("linear", choices=["fp8linear", "stock-fp8", "bf16"], help="what runs the linear layers")
    parser.add_argument("--options", type=json.loads, default={}, help="the plugin's options, as JSON")
    parser.add_argument("--layers", type=int, default=36)
    parser.add_argument("--attention-backend", default="TRITON_ATTN")
    parser.add_argument("--gpu-memory-utilization", type=float, default=0.5)
    arguments = parser.parse_args()
    if arguments.options and arguments.linear != "fp8linear":
        parser.error("--options applies to fp8linear only")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")

    result = {"linear": arguments.linear, "options": arguments.options, "layers": arguments.layers}
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        engine = start_engine(arguments, Path(folder))
        result["start_seconds"] = round(time.perf_counter() - started)
        for batch in DECODE_BATCHES:
            result[f"decode_{batch}"] = round(batch * 128 / best_seconds(engine, batch, 8, 128))
        result["prefill"] = round(8 * 2048 / best_seconds(engine, 8, 2048, 1))
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
