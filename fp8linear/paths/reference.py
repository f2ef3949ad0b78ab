"""The paths that run anywhere: weights stay as the checkpoint has them, and PyTorch multiplies."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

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
    has_kernels = False

    def refusal(self, scheme: Scheme, capability: Version, nvrtc: Version | None) -> str | None:
        return None

    def pack(self, weight: Quantized) -> tuple[Tensor, Tensor]:
        return weight.codes.view(torch.uint8).contiguous(), weight.scales.contiguous()

    def unpack(self, layout: Layout, codes: Tensor, scales: Tensor) -> Quantized:
        return Quantized(
            codes.view(layout.scheme.code_dtype), scales.view(layout.scheme.scale_dtype), layout.block, layout.offset
        )

    def experts(self, layout: ExpertsLayout) -> ExpertsBackend:
        return ReferenceBackend(layout, self.token_scheme(layout.scheme))

    def bind(self, layout: Layout, signature: Signature, device: torch.device) -> Gemm:
        return _ReferenceGemm(self, layout, signature)


class ReferenceWeightOnlyPath(ReferencePath):
    """Stands in for `weight-only` on a device that has no kernels, so it does not quantize inputs either."""

    name = "reference-weight-only"

    def token_scheme(self, scheme: Scheme) -> Scheme | None:
        return None


@dataclass
class _ReferenceGemm(Gemm):
    path: ReferencePath
    layout: Layout
    signature: Signature

    def linear(self, x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor) -> None:
        layout, x = self.layout, x.reshape(-1, self.layout.k)
        tokens: Quantized | Tensor = x.detach()
        if self.path.token_scheme(layout.scheme):
            tokens = reference.quantize_activations(x, layout.scheme, layout.offset, layout.token_block(len(x)))
        self.linear_quantized(tokens, codes, scales, bias, out.view(-1, layout.n))

    def linear_quantized(
        self, x: Quantized | Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor
    ) -> None:
        weight = replace(self.path.unpack(self.layout, codes, scales), rotated=self.layout.scheme.rotated)
        bias = None if bias is None else bias.detach()
        if self.layout.batch_invariant:
            # BLAS picks its order of summation by the shape, so give it one shape.
            rows = x.split(1) if isinstance(x, Tensor) else [x.rows(row, row + 1) for row in range(x.shape[0])]
            product = torch.cat([reference.matmul(row, weight, bias) for row in rows])
        else:
            product = reference.matmul(x, weight, bias)
        if self.signature.accumulate:
            out.add_(product)
        else:
            out.copy_(product)
