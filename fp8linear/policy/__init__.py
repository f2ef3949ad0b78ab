"""Which layers are quantized, decided once for PyTorch modules, the converter and vLLM.

policy = Policy(ignore=["layers.0"], include=["lm_head"])
policy.why_left("model.layers.0.mlp.up_proj")       # a reason, or None if the layer is quantized
policy.scheme_for(FP8_BLOCK, "lm_head")             # its scheme, or None if the layer is left
"""

from .decision import IGNORED, Policy
from .patterns import Patterns, as_patterns, matches, matches_any
from .roles import HEAD, ROUTER, TOWER, sensitive_role, tower_of

__all__ = [
    "HEAD",
    "IGNORED",
    "ROUTER",
    "TOWER",
    "Patterns",
    "Policy",
    "as_patterns",
    "matches",
    "matches_any",
    "sensitive_role",
    "tower_of",
]
