"""CUDA 12.6 is the only CUDA 12 that current PyTorch is built with, so its NVRTC must compile each kind of kernel."""

import torch

from fp8linear.kernels.mma.configs import Chip
from fp8linear.kernels.mma.experts import MmaExperts
from fp8linear.kernels.mma.gemm import MmaGemm
from fp8linear.kernels.moe.problem import ExpertsLayout, ExpertsSignature
from fp8linear.kernels.problem import Layout, Signature
from fp8linear.kernels.quantizer import Quantizer
from fp8linear.kernels.sm90.configs import Decode, Prefill
from fp8linear.kernels.sm90.experts import Sm90Experts, Sm90RoutingExperts
from fp8linear.kernels.sm90.gemm import source_of
from fp8linear.quant.activation import Activation
from fp8linear.quant.experts import Grid
from fp8linear.quant.schemes import FP8_BLOCK, INT8_BLOCK

from ..support.chips import describe_card
from ..support.oracle import FP8
from ..support.sass import disassemble_with, needs_compiler, needs_nvrtc

BF16 = torch.bfloat16


@needs_compiler
@needs_nvrtc("12.6")
def test_nvrtc_12_6_compiles_for_every_chip_before_blackwell(monkeypatch):
    describe_card(monkeypatch, (9, 0), 132)
    dense = Layout("", FP8_BLOCK, 4096, 4096, (128, 128)), Signature(BF16, BF16)
    grids = 128, Grid(1536, 2048, (128, 128), 2), Grid(2048, 768, (128, 128))
    experts, signature = ExpertsLayout("", FP8_BLOCK, *grids), ExpertsSignature(BF16, 8, 128, activation=Activation())
    ampere, ada = Chip.described((8, 0), 108, "sm_80"), Chip.described((8, 9), 58, "sm_89")

    grouped = Sm90Experts(experts, signature, 0).sources()
    sources = [
        *(source_of(config, *dense) for config in (Decode(16, 2, 2), Prefill(2, 256, 2))),
        Quantizer("sm_90a", BF16, FP8, 4096, 0, 0, fused="norm").source,
        *grouped[:3],
        *grouped[-2:],
        Sm90RoutingExperts(experts, signature._replace(logits=BF16), 0).sources()[1],
        MmaGemm(*dense, False, ada, 0).sources()[0],
        *MmaExperts(ExpertsLayout("", INT8_BLOCK, *grids), signature, INT8_BLOCK, ampere, 0).sources()[-2:],
    ]
    for source, machine in disassemble_with("12.6", sources).items():
        assert machine.stack_bytes == 0, source
        assert (machine.count(r"[IQ]G?MMA\S*") > 0) == source.name.endswith("gemm"), source
