"""Starting `vllm serve` on loopback, asking it for completions, and stopping it."""

import http.client
import json
import os
import random
import re
import signal
import socket
import time
import tomllib
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path

import fp8linear

from . import launch
from .oracle import Answer

HOST = "127.0.0.1"
PLUGINS = "vllm.general_plugins"
NEW_TOKENS = 16
CANDIDATES = 16

SMALL_ENGINE = {
    "quantization": "fp8linear",
    "served-model-name": "model",
    "skip-tokenizer-init": True,
    "generation-config": "vllm",
    "attention-backend": "TRITON_ATTN",
    "max-model-len": 256,
    "max-num-seqs": 4,
    "max-num-batched-tokens": 512,
    "no-enable-prefix-caching": True,
    # With a fixed cache vLLM does not profile memory, which fails while other engines are starting.
    "kv-cache-memory-bytes": 2**26,
    "gpu-memory-utilization": 0.03,
    "compilation-config": {"cudagraph_capture_sizes": [1, 4]},
}
ENVIRONMENT = {
    "VLLM_HOST_IP": HOST,
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_LOGGING_LEVEL": "INFO",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # these two compile with nvcc, for minutes
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_TRITON_FORCE_FIRST_CONFIG": "1",  # autotuning a hybrid model's kernels takes minutes too
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}

# Below the range that the kernel hands out, so that nothing takes a port between our probe and the server's bind.
_ports = iter(random.SystemRandom().sample(range(15000, 30000), 1000))


class EngineError(Exception):
    pass


class Server:
    def __init__(self, model, flags, environment, scratch, log, seconds):
        """Everything asked of the engine must be over within `seconds` of its start."""
        self.log, self.port, self.seconds, self.process = log, _free_port(), seconds, None
        self.context, _ = launch.fork_server(**ENVIRONMENT)
        self.environment = os.environ | environment_in(scratch) | environment
        self.arguments = [str(model), *arguments(SMALL_ENGINE | flags | {"host": HOST, "port": self.port})]

    def start(self):
        self.deadline = time.monotonic() + self.seconds
        self.log.write_text(" ".join(["vllm serve", *self.arguments]) + "\n")
        self.process = launch.start(self.context, ["serve", *self.arguments], self.environment, self.log)

    def wait_until_ready(self):
        process = self.process
        while process.exitcode is None:
            with suppress(OSError, http.client.HTTPException):
                if self._call("GET", "/health", patience=2)[0] == 200:
                    return
            time.sleep(0.5)
        raise EngineError(f"the server exited with status {process.exitcode}")

    def kernels(self):
        """Those that this engine has compiled so far. Its cache starts empty."""
        return {entry.name for entry in Path(self.environment["FP8LINEAR_CACHE_DIR"]).glob("*.bin")}

    def launched(self):
        """A line for each kernel that has run so far; see preload.py."""
        file = Path(self.environment["FP8LINEAR_CACHE_DIR"]).with_suffix(".launched")
        return file.read_text() if file.exists() else ""

    def complete(self, prompts, model="model"):
        """Greedy continuations of prompts sent together, with the likeliest tokens at every position."""
        request = {
            "model": model,
            "prompt": prompts,
            "max_tokens": NEW_TOKENS,
            "ignore_eos": True,
            "temperature": 0,
            "logprobs": CANDIDATES,
            "prompt_logprobs": CANDIDATES,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        return [_answer(choice) for choice in json.loads(self._ask("/v1/completions", request))["choices"]]

    def reload(self, folder):
        self._ask("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})

    def draft_tokens(self):
        """How many tokens a draft has proposed so far, and how many of them were accepted."""
        metrics = self._ask("/metrics")
        counters = (rf"^vllm:spec_decode_num_{kind}_tokens_total\S* (\S+)" for kind in ("draft", "accepted"))
        return tuple(sum(map(float, re.findall(counter, metrics, re.MULTILINE))) for counter in counters)

    def stop(self, patience=3):
        """End the server and its workers, which are the process group that it leads."""
        process, self.deadline = self.process, 0
        if process is None:
            return
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.join(patience)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()  # in case it has no group yet
        self.process = None

    def _ask(self, path, request=None):
        status, body = self._call("GET", path) if request is None else self._call("POST", path, json.dumps(request))
        if status != 200:
            raise EngineError(f"{path} failed with status {status}: {body[:1000]}")
        return body

    def _call(self, method, path, body=None, patience=float("inf")):
        if (left := self.deadline - time.monotonic()) <= 0:
            raise EngineError("the engine ran out of time")
        connection = http.client.HTTPConnection(HOST, self.port, timeout=min(left, patience))
        try:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()


def arguments(flags):
    words = []
    for flag, value in flags.items():
        words.append(f"--{flag}")
        if value is not True:
            words.append(json.dumps(value) if isinstance(value, dict) else str(value))
    return words


def environment_in(scratch):
    caches = {"VLLM_CACHE_ROOT": str(scratch / "cache"), "FP8LINEAR_CACHE_DIR": str(scratch / "kernels")}
    return ENVIRONMENT | caches | {"PYTHONPATH": _python_path(scratch)}


def _answer(choice):
    prompt = choice["prompt_token_ids"]
    read = [{int(token): entry["logprob"] for token, entry in step.items()} for step in choice["prompt_logprobs"][1:]]
    written = [
        {int(token.removeprefix("token_id:")): value for token, value in step.items()}
        for step in choice["logprobs"]["top_logprobs"]
    ]
    return Answer(prompt + choice["token_ids"], len(prompt), read + written)


def _free_port():
    for port in _ports:
        with socket.socket() as probe, suppress(OSError):
            probe.bind((HOST, port))
            return port
    raise EngineError("no port is free")


def _python_path(scratch):
    """The engine imports the fp8linear under test. A checkout that is not installed is lent its entry points."""
    root = Path(fp8linear.__file__).parents[1]
    if "fp8linear" not in entry_points(group=PLUGINS).names:
        plugins = tomllib.loads((root / "pyproject.toml").read_text())["project"]["entry-points"][PLUGINS]
        metadata = scratch / f"fp8linear-{fp8linear.__version__}.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Name: fp8linear\nVersion: {fp8linear.__version__}\n")
        (metadata / "entry_points.txt").write_text(f"[{PLUGINS}]\nfp8linear = {plugins['fp8linear']}\n")
    return os.pathsep.join(filter(None, (str(scratch), str(root), os.environ.get("PYTHONPATH"))))
