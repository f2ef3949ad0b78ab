"""Run the adapter of train_adapter.py in vLLM, on a base model that is quantized as it loads. Needs a CUDA GPU.

python examples/serve_adapter.py HuggingFaceTB/SmolLM2-135M-Instruct my-adapter [FLAGS FOR VLLM]

The same as an HTTP server, where a request picks the adapter with "model": "mine":

vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --quantization fp8linear --enable-lora --lora-modules mine=my-adapter
"""

import os
import sys

import torch

PROMPT = "The password is"


def main(model: str, adapter: str, *flags: str) -> None:
    if not torch.cuda.is_available():
        sys.exit("vLLM needs a CUDA GPU, and PyTorch sees none; run this on a machine that has one.")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="spawn")  # the check above has started CUDA, so a fork would fail
    from vllm import LLM, EngineArgs, SamplingParams
    from vllm.lora.request import LoRARequest
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    arguments = parser.parse_args(["--model", model, "--quantization", "fp8linear", "--enable-lora", *flags])
    llm = LLM.from_engine_args(EngineArgs.from_cli_args(arguments))

    greedy = SamplingParams(temperature=0, max_tokens=4)
    for label, request in (("base", None), ("adapter", LoRARequest("mine", 1, adapter))):
        (result,) = llm.generate(PROMPT, greedy, lora_request=request, use_tqdm=False)
        print(f"{label}: {PROMPT}{result.outputs[0].text}")


if __name__ == "__main__":  # vLLM's worker processes import this file
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
