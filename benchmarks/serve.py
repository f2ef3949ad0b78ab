"""Speed in vLLM or SGLang, stock against ours, on models of real shapes with random weights. It needs no network.

    python -m benchmarks.serve
    python -m benchmarks.serve hybrid:block
    python -m benchmarks.serve --engine sglang dense:block moe:block
    python -m benchmarks.serve dense:block:stock 'dense:block:ours:{"include": ["lm_head"]}'

An engine is MODEL:CHECKPOINT[:SERVER[:OPTIONS]]. Without a server it means both. The options are the plugin's.

    MODEL       dense (Qwen3-8B), hybrid (Qwen3.5-9B, which vLLM does not compile) or moe (Qwen3-30B-A3B)
    CHECKPOINT  block (FP8 in 128×128), channel (FP8 with a scale a row) or bf16
    SERVER      stock or ours

As many engines as fit on the card start side by side. They are then timed one at a time, while the others idle.
Each figure is from the fastest of three runs; fp8linear/bench/engines.py and serve_loads.py have the requests. An
engine's figures are printed as one line of JSON as soon as they are known, and a table follows at the end.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from fp8linear.bench.engines import BATCHES, LOCAL_ONLY, REPEATS, process_group, tokens_a_second, warm_up

from . import serve_sglang
from .serve_loads import CLIENTS, VOCABULARY, generate, mixed_load
from .serve_models import CHECKPOINTS, MODELS, WorkerExtension, config_of

DEFAULT = ("dense:block", "dense:channel", "hybrid:block", "moe:block")
SERVERS = ("stock", "ours")
MEASURING_SECONDS = 180
OVERHEAD_GIB = 4  # the 16-bit embedding and head, activations, CUDA graphs and the context

Figures = dict[str, float]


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
    largest = max(batch.requests for batch in BATCHES.values())
    sizes = {CLIENTS, 2 * largest, *(batch.requests for batch in BATCHES.values() if batch.new_tokens > 1)}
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
        "kv_cache_memory_bytes": MODELS[engine.model].cache_gib << 30,
        "gpu_memory_utilization": 0.02,
        "compilation_config": {"cudagraph_capture_sizes": sorted(sizes)},
        "worker_extension_cls": f"{WorkerExtension.__module__}.{WorkerExtension.__name__}",
        **(ours if engine.server == "ours" else {}),
    }


def serve(engine: Engine, arguments: argparse.Namespace, log: Path, group: int, parent: Connection) -> None:
    """One engine's process. It reports when it is warm, waits for its turn, and reports its figures."""
    os.setpgid(0, group)
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    started = time.perf_counter()
    folder = log.with_suffix("")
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
        send = partial(generate, llm)
    is_mixed = arguments.engine == "vllm" and f"{engine.model}:{engine.checkpoint}" in arguments.mixed
    for batch in BATCHES.values():
        warm_up(send, batch, VOCABULARY)
    if is_mixed:
        mixed_load(llm.llm_engine)
    parent.send({})
    parent.recv()

    figures |= {name: tokens_a_second(send, batch, VOCABULARY) for name, batch in BATCHES.items()}
    if is_mixed:
        figures |= max((mixed_load(llm.llm_engine) for _ in range(REPEATS)), key=lambda run: run["mixed"])
    parent.send(figures)
    parent.recv()  # shutting down would disturb the next engine


