"""What LoRA adapters add to the four `fp8-block` layers of Qwen3-8B, on our kernels and on vLLM's, in microseconds.

Each token has one of the adapters, drawn at random. The method is that of `fp8linear bench`. It needs vLLM and a GPU.

    python -m benchmarks.lora [--rank 16]... [--adapters 1,8] [--tokens 1,16,64]
"""

import argparse
from functools import partial

import torch
from torch import Tensor
from vllm.config import LoRAConfig
from vllm.lora.ops.triton_ops import utils as vllm_tables
from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU

import fp8linear as fl
from fp8linear import ops
from fp8linear.bench import timing

LAYERS = (4096, (4096, 1024, 1024)), (4096, (4096,)), (4096, (12288, 12288)), (12288, (4096,))  # K, and each part's N
RANKS, ADAPTERS, TOKENS = (16, 64, 256), "1,8", "1,16,70,300,2000,8192"
_COPIES = 12


def random(*size: int) -> Tensor:
    return 0.02 * torch.randn(size, dtype=torch.bfloat16, device="cuda")


class Layer:
    def __init__(self, k: int, widths: tuple[int, ...], rank: int, adapters: int) -> None:
        codes, scales, layout = ops.pack(fl.quantize(random(sum(widths), k), "fp8-block"))
        self.weight, self.widths = (codes, scales, None, layout.key), widths
        self.a, self.b = [random(adapters, 1, rank, k) for _ in widths], [random(adapters, 1, n, rank) for n in widths]

    def alone(self, batch: PunicaWrapperGPU, x: Tensor) -> Tensor:
        return ops.run_linear(x, *self.weight)

    def vllm(self, batch: PunicaWrapperGPU, x: Tensor) -> Tensor:
        batch.add_lora_linear(out := self.alone(batch, x), x, self.a, self.b, 1.0, self.widths)
        return out

    def ours(self, batch: PunicaWrapperGPU, x: Tensor) -> Tensor:
        _, order, _, starts, adapters, is_idle, _ = batch.token_mapping_meta.meta_args(len(x), False)
        return ops.lora.run_lora_linear(x, *self.weight, self.a, self.b, order, starts, adapters, is_idle)


def batch_of(m: int, adapters: int) -> PunicaWrapperGPU:
    batch = PunicaWrapperGPU(m, m, "cuda", lora_config=LoRAConfig(max_loras=adapters))
    batch.token_mapping_meta.prepare_tensors(torch.randint(adapters, (m,), device="cuda"))
    return batch


@torch.inference_mode()
def measure(rank: int, adapters: int, batches: list[int]) -> None:
    for table in (vllm_tables._LORA_A_PTR_DICT, vllm_tables._LORA_B_PTR_DICT):  # whose keys are addresses
        table.clear()
    layers = [(k, [Layer(k, widths, rank, adapters) for _ in range(_COPIES)]) for k, widths in LAYERS]
    for m in batches:
        batch, totals = batch_of(m, adapters), dict.fromkeys((Layer.alone, Layer.vllm, Layer.ours), 0.0)
        for k, copies in layers:
            x, used = 50 * random(m, k), copies[: max(2, 2**12 // m)]
            torch.testing.assert_close(used[0].ours(batch, x), used[0].vllm(batch, x), rtol=2**-6, atol=2**-6)
            for way in totals:
                for layer in used:  # vLLM makes a table for each layer at its first call, which no graph can capture
                    way(layer, batch, x)
                totals[way] += timing.microseconds([partial(way, layer, batch) for layer in used], x)
        alone, theirs, ours = totals.values()
        figures = "".join(f"{each:10.1f}" for each in (alone, theirs - alone, ours - alone))
        print(f"{rank:5}{adapters:10}{m:6}{figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rank", type=int, action="append")
    parser.add_argument("--adapters", default=ADAPTERS)
    parser.add_argument("--tokens", default=TOKENS)
    arguments = parser.parse_args()
    timing.check_gpu()
    torch.manual_seed(0)
    print(f"{'rank':>5}{'adapters':>10}{'M':>6}{'layers':>10}{'+ vLLM':>10}{'+ ours':>10}")
    for rank in arguments.rank or RANKS:
        for adapters in map(int, arguments.adapters.split(",")):
            measure(rank, adapters, [int(m) for m in arguments.tokens.split(",")])


if __name__ == "__main__":
    main()
