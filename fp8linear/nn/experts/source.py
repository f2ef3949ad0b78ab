"""The modules of transformers that `QuantExperts` can replace, and what they say about their weights."""

from typing import Any

from torch import Tensor, nn

from ...ops.functional import quantize_stack
from ...quant.quantized import Quantized
from ...quant.schemes import Block, Scheme

_COMMON_FORWARD = "transformers.integrations.moe"  # whose decorator wraps the `forward` of each class that it marks
_TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


def expert_weights(module: nn.Module) -> dict[str, Tensor]:
    """The E×N×K weights of a module that `QuantExperts` can replace, by name; nothing for any other module."""
    # transformers gives `is_concatenated` to the classes that promise its common way of computing experts.
    if not (hasattr(module, "is_concatenated") or _is_llama4(module)) or _overrides_common_forward(module):
        return {}
    weights: dict[str, Any] = {name: getattr(module, name, None) for name in weight_names(module)}
    if not all(isinstance(weight, Tensor) and weight.dim() == 3 for weight in weights.values()):
        return {}
    return {name: weight.mT if stores_transposed(module) else weight for name, weight in weights.items()}


def weight_names(module: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def stores_transposed(module: nn.Module) -> bool:
    """Whether the module holds its weights as E×K×N."""
    return bool(getattr(module, "is_transposed", _is_llama4(module)))


def is_interleaved(module: nn.Module) -> bool:
    """Whether the rows of its gate and of its up projection alternate."""
    return getattr(module, "has_gate", True) and not getattr(module, "is_concatenated", True)


def parts_of(module: nn.Module, name: str) -> int:
    """Into how many runs of rows the parameter `name` is quantized. Gate and up share no block, as in checkpoints."""
    return 2 if name == "gate_up_proj" and not is_interleaved(module) else 1


def quantize_experts(
    module: nn.Module, name: str, weights: Tensor, scheme: Scheme, block: Block | None = None
) -> list[Quantized]:
    """Quantize E×N×K values for the module's parameter `name`, into one matrix for each expert."""
    return quantize_stack(weights, parts_of(module, name), scheme, block).matrices()


def top_k_of(module: nn.Module) -> int | None:
    """How many experts each row of its input will choose, if its config tells."""
    if _is_llama4(module):
        return 1
    found = (getattr(getattr(module, "config", None), name, None) for name in _TOP_K_NAMES)
    return next((top_k for top_k in found if isinstance(top_k, int) and top_k > 0), None)


def _overrides_common_forward(module: nn.Module) -> bool:
    """A subclass inherits the promise, but may compute more in a `forward` of its own."""
    forwards = [vars(kind)["forward"] for kind in type(module).__mro__ if "forward" in vars(kind)]
    homes = [getattr(forward, "__globals__", {}).get("__name__") for forward in forwards]
    return _COMMON_FORWARD in homes and homes[0] != _COMMON_FORWARD


def _is_llama4(module: nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts"
