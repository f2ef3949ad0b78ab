"""All that pickles and state dicts of earlier releases need, and nothing else of the past.

A pickle of ours holds a dictionary of named fields, one of which is its version. The functions here take such a
dictionary of any version, and return today's. Pickles of 8975370 and 13a5203 have no version, which counts as 0.
"""

import sys
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from .errors import Error

State = dict[str, Any]

VERSION = 1
_VERSION_FIELD = "_pickle_version"

PICKLED_MODULES = {
    "experts": ("nn.experts.module", ["QuantExperts"]),
    "linear": ("nn.linear", ["QuantLinear", "BlockFP8Linear", "BlockInt8Linear", "RotatedInt8Linear", "MXFP8Linear"]),
    "mx": ("ops.mx", ["Swizzled"]),
    "quantized": ("quant.quantized", ["Quantized"]),
    "schemes": ("quant.schemes", ["Scheme"]),
}
"""For each module name that pickles hold: where its classes now live, and those classes."""


def keep_pickled_names() -> None:
    """`torch.load(weights_only=True)` compares names as text, so an alias is not enough: the classes keep them too."""
    for old, (new, classes) in PICKLED_MODULES.items():
        module = sys.modules[f"fp8linear.{old}"] = import_module(f"fp8linear.{new}")
        for name in classes:
            getattr(module, name).__module__ = f"fp8linear.{old}"
    holder = sys.modules["fp8linear.nn.experts_holder"] = ModuleType("fp8linear.nn.experts_holder")
    vars(holder)["_write_back"] = import_module("fp8linear.nn.experts.matrices").write_back


def versioned(state: State) -> State:
    """What to pickle."""
    return state | {_VERSION_FIELD: VERSION}


def _is_current(state: State) -> bool:
    """Takes the version out of `state`."""
    version = state.pop(_VERSION_FIELD, 0)
    if version > VERSION:
        raise Error(f"this pickle has version {version}, and this fp8linear reads up to {VERSION}; upgrade fp8linear")
    return version == VERSION


def tensor_state(state: State) -> State:
    """Of a `Quantized` or a `Swizzled`. The fields that an old one lacks have defaults."""
    _is_current(state)
    return state


def layer_state(state: State, code_dtype: torch.dtype) -> State:
    """Version 0 held the weight as a tuple."""
    if not _is_current(state):
        codes, *others = state["_stored"]
        fields = dict(zip(("scales", "block", "offset", "rotated", "margins", "run"), others, strict=False))
        state["_stored"] = [fields | {"codes": codes.view(code_dtype)}]
    return state


def experts_state(state: State) -> State:
    """Version 0 held the weights as tuples, and gave private names to what a linear layer calls by public ones."""
    if _is_current(state):
        return state
    state = _from_tuples(state) if "_stored" in state else _from_lists_of_layers(state)
    for name in ("name", "dtype", "batch_invariant", "reencoded_from", "layout"):
        if name in state:  # a setting of the module that the experts replaced
            state["_family"][1][name] = state.pop(name)
        if f"_{name}" in state:
            state[name] = state.pop(f"_{name}")
    return state


def _from_tuples(state: State) -> State:
    scheme, interleaved, stacks = state["_stored"]
    dtype = torch.int8 if scheme.startswith("int8") else torch.float8_e4m3fn
    stored = [
        dict(zip(("block", "parts", "row_offset", "offset", "margins"), grid[2:], strict=True))
        | {"codes": codes.view(dtype), "scales": scales, "rotated": scheme == "int8-rotated"}
        for codes, scales, grid in stacks
    ]
    return state | {"_stored": stored, "_interleaved": interleaved}


def _from_lists_of_layers(state: State) -> State:
    """8975370 held a `QuantLinear` for each expert in the children `up` and `down`."""
    stack = import_module("fp8linear.quant.quantized").stack
    source = import_module("fp8linear.nn.experts.source")
    settings, children, stored = SimpleNamespace(**state), dict(state["_modules"]), []
    for name, layers in zip(state["weight_names"], (children.pop("up"), children.pop("down")), strict=True):
        stored.append(vars(stack([layer.quantized() for layer in layers], source.parts_of(settings, name))))
        if any(layer.bias is not None for layer in layers):
            own = [each.weight.new_zeros(each.out_features) if each.bias is None else each.bias for each in layers]
            total = torch.stack(own) + state["_parameters"].get(f"{name}_bias", 0)
            state["_parameters"][f"{name}_bias"] = torch.nn.Parameter(total.detach(), total.requires_grad)
    first = layers[0]
    return state | {
        "_stored": stored,
        "_modules": children,
        "_family": (torch.nn.Module, {}),
        "_interleaved": source.is_interleaved(settings),
        "_top_k": source.top_k_of(settings),
        "_name": first.name.rpartition(".")[0],
        "_wanted_path": first._wanted_path,
        **{f"_{name}": getattr(first, name) for name in ("dtype", "batch_invariant", "reencoded_from")},
    }


def without_repeats(scales: torch.Tensor) -> torch.Tensor:
    """Up to version 0.2, a row's one scale was repeated for each K block, from an offset that no state dict holds."""
    repeats = not scales.is_meta and torch.equal(scales, scales[:, :1].expand_as(scales))
    return scales[:, :1].contiguous() if repeats else scales
