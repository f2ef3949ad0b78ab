"""Layers of one kind of operands on the current GPU, with a config forced on them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fp8linear.cuda.compiler import Source
from fp8linear.kernels.gemm import KernelGemm
from fp8linear.kernels.layout import Layout
from fp8linear.kernels.mma.configs import with_splits
from fp8linear.kernels.mma.dense import MmaRoute, mma_gemm
from fp8linear.kernels.problem import Signature
from fp8linear.kernels.sm90.configs import CONFIGS
from fp8linear.kernels.sm90.dense import Sm90Route, sm90_gemm
from fp8linear.kernels.sm90.widened import widened_gemm
from fp8linear.paths import PATHS
from fp8linear.paths.mma import MmaPath
from fp8linear.quant.grid import scale_grid
from fp8linear.quant.quantized import Quantized
from fp8linear.quant.schemes import BLOCK_K, CHANNEL, SCHEMES

from .models import MODELS, name_of
from .problems import Kind

_ANY_SHAPE = BLOCK_K, 8 * BLOCK_K


class Layers:
    def __init__(self, kind: Kind, device: torch.device) -> None:
        self._kind, self._device, self._index = kind, device, device.index or 0
        self._path, self._scheme = PATHS[kind.path], SCHEMES[kind.scheme]
        self._signature = Signature(torch.bfloat16, torch.bfloat16, fused=kind.fused)
        self._block = (kind.scale_rows, self._scheme.block[1]) if kind.scale_rows else CHANNEL
        self._chip = self._path.chip(self._index) if isinstance(self._path, MmaPath) else None
        if self._chip and not kind.dependent:
            self._chip = self._chip._replace(dependent=False)
        self.model = MODELS[kind.model](self._description())

    def _description(self) -> dict[str, Any]:
        """What the cost model needs to be evaluated without this GPU."""
        route = self.gemm(*_ANY_SHAPE, None).routes[-1]
        if self._chip and isinstance(route, MmaRoute):
            forms = [form for config in route.planner.allowed for form in with_splits(config)]
            configs = [name_of(config) for config in forms]
            return {"chip": self._chip._asdict(), "operands": route.operands._asdict(), "configs": configs}
        assert isinstance(route, Sm90Route)
        layer, configs = route.layer, [name_of(config) for config in CONFIGS if route.accepts(config)]
        return {"sms": layer.sms, "card": list(layer.card), "operands": layer.operands._asdict(), "configs": configs}

    def _layout(self, n: int, k: int) -> Layout:
        return Layout(self._kind.path, self._scheme, n, k, self._block)

    def gemm(self, n: int, k: int, config: Any) -> KernelGemm:
        if self._chip is None:
            return sm90_gemm(self._layout(n, k), self._signature, self._index, config)
        if self._kind.wgmma:
            return widened_gemm(self._layout(n, k), self._signature, self._chip, self._index, config)
        assert isinstance(self._path, MmaPath)
        widened = not self._path.multiplies(self._scheme)
        return mma_gemm(self._layout(n, k), self._signature, widened, self._chip, self._index, config)

    def sources(self) -> list[Source]:
        return [source for config in self.model.configs for source in self.gemm(*_ANY_SHAPE, config).sources()]

    def calls(self, n: int, k: int, m: int, copies: int) -> Callable[[Any], list[Callable[[], None]]]:
        """Makes random operands. The result gives, for a config, one call of the layer on each copy of the weight."""
        random = partial(torch.randn, device=self._device, dtype=torch.bfloat16)
        block = self._block
        scale = 1e-3 if self._scheme.scale_dtype.is_floating_point else 117
        scales = torch.full(scale_grid((n, k), block), scale, dtype=self._scheme.scale_dtype, device=self._device)
        weight = Quantized(random(n, k).mul_(20).to(self._scheme.code_dtype), scales, block, 0, self._scheme.rotated)
        packed = self._path.pack(weight)
        weights = [[tensor.clone() for tensor in packed] for _ in range(copies)]
        x = random(m, 2 * k if self._kind.fused else k)
        out = x.new_empty(m, n)

        def of(config: Any) -> list[Callable[[], None]]:
            gemm = self.gemm(n, k, config)
            run: Any = partial(gemm.linear_fused, x, None) if self._kind.fused else partial(gemm.linear, x)
            return [partial(run, codes, scales, None, out) for codes, scales in weights]

        return of
