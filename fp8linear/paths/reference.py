"""The path that runs anywhere: weights stay as the checkpoint has them, and PyTorch multiplies."""

from dataclasses import dataclass

import torch

from ..cuda.targets import Version
from ..kernels.layout import Layout
from ..kernels.moe.problem import ExpertsLayout
from ..kernels.problem import Gemm, Signature
from ..quant import reference
from ..quant.quantized import Quantized
from ..quant.schemes import Scheme
from .base import Path
from .experts import ExpertsBackend, ReferenceBackend


class ReferencePath(Path):
    name = "reference"

    def refusal(self, scheme: Scheme, capability: Version, nvrtc: Version | None) -> str | None:
        return None

    def pack(self, weight: Quantized) -> tuple[torch.Tensor, torch.Tensor]:
        return weight.codes.view(torch.uint8).contiguous(), weight.scales.contiguous()

    def unpack(self, layout: Layout, codes: torch.Tensor, scales: torch.Tensor) -> Quantized:
        return Quantized(
            codes.view(layout.scheme.code_dtype), scales.view(layout.scheme.scale_dtype), layout.block, layout.offset
        )

    def experts(self, layout: ExpertsLayout) -> ExpertsBackend:
        return ReferenceBackend(layout)

    def bind(self, layout: Layout, signature: Signature, device: torch.device) -> Gemm:
        return _ReferenceGemm(self, layout, signature)


@dataclass
class _ReferenceGemm(Gemm):
    path: ReferencePath
    layout: Layout
    signature: Signature

    def linear(
        self, x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        layout, x = self.layout, x.reshape(-1, self.layout.k)
        tokens = reference.quantize_activations(x, layout.scheme, layout.offset, layout.token_block(len(x)))
        self.linear_quantized(tokens, codes, scales, bias, out.view(-1, layout.n))

    def linear_quantized(
        self, x: Quantized, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        weight = self.path.unpack(self.layout, codes, scales)
        bias = None if bias is None else bias.detach()
        if self.layout.batch_invariant:
            # BLAS picks its order of summation by the shape, so give it one shape.
            product = torch.cat([reference.matmul(x.rows(row, row + 1), weight, bias) for row in range(x.shape[0])])
        else:
            product = reference.matmul(x, weight, bias)
        if self.signature.accumulate:
            out.add_(product)
        else:
            out.copy_(product)
