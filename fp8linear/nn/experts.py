"""The module that stands in for the fused experts of a mixture-of-experts model in transformers."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.functional import quantize_weight
from ..quant.quantized import Quantized, concatenate
from ..quant.schemes import Block, Scheme
from .linear import QuantLinear


class QuantExperts(nn.Module):
    """One `QuantLinear` for each expert and projection, in place of 3-D parameters. Experts run one after another."""

    def __init__(self, original: nn.Module, layers: Mapping[str, Iterable[QuantLinear]]) -> None:
        """`layers` has the keys of `expert_weights(original)`. All else is taken over from `original`."""
        super().__init__()
        self.weight_names = _weight_names(original)
        up, down = self.weight_names
        self.is_transposed = stores_transposed(original)
        settings = {key: value for key, value in vars(original).items() if not key.startswith("_")}
        kept = settings | dict(original.named_parameters(recurse=False)) | dict(original.named_children())
        for key, value in kept.items():
            if key not in self.weight_names and key != "forward":
                setattr(self, key, value)
        for key, buffer in original.named_buffers(recurse=False):
            self.register_buffer(key, buffer, persistent=key not in original._non_persistent_buffers_set)
        self._gate = getattr(type(original), "_apply_gate", None)  # each family's own, which reads those settings
        self.up, self.down = nn.ModuleList(layers[up]), nn.ModuleList(layers[down])

    def layers(self) -> dict[str, list[QuantLinear]]:
        """Each expert's layer, by the name of the parameter that they replace."""
        stacks: Any = (self.up, self.down)
        return {name: list(stack) for name, stack in zip(self.weight_names, stacks, strict=True)}

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor | None = None, top_k_weights: Tensor | None = None
    ) -> Tensor:
        count = len(self.up)
        if top_k_index is None or top_k_weights is None:  # Llama 4 hands every expert its own copy of the tokens
            return torch.cat([self._expert(expert, x) for expert, x in enumerate(hidden_states.chunk(count))])
        choices = top_k_index.flatten()
        sizes = torch.bincount(choices, minlength=count).tolist()[:count]  # a choice past the last means no expert
        slots = choices.argsort(stable=True)[: sum(sizes)].split(sizes)
        results = hidden_states.new_zeros(len(choices), hidden_states.shape[-1])
        for expert, own in enumerate(slots):
            if len(own):
                results[own] = self._expert(expert, hidden_states[own // top_k_index.shape[-1]]).to(results.dtype)
        weighted = results.unflatten(0, top_k_index.shape) * top_k_weights[..., None]
        return weighted.sum(1).to(hidden_states.dtype)

    def _expert(self, expert: int, x: Tensor) -> Tensor:
        own: Any = self
        x = self._add_bias(self.up[expert](x), self.weight_names[0], expert)
        if self.weight_names[0] == "up_proj":
            x = own.act_fn(x)
        elif self._gate is not None:
            x = self._gate(self, x)
        else:
            gate, up = x.chunk(2, dim=-1)
            x = own.act_fn(gate) * up
        x = self._add_bias(self.down[expert](x), self.weight_names[1], expert)
        return own.post_expert_norm(x) if getattr(self, "has_post_expert_norm", False) else x

    def _add_bias(self, x: Tensor, weight_name: str, expert: int) -> Tensor:
        bias = getattr(self, f"{weight_name}_bias", None)
        return x if bias is None else x + bias[expert]


def expert_weights(module: nn.Module) -> dict[str, Tensor]:
    """The E×N×K weights of a module that `QuantExperts` can replace, by name; nothing for any other module."""
    # transformers gives `is_concatenated` to the classes that promise its common way of computing experts.
    if isinstance(module, QuantExperts) or not (hasattr(module, "is_concatenated") or _is_llama4(module)):
        return {}
    weights: dict[str, Any] = {name: getattr(module, name, None) for name in _weight_names(module)}
    if not all(isinstance(weight, Tensor) and weight.dim() == 3 for weight in weights.values()):
        return {}
    return {name: weight.mT if stores_transposed(module) else weight for name, weight in weights.items()}


def quantize_experts(
    module: nn.Module, name: str, weights: Tensor, scheme: Scheme, block: Block | None = None
) -> list[Quantized]:
    """Quantize E×N×K values for the module's parameter `name`. Gate and up share no block, as in checkpoints."""
    parts = 2 if name == "gate_up_proj" and getattr(module, "is_concatenated", True) else 1
    return [concatenate([quantize_weight(part, scheme, block) for part in matrix.chunk(parts)]) for matrix in weights]


def _weight_names(module: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def stores_transposed(module: nn.Module) -> bool:
    """Whether the module holds its weights as E×K×N."""
    return bool(getattr(module, "is_transposed", _is_llama4(module)))


def _is_llama4(module: nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts"
