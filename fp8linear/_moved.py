"""The names that released versions used. Programs import them and pickles store them, so an entry stays for good."""

import sys
from importlib import import_module

MOVED_MODULES = {
    "diagnosis": "paths.diagnosis",
    "experts": "nn.experts",
    "folding": "quant.folding",
    "functional": "ops.functional",
    "fusion": "ops.fused",
    "hooks": "nn.hooks",
    "linear": "nn.linear",
    "model": "nn.replace",
    "mx": "ops.mx",
    "names": "policy",
    "quantized": "quant.quantized",
    "reencoding": "quant.reencoding",
    "reference": "quant.reference",
    "rotation": "quant.rotation",
    "schemes": "quant.schemes",
    "weight_view": "nn.weight_view",
}
"""From each old name under `fp8linear` to today's."""

PICKLED_CLASSES = {
    "experts": ("QuantExperts",),
    "linear": ("QuantLinear", "BlockFP8Linear", "BlockInt8Linear", "RotatedInt8Linear", "MXFP8Linear"),
    "mx": ("Swizzled",),
    "quantized": ("Quantized",),
    "schemes": ("Scheme",),
}
"""By old module, the classes that keep their old names. `torch.load(weights_only=True)` compares a pickle's names with
those of the classes in `safe_globals` as text, so an alias would not be enough."""


def install() -> None:
    """Make each old name an alias of its module, so that both give the very same classes and functions."""
    package = sys.modules["fp8linear"]
    for old, new in MOVED_MODULES.items():
        module = sys.modules[f"fp8linear.{old}"] = import_module(f"fp8linear.{new}")
        setattr(package, old, module)
        for name in PICKLED_CLASSES.get(old, ()):
            getattr(module, name).__module__ = f"fp8linear.{old}"
