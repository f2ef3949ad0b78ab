"""A stand-in for `vllm serve` that needs no GPU: its HTTP interface, over a transformers model.

Like vLLM it has a second process, which outlives a SIGTERM. Each start is recorded in the file $STAND_IN_STARTS.
`--fault` is `hang`, `stock` (only the flag starts), `flag` (only stock does), or the name of a layer to spoil under it.
With `idle` it starts without a model, and with `compile` it first builds one kernel.
"""

import argparse
import asyncio
import json
import os
import pkgutil
import socketserver
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, b"")

    def do_POST(self):
        self.request_body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        state = SimpleNamespace(engine_client=self)
        scope = {"type": "http", "path": self.path, "app": SimpleNamespace(state=state)}
        asyncio.run(pkgutil.resolve_name(options.middleware)(self.route)(scope, None, self.send))

    async def route(self, scope, receive, send):
        try:
            result = {"/tokenize": worker.tokenize, "/v1/completions": worker.complete}[self.path](**self.request_body)
        except ValueError as error:
            return self.answer(400, str(error).encode())
        self.answer(200, json.dumps(result).encode())

    async def collective_rpc(self, method):
        return [getattr(worker, method)()]

    async def send(self, message):
        if "body" in message:
            self.answer(200, message["body"])

    def answer(self, status, body):
        self.send_response_only(status)
        self.end_headers()
        self.wfile.write(body)


parser = argparse.ArgumentParser()
parser.add_argument("command", choices=["serve"])
parser.add_argument("model")
parser.add_argument("--hf-overrides", type=json.loads, default={})
parser.add_argument("--max-model-len", type=int)
parser.add_argument("--enforce-eager", action="store_true")
for name in "uds host quantization max-logprobs logprobs-mode middleware worker-extension-cls revision fault".split():  # noqa: SIM905
    parser.add_argument(f"--{name}")
options = parser.parse_args()

helper = subprocess.Popen(["/bin/sh", "-c", "trap '' TERM INT HUP; sleep 600"])
with Path(os.environ["STAND_IN_STARTS"]).open("a") as starts:
    print(json.dumps(vars(options) | {"pids": [os.getpid(), helper.pid], "environment": dict(os.environ)}), file=starts)
if options.fault == "hang":
    time.sleep(600)
if options.fault == ("flag" if options.quantization == "fp8linear" else "stock"):
    print("(EngineCore pid=1) ERROR 01-01 00:00:00 [core.py:1] ValueError: no such format")
    sys.exit("RuntimeError: Engine core initialization failed")

if options.fault == "compile":
    import torch

    from fp8linear.cuda import compiler
    from fp8linear.cuda.targets import Target
    from fp8linear.kernels.quantizer import Quantizer

    compiler.build(Quantizer(Target("sm_90a", 0), torch.bfloat16, torch.float8_e4m3fn, 256, 0).source)
if options.fault in ("compile", "idle"):
    socketserver.UnixStreamServer(options.uds, Handler).serve_forever()

from ...worker import Worker  # noqa: E402

worker = type("Worker", (Worker, pkgutil.resolve_name(options.worker_extension_cls)), {})(options)
socketserver.UnixStreamServer(options.uds, Handler).serve_forever()
