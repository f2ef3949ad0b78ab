"""A workload for compute-sanitizer: each kernel on ragged shapes.

compute-sanitizer --tool TOOL --report-api-errors no python -m tests.support.sanitize PATH WORKLOAD [--explicit]
"""

import argparse
import os
from dataclasses import replace

import torch

import fp8linear as fl
from fp8linear import ops
from fp8linear.cuda import compiler
from fp8linear.kernels.lora import Shape
from fp8linear.kernels.moe.problem import Logits
from fp8linear.kernels.moe.router import Router
from fp8linear.kernels.problem import Norm, Signature
from fp8linear.kernels.sm90.configs import SWAPPED_CONFIGS, Prefill, Swapped
from fp8linear.kernels.sm90.dense import sm90_gemm
from fp8linear.nn.experts import QuantExperts
from fp8linear.ops import fused, small
from fp8linear.ops.functional import quantize_stack
from fp8linear.ops.packed_experts import pack_experts
from fp8linear.ops.router import bind, run_from_logits
from fp8linear.paths import PATHS
from fp8linear.quant.experts import ExpertWeights
from fp8linear.quant.schemes import CHANNEL, FP8_BLOCK, INT8_ROTATED

from .adapters import assigned, random_adapters

BF16 = torch.bfloat16
WEIGHTS = (FP8_BLOCK, FP8_BLOCK.block), (INT8_ROTATED, CHANNEL)

EXPLICIT = (
    # One lane frees a stage for its whole warp, and racecheck orders only that lane's reads before the refill.
    ("sm90/prefill_gemm.cu", "WARPS * MULTICAST);", "WARPS * (31 + MULTICAST));"),
    ("sm90/prefill_tile.cuh", "if (lane_index() == 0) stage.empty.arrive(reads);", "stage.empty.arrive(reads);"),
    (
        "sm90/prefill_tile.cuh",
        "if (lane_index() < MULTICAST) stage.empty.arrive_at(first_peer + lane_index(), reads);",
        "stage.empty.arrive(reads); if (!lane_index()) stage.empty.arrive_at(first_peer + 1 - blockIdx.x % 2, reads);",
    ),
    ("sm90/swapped_gemm.cu", "WARPS * MULTICAST);", "WARPS * 32 * MULTICAST);"),
    (
        "sm90/swapped_mainloop.cuh",
        "if (rank >= 0) MULTICAST > 1 ? stage.empty.arrive_at(rank,",
        "for (int i = 0; i < MULTICAST; ++i) MULTICAST > 1 ? stage.empty.arrive_at(__shfl_sync(~0u, rank, i),",
    ),
    # After a tile's last K block, the scales of a stage that may still be filling are read, and never used.
    ("sm90/prefill_mainloop.cuh", "enter_stage();  // unused after", "if (more) enter_stage();  // unused after"),
)
"""Edits that take two shortcuts out of Hopper's persistent kernels, so that racecheck can judge the rest of them."""


def explicit_files():
    files = dict(compiler._files())
    for name, shortcut, spelt_out in EXPLICIT:
        assert files[name].count(shortcut.encode()) == 1, f"{name} must hold {shortcut!r} once"
        files[name] = files[name].replace(shortcut.encode(), spelt_out.encode())
    return files


def random(device, *size):
    return torch.randn(*size).to(device, BF16)


def dense(path, device):
    for scheme, block in WEIGHTS:

        def weight(n, k, scheme=scheme, block=block):
            codes, scales, layout = ops.pack(fl.quantize(torch.randn(n, k), scheme, block=block).to(device), path=path)
            return (codes, scales, None, layout.key), layout

        (plain, layout), (up, _), (down, _) = weight(200, 4392), weight(512, 1280), weight(136, 256)
        for m in (3, 7, 13, 70, 259):
            ops.run_linear(random(device, m, layout.k), *plain)
            if fused.can_fuse("norm", up[3], BF16):
                x, residual = random(device, 2, m, 1280)
                torch.ops.fp8linear.norm_mlp(x, residual, x[0], 1e-5, *up, *down)
        if path == "hopper":  # configs that refill their stages, and one whose blocks take several tiles
            forced = [(config, plain, layout) for config in (Prefill(1, 64), Prefill(2, 128, 2, 2))]
            special = Swapped(96, multicast=2) if block == CHANNEL else Prefill(2, 256, 2, quantizes=True)
            wide = [Prefill(2, 256, 2), special]
            for config, tensors, shape in [*forced, *((config, *weight(12_000, 640)) for config in wide)]:
                x, out = random(device, 259, shape.k), random(device, 259, shape.n)
                sm90_gemm(shape, Signature(BF16, BF16), x.device.index, config).linear(x, *tensors[:3], out)


@torch.no_grad()
def experts(path, device):
    for scheme, block in WEIGHTS:
        up = quantize_stack(random(device, 6, 512, 1160), 2, scheme, block)
        down = quantize_stack(random(device, 6, 1160, 256), 1, scheme, block)
        tensors = up.codes, up.scales, down.codes, down.scales
        layer = QuantExperts.from_quantized(*tensors, scheme=scheme, path=path, top_k=2)
        for m in (1, 5, 40, 300):
            shares, ids = torch.rand(m, 6).topk(2)
            ids[0, 1] = -1
            layer(random(device, m, 1160), ids.to(device, torch.int32), shares.to(device))


