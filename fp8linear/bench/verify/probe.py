"""What runs inside vLLM for `verify`. vLLM loads both classes by name, through its own options."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...policy import sensitive_role
from ...quant.schemes import block_name

ROUTE = "/fp8linear/"
OURS = "fp8linear"
LINEAR, EXPERTS, HEAD = "Linear layers", "Experts", "Output head"

_KINDS = {"LinearBase": LINEAR, "RoutedExperts": EXPERTS, "ParallelLMHead": HEAD}  # by vLLM's classes
_FP8 = torch.float8_e4m3fn


class Middleware:
    """Answers ROUTE + NAME with each worker's result of `Extension.fp8linear_NAME`."""

    def __init__(self, app: Any) -> None:
        self.app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        _, found, name = scope.get("path", "").partition(ROUTE)
        if not found:
            return await self.app(scope, receive, send)
        results = await scope["app"].state.engine_client.collective_rpc(f"fp8linear_{name}")
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": json.dumps(results).encode()})


class Extension:
    """vLLM mixes this into its worker."""

    model_runner: Any

    def fp8linear_describe(self) -> dict[str, Any]:
        layers = {name: [kind, _server_of(layer)] for name, kind, layer in _layers(self.model_runner.get_model())}
        return {"layers": layers, "weight_bytes": int(self.model_runner.model_memory_usage)}

    def fp8linear_add_rounding(self) -> None:
        """Make an eager engine err as FP8 layers would, whatever its own methods are, and with none of our code."""
        methods = {
            layer.quant_method: kind
            for name, kind, layer in _layers(self.model_runner.get_model())
            if kind != HEAD and not sensitive_role(name)
        }
        for method, kind in methods.items():
            for call in ("apply", "apply_monolithic"):
                if hasattr(method, call):
                    setattr(method, call, _with_rounding(getattr(method, call), kind == EXPERTS))


def count_layers(workers: list[dict[str, Any]]) -> dict[str, dict[str, int]]:
    """For each kind of layer, how many each method serves. A layer that several ranks share counts once."""
    layers = {name: facts for worker in workers for name, facts in worker["layers"].items()}
    counts = {kind: Counter(server for own, server in layers.values() if own == kind) for kind in _KINDS.values()}
    return {kind: dict(count.most_common()) for kind, count in counts.items() if count}


def _layers(model: torch.nn.Module) -> Iterator[tuple[str, str, Any]]:
    for name, layer in model.named_modules():
        kind = next((_KINDS[each.__name__] for each in type(layer).__mro__ if each.__name__ in _KINDS), None)
        method = getattr(layer, "quant_method", None)
        if method is not None and (kind or _is_ours(method)):
            yield name, kind or HEAD, layer  # some models use their embedding as the head


def _is_ours(method: Any) -> bool:
    return type(method).__module__.startswith(f"{OURS}.") and hasattr(method, "apply")


def _server_of(layer: Any) -> str:
    served, method = getattr(layer, "fp8linear_weight", None), layer.quant_method
    if copy := getattr(getattr(layer, "fp8linear_head", None), "copy", None):
        return f"{OURS} refined head on {copy.layout.path}"
    if served is None:
        return f"{OURS} " * _is_ours(method) + type(method).__name__
    if not served.key:
        return "16 bits"
    layout = served.packed().layout
    return f"{OURS} {layout.scheme.name} ({block_name(getattr(layout, 'up', layout).block)}) on {layout.path}"


def _with_rounding(apply: Callable[..., Any], has_two_products: bool) -> Callable[..., Any]:
    """The input of the experts' second product is out of reach, so its output is rounded instead."""

    def rounding(layer: Any, x: Any, *more: Any, **others: Any) -> Any:
        output = apply(layer, _rounded(x), *more, **others)
        return _rounded(output) if has_two_products else output

    return rounding


def _rounded(x: Any) -> Any:
    """A product's input, with the errors of both operands.

    It is rounded itself. Each column then takes the relative error of a rounded weight, the same for every token.
    """
    if not isinstance(x, Tensor) or x.itemsize == 1 or not x.numel():  # a model may have quantized it already
        return x
    weights = 2 ** torch.rand(x.shape[-1], device=x.device, dtype=torch.float32)
    scale = x.abs().amax(-1, keepdim=True).float().clamp_min(1e-20) / torch.finfo(_FP8).max
    values = (x / scale).to(_FP8).float() * scale * (weights.to(_FP8).float() / weights)
    return values.clamp(-torch.finfo(x.dtype).max, torch.finfo(x.dtype).max).to(x.dtype)
