"""Speed in vLLM or SGLang, stock against ours, on models of real shapes with random weights. It needs no network.

    python -m benchmarks.serve
    python -m benchmarks.serve hybrid:block
    python -m benchmarks.serve --engine sglang dense:block moe:block
    python -m benchmarks.serve dense:block:stock 'dense:block:ours:{"include": ["lm_head"]}'

An engine is MODEL:CHECKPOINT[:SERVER[:OPTIONS]]. Without a server it means both. The options are the plugin's.

    MODEL       dense (Qwen3-8B), hybrid (Qwen3.5-9B, which vLLM does not compile), moe (Qwen3-30B-A3B),
                mtp (Qwen3.5-9B with three draft tokens, of which two are accepted in every step),
                deepseek (20 layers of DeepSeek-V3, as one of eight ranks holds them; decoding only), or
                lora (Qwen3-8B with an adapter of rank 16 on every projection)
    CHECKPOINT  block (FP8 in 128×128), channel (FP8 with a scale a row) or bf16
    SERVER      stock or ours

As many engines as fit on the card start side by side. They are then timed one at a time, while the others idle.
Tokens a second are those of the fastest of three runs; fp8linear/bench/engines.py and serve_loads.py have the requests.
A figure that ends in `_us` is the time that the GPU works in one step of vLLM, and is far steadier. Figures are printed
as lines of JSON as soon as they are known, and a table follows at the end.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fp8linear.bench.engines import BATCHES, LOCAL_ONLY, REPEATS, Generate, tokens_a_second, warm_up

from . import serve_sglang
from .gpu_time import print_kernels
from .serve_loads import CLIENTS, generate, mixed_load, traced_step
from .serve_models import CHECKPOINTS, MODELS, Model, WorkerExtension, config_of, write_adapter
from .turns import Job, in_turn

DEFAULT = ("dense:block", "dense:channel", "hybrid:block", "moe:block", "mtp:block", "deepseek:block", "lora:block")
SGLANG_MODELS = ("dense", "moe")
SERVERS = ("stock", "ours")
MEASURING_SECONDS = 180
OVERHEAD_GIB = 4  # the 16-bit embedding and head, activations, CUDA graphs and the context

Figures = dict[str, Any]


class Engine(NamedTuple):
    model: str
    checkpoint: str
    server: str
    options: str = ""

    def __str__(self) -> str:
        return ":".join(filter(None, self))

    @property
    def gib(self) -> float:
        model, is_16_bits = MODELS[self.model], self.checkpoint == "bf16" and self.server == "stock"
        return model.weights * 1e9 * (1 + is_16_bits) / 2**30 + model.cache_gib + OVERHEAD_GIB


def parse_engines(text: str) -> list[Engine]:
    model, checkpoint, server, options = [*text.split(":", 3), "", "", ""][:4]
    if model not in MODELS or checkpoint not in CHECKPOINTS or server not in ("", *SERVERS):
        raise argparse.ArgumentTypeError(f"{text!r} is not MODEL:CHECKPOINT[:SERVER[:OPTIONS]]; see --help")
    if options and (server != "ours" or not isinstance(json.loads(options), dict)):
        raise argparse.ArgumentTypeError(f"{text!r}: options are a JSON object, and apply to the server ours only")
    return [Engine(model, checkpoint, each, options) for each in ([server] if server else SERVERS)]


def in_groups(engines: Sequence[Engine], card_gib: float) -> list[list[Engine]]:
    """Each goes into the first group that has room for it."""
    groups: list[list[Engine]] = []
    for engine in engines:
        group = next((group for group in groups if sum(each.gib for each in (*group, engine)) <= card_gib), None)
        if group is None:
            groups.append([engine])
        else:
            group.append(engine)
    return groups


def settings_of(engine: Engine, attention_backend: str) -> dict[str, Any]:
    model = MODELS[engine.model]
    largest, drafts = max(batch.requests for batch in model.batches.values()), len(model.acceptance)
    requests = {batch.requests for batch in model.batches.values() if batch.new_tokens > 1}
    sizes = {CLIENTS, 2 * largest, *requests, *(count * (1 + drafts) for count in requests)}
    latent = {"attention_backend": "TRITON_MLA", "attention_config": {"mla_prefill_backend": "CPU"}}
    speculation = {
        "method": "mtp",
        "num_speculative_tokens": drafts,
        "attention_backend": attention_backend,
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_rates": list(map(float, model.acceptance)),
    }
    ours = {"quantization": "fp8linear", "hf_overrides": {"fp8linear": json.loads(engine.options or "{}")}}
    return {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "max_model_len": 2200,
        "max_num_seqs": largest,
        "max_num_batched_tokens": 8192,
        "enable_prefix_caching": False,
        "attention_backend": attention_backend,
        "gdn_prefill_backend": "triton",  # FlashInfer's compiles with nvcc, for minutes
        # With a fixed cache vLLM does not profile memory, which fails while other engines are starting.
        "kv_cache_memory_bytes": model.cache_gib << 30,
        "gpu_memory_utilization": 0.02,
        "compilation_config": {"cudagraph_capture_sizes": sorted(sizes)},
        "worker_extension_cls": f"{WorkerExtension.__module__}.{WorkerExtension.__name__}",
        **(latent if "kv_lora_rank" in model.config else {}),
        **({"speculative_config": speculation} if drafts else {}),
        **({"enable_lora": True, "max_lora_rank": model.adapter_rank} if model.adapter_rank else {}),
        **(ours if engine.server == "ours" else {}),
    }


def start(engine: Engine, arguments: argparse.Namespace, folder: Path) -> Iterator[Figures]:
    """Starts an engine and warms it up. The result measures it."""
    started, model = time.perf_counter(), MODELS[engine.model]
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config_of(engine.model, engine.checkpoint)))
    if arguments.engine == "sglang":
        sizes = {batch.requests for batch in BATCHES.values() if batch.new_tokens > 1}
        llm = serve_sglang.start(folder, engine.options if engine.server == "ours" else None, sizes)
        figures, send = {"start_s": time.perf_counter() - started}, partial(serve_sglang.generate, llm)
    else:
        from vllm import LLM

        llm = LLM(str(folder), **settings_of(engine, arguments.attention_backend))
        figures = {"start_s": time.perf_counter() - started, "weights_gib": llm.collective_rpc("prepare_weights")[0]}
        if model.adapter_rank:
            from vllm.lora.request import LoRARequest

            write_adapter(model, folder / "adapter")
            llm.generate = partial(llm.generate, lora_request=LoRARequest("adapter", 1, str(folder / "adapter")))
        send = partial(generate, llm)
    in_vllm = arguments.engine == "vllm"
    is_mixed = in_vllm and f"{engine.model}:{engine.checkpoint}" in arguments.mixed
    for batch in model.batches.values():
        warm_up(send, batch, model.vocabulary)
    if is_mixed:
        mixed_load(llm.llm_engine, model.vocabulary)

    def measure() -> Iterator[Figures]:
        yield figures | _speeds(send, model)
        if is_mixed:
            runs = (mixed_load(llm.llm_engine, model.vocabulary) for _ in range(REPEATS))
            yield max(runs, key=lambda run: run["mixed"])
        if in_vllm:  # last, since the profiler leaves the host slower
            yield _steps(llm, model, arguments.kernels)

    return measure()


def _speeds(send: Generate, model: Model) -> Figures:
    return {name: tokens_a_second(send, batch, model.vocabulary) for name, batch in model.batches.items()}


def _steps(llm: Any, model: Model, with_kernels: bool) -> Figures:
    tokens_a_step = 1 + round(sum(model.acceptance))
    steps = {name: traced_step(llm, batch, model.vocabulary, tokens_a_step) for name, batch in model.batches.items()}
    figures: Figures = {f"{name}_us": sum(each.microseconds for each in step[0]) for name, step in steps.items()}
    figures["distinct_tokens"] = min(distinct for _, distinct in steps.values())
    return figures | ({"kernels": {name: kernels for name, (kernels, _) in steps.items()}} if with_kernels else {})


def table(results: dict[Engine, Figures]) -> str:
    """In Markdown. Beside each figure of ours is its speed over stock's on that checkpoint: above 1, ours is faster."""
    names = list(dict.fromkeys(name for figures in results.values() for name in figures if name != "kernels"))
    rows = [["engine", *names], ["---"] * (len(names) + 1)]
    for engine, figures in results.items():
        stock = results.get(Engine(engine.model, engine.checkpoint, "stock"), {}) if engine.server == "ours" else {}
        rows.append([str(engine), *(_cell(name, figures.get(name), stock.get(name)) for name in names)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _cell(name: str, value: float | None, stock: float | None) -> str:
    if value is None:
        return ""
    text = f"{value:,.0f}" if value >= 100 else f"{value:.2f}"
    if stock is None or name in ("start_s", "weights_gib", "distinct_tokens"):
        return text
    return f"{text} ({stock / value if name.endswith(('_ms', '_us')) else value / stock:.2f}×)"


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engines", nargs="*", type=parse_engines, help=f"default: {' '.join(DEFAULT)}")
    parser.add_argument(
        "--engine", choices=("vllm", "sglang"), default="vllm", help="sglang has only tokens a second, of dense and moe"
    )
    parser.add_argument(
        "--mixed",
        nargs="*",
        default=DEFAULT[:1],
        metavar="MODEL:CHECKPOINT",
        help="these also get the mixed load (default: dense:block)",
    )
    parser.add_argument("--kernels", action="store_true", help="also print each kernel's share of a step")
    parser.add_argument("--card-gib", type=float, default=78, help="the memory to fill (default: an H100's)")
    parser.add_argument("--start-seconds", type=float, default=600, help="give up on an engine that takes longer")
    parser.add_argument("--attention-backend", default="TRITON_ATTN")
    parser.add_argument("--logs", type=Path, help="a folder for the engines' logs (default: a temporary one)")
    arguments = parser.parse_args(words)
    engines = list(dict.fromkeys(each for given in arguments.engines or map(parse_engines, DEFAULT) for each in given))
    if arguments.engine == "sglang":
        if others := {each.model for given in arguments.engines for each in given} - set(SGLANG_MODELS):
            parser.error(f"--engine sglang has no weights for the model {min(others)}")
        engines = [each for each in engines if each.model in SGLANG_MODELS]
    if unknown := set(arguments.mixed) - {f"{model}:{checkpoint}" for model in MODELS for checkpoint in CHECKPOINTS}:
        parser.error(f"--mixed takes MODEL:CHECKPOINT, not {', '.join(sorted(unknown))}")
    folder = arguments.logs or Path(tempfile.mkdtemp(prefix="serve-"))
    folder.mkdir(parents=True, exist_ok=True)
    places = {engine: folder / f"{index}-{'-'.join(engine[:3])}" for index, engine in enumerate(engines)}
    os.environ.update(LOCAL_ONLY | serve_sglang.ENVIRONMENT, HF_HUB_OFFLINE="1")

    results: dict[Engine, Figures] = defaultdict(dict)
    failed: list[Engine] = []
    for group in in_groups(engines, arguments.card_gib):
        jobs = {each: Job(partial(start, each, arguments, places[each]), Path(f"{places[each]}.log")) for each in group}
        for engine, figures in in_turn(jobs, failed, arguments.start_seconds, MEASURING_SECONDS):
            results[engine] |= figures
            print(json.dumps({"engine": str(engine)} | figures), flush=True)
    for engine, figures in results.items():
        for name, kernels in figures.get("kernels", {}).items():
            print_kernels(f"{engine}, a step of {name}", kernels)
    print(table(results))
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
