"""A layer of routed experts, and the modules of transformers that it can replace."""

from .module import QuantExperts
from .source import expert_weights, quantize_experts, stores_transposed

__all__ = ["QuantExperts", "expert_weights", "quantize_experts", "stores_transposed"]
