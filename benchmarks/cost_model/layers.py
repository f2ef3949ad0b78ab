"""Layers of one kind of operands on the current GPU, with a config forced on them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fp8linear.cuda.compiler import Source
from fp8linear.kernels.mma import configs as mma_configs
from fp8linear.kernels.mma import cost as mma_cost
from fp8linear.kernels.mma.gemm import MmaGemm
from fp8linear.kernels.problem import Layout, Signature
from fp8linear.kernels.sm90 import configs as sm90_configs
from fp8linear.kernels.sm90 import heuristics as sm90_heuristics
from fp8linear.kernels.sm90.gemm import Sm90Gemm, operands_of
from fp8linear.paths import PATHS
from fp8linear.paths.mma import MmaPath
from fp8linear.quant.quantized import Quantized
from fp8linear.quant.schemes import BLOCK_K, SCHEMES, ceil_div

from .problems import Kind


class Layers:
    def __init__(self, kind: Kind, device: torch.device) -> None:
        self._kind, self._device, self._index = kind, device, device.index or 0
        self._path, self._scheme = PATHS[kind.path], SCHEMES[kind.scheme]
        self._signature = Signature(torch.bfloat16, torch.bfloat16, fused=kind.fused)
        self._sms = torch.cuda.get_device_properties(self._index).multi_processor_count
        self._chip = self._path.chip(self._index) if isinstance(self._path, MmaPath) else None
        gemm = self._gemm(BLOCK_K, BLOCK_K, None)
        self.configs: tuple[Any, ...]
        self._operands: Any
        if isinstance(gemm, MmaGemm):
            self._operands, self.configs = gemm.operands, mma_configs.configs_of(self._chip, gemm.operands)
        else:
            self._operands, self.configs = (
                operands_of(self._layout(BLOCK_K, BLOCK_K), self._signature),
                sm90_configs.CONFIGS,
            )

    def _layout(self, n: int, k: int) -> Layout:
        return Layout(self._kind.path, self._scheme, n, k, (self._kind.scale_rows, BLOCK_K))

    def _gemm(self, n: int, k: int, config: Any) -> MmaGemm | Sm90Gemm:
        if self._chip is None:
            return Sm90Gemm(self._layout(n, k), self._signature, self._index, config)
        assert isinstance(self._path, MmaPath)
        widened = not self._path.multiplies(self._scheme)
        return MmaGemm(self._layout(n, k), self._signature, widened, self._chip, self._index, config)

    def description(self) -> dict[str, Any]:
        """What the fit needs to evaluate the cost model without this GPU."""
        chip = {"chip": self._chip._asdict()} if self._chip else {"sms": self._sms}
        return {**chip, "operands": self._operands._asdict(), "configs": [name_of(config) for config in self.configs]}

    def sources(self) -> list[Source]:
        return [source for config in self.configs for source in self._gemm(BLOCK_K, BLOCK_K, config).sources()]

    def predicted(self, config: Any, n: int, k: int, m: int) -> float:
        """The present cost model's figure, which is infinite for a config that the heuristics rule out."""
        k_blocks = ceil_div(k, BLOCK_K)
        if self._chip:
            return mma_cost.clocks(self._chip, self._operands, n, k_blocks, config, m)
        if config.splits > k_blocks:
            return float("inf")
        return sm90_heuristics._time(config, m, sm90_heuristics.Layer(n, k_blocks, self._sms, False, self._operands))

    def calls(self, n: int, k: int, m: int, copies: int) -> Callable[[Any], list[Callable[[], None]]]:
        """Makes random operands. The result gives, for a config, one call of the layer on each copy of the weight."""
        random = partial(torch.randn, device=self._device, dtype=torch.bfloat16)
        block = self._kind.scale_rows, BLOCK_K
        scales = torch.full((ceil_div(n, block[0]), ceil_div(k, BLOCK_K)), 1e-3, device=self._device)
        weight = Quantized(random(n, k).mul_(20).to(self._scheme.code_dtype), scales, block, 0, self._scheme.rotated)
        packed = self._path.pack(weight)
        weights = [[tensor.clone() for tensor in packed] for _ in range(copies)]
        x = random(m, 2 * k if self._kind.fused else k)
        out = x.new_empty(m, n)

        def of(config: Any) -> list[Callable[[], None]]:
            gemm = self._gemm(n, k, config)
            run: Any = partial(gemm.linear_fused, x, None) if self._kind.fused else partial(gemm.linear, x)
            return [partial(run, codes, scales, None, out) for codes, scales in weights]

        return of


def name_of(config: Any) -> str:
    """A config's class and fields, such as `Prefill 2 128 2 1`."""
    return " ".join([type(config).__name__, *(str(int(value)) for value in vars(config).values())])
