"""Starting `vllm serve` for this process alone, and asking it questions.

It listens on a Unix socket in a private folder, so no other user reaches it and no port can be taken.
"""

import argparse
import http.client
import importlib.util
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from ...errors import Error
from ..engines import LOCAL_ONLY, process_group
from . import probe

FLAG = ("--quantization", probe.OURS)
CANDIDATES = 20  # vLLM's default limit

Candidates = dict[int, float]
"""The log-probabilities of the likeliest tokens at one position, and of the token that stands there."""

# Options that would listen elsewhere, lock us out, or send something to others.
_OUTWARD = (
    *("host", "port", "uds", "api-key", "grpc", "grpc-port", "headless", "served-model-name"),
    *("https", "ssl-keyfile", "ssl-certfile", "ssl-ca-certs", "ssl-cert-reqs", "enable-ssl-refresh"),
    *("data-parallel-address", "dpa", "master-addr", "tool-server", "model-share-config"),
    *("otlp-traces-endpoint", "collect-detailed-traces"),
    *("kv-events-config", "kv-transfer-config", "ec-events-config", "ec-transfer-config"),
)
_ENVIRONMENT = LOCAL_ONLY | {"VLLM_API_KEY": "", "VLLM_USE_RUST_FRONTEND": "0", "PYTHONUNBUFFERED": "1"}
_STOPPING_SECONDS = 10


class EngineError(Error):
    pass


def without(arguments: Sequence[str], *options: str) -> list[str]:
    """vLLM's arguments, less these options and their values, in any spelling. A long option may be abbreviated."""
    kept, is_dropped = [], False
    for word in arguments:
        if found := re.match(r"(--?)([A-Za-z][\w-]*)", word):
            name, is_long = found[2].replace("_", "-"), found[1] == "--"
            is_dropped = any(option.startswith(name) if is_long else option == name for option in options)
        if not is_dropped:
            kept.append(word)
    return kept


def value_of(arguments: Sequence[str], *spellings: str) -> str | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(*spellings, dest="value", nargs="?")
    return parser.parse_known_args(arguments)[0].value


def private_arguments(arguments: Sequence[str]) -> list[str]:
    """A deployment's arguments, as they are safe to start on the side."""
    if importlib.util.find_spec("vllm") is None:
        raise Error("vLLM is not installed in this environment; run this where the model is to be served")
    if arguments and not arguments[0].startswith("-"):
        raise Error(f"{arguments[0]!r} is no option of vLLM's; give one model, then --, then vLLM's options")
    for option, *short, cure in (
        ("nnodes", "n", "this command runs on one machine, so give the parallel sizes for one"),
        ("data-parallel-size", "dp", "its ranks would listen on every interface, so use --tensor-parallel-size"),
        ("config", "give the file's options as arguments, so that each can be checked"),
        ("model", "name the model before the --"),
        ("worker-extension-cls", "leave it out, since vLLM takes only one and this command needs it"),
    ):
        if without(arguments, option, *short) != list(arguments):
            raise Error(f"--{option} cannot be passed on; {cure}")
    return without(arguments, *_OUTWARD)