def swapped(path, device):
    """On Hopper. The first shape has only tiles that are split along K, and the second a whole wave before them."""
    for name, block in ((path, FP8_BLOCK.block), (path, CHANNEL), ("weight-only", FP8_BLOCK.block)):
        for n, k in ((584, 1320), (18_008, 648)):
            codes, scales, layout = ops.pack(
                fl.quantize(torch.randn(n, k), FP8_BLOCK, block=block).to(device), path=name
            )
            gemm = PATHS[name].bind(layout, Signature(BF16, BF16), codes.device)
            accepted = filter(gemm.routes[-1].accepts, SWAPPED_CONFIGS)
            for config in {(each.consumers, each.multicast): each for each in accepted}.values():
                m = max(33, config.block_m * config.multicast - 3)
                gemm.forced(config).linear(random(device, m, k), codes, scales, None, random(device, m, n))


def norms(path, device):
    """On Hopper: both halves of a norm between two layers."""
    codes, scales, layout = ops.pack(fl.quantize(torch.randn(640, 640), FP8_BLOCK).to(device), path=path)
    gemm, fed = (PATHS[path].bind(layout, Signature(BF16, BF16, fused=step), codes.device) for step in (None, "norm"))
    x, residual, total, out = random(device, 4, 259, 640)
    norm = Norm(residual, total, x[0], 1e-5)
    for config in (Prefill(1, 128), Prefill(2, 128, 1, 2), Prefill(2, 256, 2)):
        weighted = gemm.feeding(fed.fed).forced(config).feed(x, norm, codes, scales, None)
        fed.fed.forced(config).linear_fused(weighted, norm, codes, scales, None, out)


def dequantize(path, device):
    for scheme, block in (*WEIGHTS, ("mxfp8", None)):
        codes, scales, layout = ops.pack(fl.quantize(torch.randn(203, 299), scheme, block=block).to(device), path=path)
        torch.ops.fp8linear.dequantize(codes, scales, layout.key, BF16)


def matmul(path, device):
    for scheme, block in (*WEIGHTS, ("mxfp8", None)):
        weight = fl.quantize(torch.randn(203, 304), scheme, block=block).to(device)
        for codes in (weight.codes, weight.codes.T.contiguous().T):
            fl.matmul(
                random(device, 3, 304), replace(weight, codes=codes), path="weight-only" if scheme == "mxfp8" else path
            )


@torch.no_grad()
def head(path, device):
    for k, bias in ((512, False), (203, True)):
        layer = fl.RefinedHead.from_linear(torch.nn.Linear(k, 4203, bias, device, BF16), path=path)
        for m in (1, 13):
            layer(random(device, m, k))


def router(path, device):
    """Each way of a small layer with its norm, and each kernel that can choose experts."""
    x, residual, weight = random(device, 3, 17, 1160)
    gemm = small.bind(x.device, BF16, BF16, 12, 1160, True)
    for way in gemm.ways(17):
        logits = gemm(x, Norm(residual, x.clone(), x[0], 1e-5, 0.0, x.clone()), weight[:12], weight[12, :12], way)
    up = quantize_stack(random(device, 12, 256, 1160), 2, *WEIGHTS[0])
    down = quantize_stack(random(device, 12, 1160, 128), 1, *WEIGHTS[0])
    packed, rule = pack_experts(ExpertWeights(up, down), path=path), Router(BF16, True, True, 2.5, 3, 2)
    for m in bind(packed, BF16, 3, 12, "silu", rule).routed_batches:
        given = Logits(logits[:m], weight[13, :12].float(), torch.arange(m, device=device) == 1, None)
        run_from_logits(x[:m], given, 3, rule, packed, "silu")


def adapters(path, device):
    """Around a layer, with K split and whole, ragged parts, and tokens that have no adapter."""
    codes, scales, layout = ops.pack(fl.quantize(random(device, 344, 1160), "fp8-block"), path=path)
    for rank, m in ((8, 3), (16, 70), (64, 4500)):
        stacks = random_adapters(Shape(1160, (296, 8, 40), rank), BF16, device)
        tokens = *assigned([token % 3 - 1 for token in range(m)], 2, device), torch.tensor(False)
        torch.ops.fp8linear.lora_linear(random(device, m, 1160), codes, scales, None, layout.key, *stacks, *tokens)


WORKLOADS = {
    each.__name__: each for each in (dense, experts, swapped, norms, dequantize, matmul, head, router, adapters)
}


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("path")
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--explicit", action="store_true", help="without the persistent kernels' two shortcuts")
    arguments = parser.parse_args()
    os.environ["FP8LINEAR_SELF_CHECK"] = "off"  # which would take minutes under the sanitizer
    if arguments.explicit:
        files = explicit_files()
        compiler._files = lambda: files
        compiler.files_digest.cache_clear()
    for name in arguments.workloads:
        WORKLOADS[name](arguments.path, "cuda")
        torch.cuda.synchronize()
        print(f"The workload {name} ran to its end.", flush=True)


if __name__ == "__main__":
    main()
