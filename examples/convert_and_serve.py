"""Convert a model to blockwise FP8, serve it with vLLM on loopback, ask for one completion, and stop.

python examples/convert_and_serve.py HuggingFaceTB/SmolLM2-135M-Instruct smollm2-fp8 [FLAGS FOR VLLM]
"""

import http.client
import json
import os
import shlex
import socket
import subprocess
import sys
import time

import torch

from fp8linear.checkpoint.convert import convert

HOST = "127.0.0.1"
if len(sys.argv) < 3:
    sys.exit(__doc__)
source, dest, *flags = sys.argv[1:]

result = convert(source, dest, "fp8-block")
print(f"{result.source_bytes:,} bytes became {result.dest_bytes:,}")

with socket.create_server((HOST, 0)) as probe:
    port = probe.getsockname()[1]
serve = ["serve", dest, "--quantization", "fp8linear", *flags, "--host", HOST, "--port", str(port)]
print("vllm", shlex.join(serve), flush=True)
if not torch.cuda.is_available():
    sys.exit("Serving needs a CUDA GPU, and PyTorch sees none; run the command above on a machine that has one.")

environment = os.environ | {"VLLM_HOST_IP": HOST, "VLLM_NO_USAGE_STATS": "1", "GLOO_SOCKET_IFNAME": "lo"}
server = subprocess.Popen([sys.executable, "-m", "vllm.entrypoints.cli.main", *serve], env=environment, stdout=2)
try:
    request = json.dumps({"prompt": "The capital of France is", "max_tokens": 8, "temperature": 0})
    while server.poll() is None:
        connection = http.client.HTTPConnection(HOST, port)
        try:
            connection.request("POST", "/v1/completions", request, {"Content-Type": "application/json"})
            response = connection.getresponse()
        except ConnectionError:  # it is still starting
            time.sleep(1)
            continue
        if response.status != 200:
            sys.exit(f"vLLM refused the request: {response.read().decode()}")
        print("reply:", json.load(response)["choices"][0]["text"])
        break
    else:
        sys.exit("vLLM stopped before it answered; its log is above.")
finally:
    server.terminate()
    server.wait()