class Server:
    def __init__(self, address: Path, log: Path, patience: float) -> None:
        self.address, self.log, self.patience = address, log, patience
        self.start_seconds = 0.0

    def tokenize(self, prompt: dict[str, Any]) -> tuple[list[int], int]:
        """Its tokens, and the most that the engine takes in one sequence."""
        answer = self.ask("/tokenize", prompt)
        return answer["tokens"], answer["max_model_len"]

    def generate(self, prompts: list[list[int]], new_tokens: int, **more: Any) -> list[dict[str, Any]]:
        request = {"prompt": prompts, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        salt = {"cache_salt": uuid.uuid4().hex}  # so that nothing comes from the prefix cache
        return self.ask("/v1/completions", request | salt | more)["choices"]

    def decode(self, prompts: list[list[int]], new_tokens: int) -> list[tuple[list[int], list[Candidates]]]:
        """A continuation of each, and its candidates. It is sampled, since greedy text falls into sure loops."""
        as_ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
        choices = self.generate(prompts, new_tokens, temperature=1, logprobs=CANDIDATES, **as_ids)
        return [(each["token_ids"], [*map(_candidates, each["logprobs"]["top_logprobs"])]) for each in choices]

    def score(self, sequences: list[list[int]]) -> list[list[Candidates]]:
        """The candidates for every token but the first, from prefill."""
        return [
            [_candidates({token: entry["logprob"] for token, entry in step.items()}) for step in steps[1:]]
            for steps in (each["prompt_logprobs"] for each in self.generate(sequences, 1, prompt_logprobs=CANDIDATES))
        ]

    def ask_workers(self, name: str) -> list[Any]:
        return self.ask(probe.ROUTE + name, {})

    def warnings(self) -> list[str]:
        """The plugin's, each once."""
        return list(dict.fromkeys(re.findall(r"WARNING.*?\] fp8linear: (.*)", self.log.read_text(errors="replace"))))

    def ask(self, path: str, request: dict[str, Any]) -> Any:
        try:
            status, body = self._call("POST", path, json.dumps(request))
        except (OSError, http.client.HTTPException) as error:
            raise self.failure(f"gave no answer to {path} ({error})") from None
        if status != http.HTTPStatus.OK:
            raise self.failure(f"answered {path} with status {status} ({body[:300].decode(errors='replace')})")
        return json.loads(body)

    def wait_for(self, process: subprocess.Popen[bytes]) -> None:
        started = time.monotonic()
        while process.poll() is None:
            with suppress(OSError, http.client.HTTPException):
                if self._call("GET", "/health")[0] == http.HTTPStatus.OK:
                    self.start_seconds = time.monotonic() - started
                    return
            if time.monotonic() - started > self.patience:
                raise self.failure(f"did not start within {self.patience:g} s, which --timeout raises")
            time.sleep(0.2)
        raise self.failure("did not start")

    def failure(self, what: str) -> EngineError:
        """A worker's exception comes before those that it causes. One inside a warning was survived."""
        lines = [line for line in self.log.read_text(errors="replace").splitlines()[1:] if "WARNING" not in line]
        causes = (re.search(r"(?:^|[\])] )([\w.]*(?:Error|Exception): .*)|(error: .*)", line) for line in lines)
        cause = next((f": {found[1] or found[2]}"[:500] for found in causes if found), "")
        return EngineError(f"{what}{cause}; see {self.log}")

    def _call(self, method: str, path: str, body: str | None = None) -> tuple[int, bytes]:
        with closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(self.patience)
            connection.sock.connect(str(self.address))
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read()


def command_for(model: str, arguments: Sequence[str], address: Path) -> list[str]:
    """What follows `vllm`."""
    own = {
        "--uds": str(address),
        "--host": LOCAL_ONLY["VLLM_HOST_IP"],
        "--max-logprobs": str(CANDIDATES),
        "--logprobs-mode": "raw_logprobs",
        "--middleware": f"{probe.__name__}.{probe.Middleware.__name__}",
        "--worker-extension-cls": f"{probe.__name__}.{probe.Extension.__name__}",
    }
    return ["serve", model, *arguments, *(word for pair in own.items() for word in pair)]


@contextmanager
def serving(model: str, arguments: Sequence[str], log: Path, patience: float) -> Iterator[Server]:
    """A started engine. `patience` is the seconds that its start, or one answer, may take."""
    with tempfile.TemporaryDirectory(prefix="fp8linear-") as folder, process_group() as group, log.open("w") as file:
        server = Server(Path(folder, "socket"), log, patience)
        words = command_for(model, arguments, server.address)
        print("vllm", shlex.join(without(words, "hf-token")), file=file, flush=True)
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", *words],
            env=os.environ | _ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            process_group=group,
        )
        try:
            server.wait_for(process)
            yield server
        finally:
            process.terminate()  # which lets vLLM remove its shared memory
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOPPING_SECONDS)
            process.kill()
            process.wait()


def _candidates(step: dict[str, float | None]) -> Candidates:
    """JSON holds NaN as null. Such a token gets no probability."""
    return {int(token.removeprefix("token_id:")): -1e4 if value is None else value for token, value in step.items()}
