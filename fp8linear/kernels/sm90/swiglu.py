"""The gate-and-up layer of a dense MLP on the Hopper kernels, with SwiGLU in its epilogue."""

from functools import cached_property

import torch
from torch import Tensor

from ...cuda.compiler import Source
from ...quant.activation import Activation
from ...quant.quantized import Quantized
from ...quant.schemes import BLOCK_K, round_up
from ..arguments import Problem
from ..problem import Layout, Norm, Signature
from ..quantizer import activation_defines
from . import heuristics
from .configs import SWIGLU_CONFIGS, Config
from .gemm import Route, Sm90Gemm


class Sm90Linear(Sm90Gemm):
    """A layer that may also be the first of an MLP."""

    @cached_property
    def with_swiglu(self) -> "Sm90Swiglu | None":
        """Tiles must cover both halves exactly. It serves only some batches, and rounds otherwise than its rival."""
        layout, config = self._layout, self._forced
        exact = layout.n % (2 * BLOCK_K) == 0 and layout.k % BLOCK_K == 0 and not layout.offset
        if not exact or layout.inputs != layout.k or layout.batch_invariant or config not in (None, *SWIGLU_CONFIGS):
            return None
        return Sm90Swiglu(layout, self._signature, self._index, config)

    def swiglu(
        self, x: Tensor, norm: Norm | None, codes: Tensor, scales: Tensor, bias: Tensor | None
    ) -> Tensor | Quantized | None:
        gemm = self.with_swiglu
        return gemm(x, norm, codes, scales, bias) if gemm and (self._forced or gemm.serves(len(x))) else None


class Sm90Swiglu(Sm90Gemm):
    def __init__(self, layout: Layout, signature: Signature, index: int, config: Config | None = None) -> None:
        super().__init__(layout, signature, index, config)
        self._columns, self._serves = layout.n // 2, dict[int, bool]()

    def serves(self, m: int) -> bool:
        """Whether this beats a separate SwiGLU, whose GEMM has more configs to choose from."""
        if (known := self._serves.get(m)) is None:
            layer = self._route(m).layer
            own, plain = (heuristics.mlp_time(m, each) for each in (layer, layer._replace(swiglu=None)))
            known = self._serves[m] = own <= plain
        return known

    def __call__(
        self, x: Tensor, norm: Norm | None, codes: Tensor, scales: Tensor, bias: Tensor | None
    ) -> Tensor | Quantized:
        m, width = len(x), self._columns
        plan = self._plans.get(m) or self._new_plan(m)
        if not heuristics.writes_codes(plan.config, plan.route.layer):
            out = x.new_empty((m, width))
            self._run(plan, x, self._k, norm, codes, scales, bias, out)
            return out
        # The scales follow the codes, where `_place_output` looks for them.
        both = codes.new_empty(m * width + 4 * width // BLOCK_K * round_up(m, 4))
        out = both[: m * width].view(self._layout.scheme.code_dtype).view(m, width)
        self._run(plan, x, self._k, norm, codes, scales, bias, out)
        return Quantized(out, both[m * width :].view(torch.float32).view(width // BLOCK_K, -1).T[:m], (1, BLOCK_K))

    def _place_output(self, problem: Problem, out: Tensor) -> None:
        if out.element_size() == 1:
            problem.experts.out_scales = problem.out + out.numel()
            problem.experts.out_scale_stride = round_up(len(out), 4)

    def _describe(self, signature: Signature) -> heuristics.Layer:
        return super()._describe(signature)._replace(swiglu="codes" if signature.codes_out else "values")

    def _source(self, config: Config, route: Route) -> Source:
        defines = {"HALVES": True, **activation_defines(Activation("silu"), True)}
        if heuristics.writes_codes(config, route.layer):
            defines["BOX_COLUMNS"] = 0
        return super()._source(config, route).with_defines(defines)