class Child:
    """The parent's end of `serve`. A failure is reported, and the other engines go on."""

    def __init__(self, engine: Engine, arguments: argparse.Namespace, log: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self.engine, self.log = engine, log
        self.pipe, theirs = context.Pipe()
        self.cleanup = ExitStack()
        group = self.cleanup.enter_context(process_group())
        self.process = context.Process(target=serve, args=(engine, arguments, log, group, theirs))
        self.process.start()
        theirs.close()

    def report(self, deadline: float) -> Figures | None:
        while not self.pipe.poll(0.2) and self.process.is_alive() and time.monotonic() < deadline:
            pass
        with suppress(EOFError, ConnectionError):
            if self.pipe.poll():
                return self.pipe.recv()
        what = "ran out of time" if time.monotonic() >= deadline else "failed"
        self.stop()
        lines = self.log.read_text(errors="replace").splitlines() if self.log.exists() else []
        print(f"{self.engine} {what}. {self.log} ends with:", *lines[-12:], sep="\n", file=sys.stderr, flush=True)
        return None

    def stop(self) -> None:
        """End the process and vLLM's."""
        self.process.kill()  # which may not have joined its group yet
        self.process.join()
        self.cleanup.close()


def measure(
    group: Sequence[Engine], logs: dict[Engine, Path], arguments: argparse.Namespace
) -> Iterator[tuple[Engine, Figures]]:
    with ExitStack() as stack:
        children = []
        for engine in group:
            children.append(Child(engine, arguments, logs[engine]))
            stack.callback(children[-1].stop)
        deadline = time.monotonic() + arguments.start_seconds
        for child in [child for child in children if child.report(deadline) is not None]:
            child.pipe.send(None)
            if figures := child.report(time.monotonic() + MEASURING_SECONDS):
                yield child.engine, figures


def table(results: dict[Engine, Figures]) -> str:
    """In Markdown. Beside each figure of ours is its speed over stock's on that checkpoint: above 1, ours is faster."""
    names = list(dict.fromkeys(name for figures in results.values() for name in figures))
    rows = [["engine", *names], ["---"] * (len(names) + 1)]
    for engine, figures in results.items():
        stock = results.get(Engine(engine.model, engine.checkpoint, "stock"), {}) if engine.server == "ours" else {}
        rows.append([str(engine), *(_cell(name, figures.get(name), stock.get(name)) for name in names)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _cell(name: str, value: float | None, stock: float | None) -> str:
    if value is None:
        return ""
    text = f"{value:,.0f}" if value >= 100 else f"{value:.2f}"
    if stock is None or name in ("start_s", "weights_gib"):
        return text
    return f"{text} ({stock / value if name.endswith('_ms') else value / stock:.2f}×)"


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engines", nargs="*", type=parse_engines, help=f"default: {' '.join(DEFAULT)}")
    parser.add_argument(
        "--engine", choices=("vllm", "sglang"), default="vllm", help="sglang has no hybrid or mixed load"
    )
    parser.add_argument(
        "--mixed",
        nargs="*",
        default=DEFAULT[:1],
        metavar="MODEL:CHECKPOINT",
        help="these also get the mixed load (default: dense:block)",
    )
    parser.add_argument("--card-gib", type=float, default=78, help="the memory to fill (default: an H100's)")
    parser.add_argument("--start-seconds", type=float, default=600, help="give up on an engine that takes longer")
    parser.add_argument("--attention-backend", default="TRITON_ATTN")
    parser.add_argument("--logs", type=Path, help="a folder for the engines' logs (default: a temporary one)")
    arguments = parser.parse_args(words)
    engines = list(dict.fromkeys(each for given in arguments.engines or map(parse_engines, DEFAULT) for each in given))
    if arguments.engine == "sglang":
        if any(each.model == "hybrid" for given in arguments.engines for each in given):
            parser.error("--engine sglang has no weights for the model hybrid")
        engines = [each for each in engines if each.model != "hybrid"]
    if unknown := set(arguments.mixed) - {f"{model}:{checkpoint}" for model in MODELS for checkpoint in CHECKPOINTS}:
        parser.error(f"--mixed takes MODEL:CHECKPOINT, not {', '.join(sorted(unknown))}")
    folder = arguments.logs or Path(tempfile.mkdtemp(prefix="serve-"))
    folder.mkdir(parents=True, exist_ok=True)
    logs = {engine: folder / f"{index}-{'-'.join(engine[:3])}.log" for index, engine in enumerate(engines)}
    os.environ.update(LOCAL_ONLY | serve_sglang.ENVIRONMENT, HF_HUB_OFFLINE="1")

    results = {}
    for group in in_groups(engines, arguments.card_gib):
        for engine, figures in measure(group, logs, arguments):
            results[engine] = figures
            print(json.dumps({"engine": str(engine)} | {k: round(v, 2) for k, v in figures.items()}), flush=True)
    print(table(results))
    return int(len(results) < len(engines))


if __name__ == "__main__":
    sys.exit(main())
