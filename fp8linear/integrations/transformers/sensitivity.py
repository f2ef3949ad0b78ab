"""Which layers add most to a quantized model's error.

Quantizing one layer at a time would take a run of the model for every layer, and in BF16 the model's own rounding would
drown what one layer adds. So the share is estimated to first order. The original model runs once, and each layer's
8-bit twin runs beside it on the same input; the difference `d` of their outputs is that layer's error. A backward pass
from a random direction `v` of the model's output gives `v · J d` for every layer and token at once, where `J` is the
Jacobian from the layer's output to the model's. The square of that has the mean `‖J d‖²` if `v` is white noise, and
twice the KL divergence if the covariance of `v` is the Fisher information of the predicted distribution.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...checkpoint.architecture.roles import fusion_group
from ...errors import Error
from ...nn.choice import replaceable_weights
from ...nn.packed import PackedModule
from ...nn.state import walk
from ...policy import matches
from .comparison import Progress, Window

_DIRECTIONS = 8  # for each window; the error at a single token, such as an attention sink, is seen only this often
_WEIGHT_BUDGET = 0.05  # the part of the quantized weights that the advice may leave in 16 bits
_MOST_GROUPS = 5


@dataclass(frozen=True)
class LayerError:
    name: str
    share: float  # of the sum over all layers
    weights: int


def rank_layers(
    original: Any, quantized: Any, windows: Sequence[Window], progress: Progress | None = None
) -> list[LayerError]:
    """The quantized layers by their share of the KL divergence, or of an encoder's squared error, the largest first."""
    plain = dict(original.named_modules())
    twins = {prefix[:-1]: layer for prefix, layer in walk(quantized) if isinstance(layer, PackedModule)}
    twins = {name: layer for name, layer in twins.items() if name in plain and replaceable_weights(plain[name])}
    if not twins:
        raise Error("no layer is quantized in the one model and unquantized in the other; pass the original first")
    gains: list[tuple[str, Tensor]] = []

    def add_error(name: str, module: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        with torch.no_grad():
            error = twins[name](*args, **kwargs) - output
        gain = output.new_zeros(*output.shape[:-1], 1, requires_grad=True)  # zero, so that only its gradient counts
        gains.append((name, gain))
        return output + gain * error

    totals = dict.fromkeys(twins, 0.0)
    generator = torch.Generator(original.device).manual_seed(0)
    with ExitStack() as hooks, torch.enable_grad():
        for name in twins:
            hooks.enter_context(plain[name].register_forward_hook(partial(add_error, name), with_kwargs=True))
        for number, window in enumerate(windows):
            gains.clear()
            output = window.run(original)
            for _ in range(_DIRECTIONS if output.requires_grad else 0):
                direction = _direction(output.detach(), window.targets is not None, generator)
                tensors = [gain for _, gain in gains]
                gradients = torch.autograd.grad(output, tensors, direction, retain_graph=True, materialize_grads=True)
                sums = torch.stack([gradient.float().square().sum() for gradient in gradients]).tolist()
                for (name, _), value in zip(gains, sums, strict=True):
                    totals[name] += value
            if progress is not None:
                progress(number + 1, len(windows))
    whole = sum(totals.values()) or 1.0
    sizes = {name: sum(weight.numel() for weight in replaceable_weights(plain[name]).values()) for name in twins}
    return [LayerError(name, totals[name] / whole, sizes[name]) for name in sorted(twins, key=lambda n: -totals[n])]


def _direction(output: Tensor, is_logits: bool, generator: torch.Generator) -> Tensor:
    noise = torch.empty_like(output, dtype=torch.float32).bernoulli_(generator=generator).mul_(2).sub_(1)
    if is_logits:  # the covariance becomes diag(p) − p pᵀ
        probabilities = output.float().softmax(-1)
        noise *= probabilities.sqrt()
        noise -= probabilities * noise.sum(-1, keepdim=True)
    return noise.to(output.dtype)


def worth_ignoring(layers: Sequence[LayerError]) -> list[LayerError]:
    """The layers that add most error and fit the budget. Those that vLLM joins, such as Q, K and V, go together."""
    groups: dict[str, list[LayerError]] = defaultdict(list)
    for layer in layers:
        groups[fusion_group(f"{layer.name}.weight")].append(layer)
    if len(groups) == 1:
        return []
    room = _WEIGHT_BUDGET * sum(layer.weights for layer in layers)
    chosen: list[LayerError] = []
    for group in sorted(groups.values(), key=lambda group: -sum(layer.share for layer in group))[:_MOST_GROUPS]:
        if (size := sum(layer.weights for layer in group)) <= room or not chosen:
            chosen += group
            room -= size
    return chosen


def pattern_for(name: str, model: Any, names: Iterable[str]) -> str:
    """A layer's name without the model's prefix, which some checkpoints lack, if it then picks only that layer."""
    short = name.removeprefix(f"{model.base_model_prefix}.")
    return short if sum(matches(short, other) for other in names) == 1 else name
