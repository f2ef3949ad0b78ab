"""A refined output head beside the BF16 one, on a GPU, in microseconds.

The refined head is timed at every batch, also beyond the limit at which it gives way to the plain one. `GEMM` is its
first step alone. The last two columns are the host's time for an eager call with one token.

    python benchmarks/head.py [--shape 151936x4096]... [--tokens 1,16,64]
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import fp8linear as fl
from fp8linear.bench import timing
from fp8linear.ops import head as ops

SHAPES = ["151936x4096", "248320x4096", "151936x2048", "151936x1024"]
TOKENS = "1,2,4,8,16,32,33,64,128,256,384,512"
_REPEATS, _EAGER_CALLS = 4, 50


def steps(head: fl.RefinedHead, refines: bool) -> Callable[[Tensor], Tensor]:
    """What the head launches, without its limit on the batch."""
    weight, codes, scales = head.weight, head.packed_codes, head.packed_scales
    if codes is None or scales is None:
        raise SystemExit("the head failed its self-check")
    gemm, refiner, _ = ops.bind(head._key, weight.device, weight.dtype, False, True)

    def run(x: Tensor) -> Tensor:
        logits = x.new_empty((len(x), len(weight)), dtype=torch.float32)
        gemm.linear(x, codes, scales.view(torch.float32), None, logits)
        if refines:
            refiner(logits, x, weight, None, len(weight))
        return logits

    return run


def host_microseconds(call: Callable[[Tensor], Tensor], x: Tensor) -> float:
    call(x).sum().item()
    start = time.perf_counter()
    for _ in range(_EAGER_CALLS):
        call(x)
    return (time.perf_counter() - start) * 1e6 / _EAGER_CALLS


@torch.inference_mode()
def measure(n: int, k: int, batches: list[int], device: str = "cuda") -> None:
    plain = nn.Linear(k, n, False, device, torch.bfloat16)
    start = time.perf_counter()
    head = fl.RefinedHead.from_linear(plain)
    print(f"\n{n}×{k}: made and checked in {time.perf_counter() - start:.1f} s; limit {ops.most_tokens(n, k)} tokens")
    contenders: dict[str, timing.Call] = {
        "BF16": plain,
        "BF16→FP32": partial(ops.plain_logits, weight=plain.weight, bias=None),
        "GEMM": steps(head, False),
        "refined": steps(head, True),
    }
    print(f"{'M':>5}" + "".join(f"{name:>11}" for name in (*contenders, "speed-up", "host BF16", "host ours")))
    for m in batches:
        x = torch.randn(m, k, dtype=torch.bfloat16, device=device)
        times = [timing.microseconds([call] * _REPEATS, x) for call in contenders.values()]
        hosts = [host_microseconds(call, x) for call in (plain, head) if m == 1]
        print(f"{m:5}" + "".join(f"{each:11.2f}" for each in (*times, times[0] / times[-1], *hosts)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", action="append", help="the vocabulary and the hidden size")
    parser.add_argument("--tokens", default=TOKENS)
    arguments = parser.parse_args()
    timing.check_gpu()
    for shape in arguments.shape or SHAPES:
        n, k = map(int, shape.split("x"))
        measure(n, k, [int(m) for m in arguments.tokens.split(",")])


if __name__ == "__main__":
    main()
