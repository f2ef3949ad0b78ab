"""What each 8-bit checkpoint dialect means in our schemes. Every reader of checkpoints goes through here.

dialect = find_dialect(config)                  # a whole config.json; None for an unquantized model
dialect = parse_dialect(quantization_config)
encoding = dialect.encoding_of("model.layers.0.mlp.up_proj")    # None: the config leaves it unquantized
weight = encoding.decode(codes, scales)         # a Quantized with exactly the stored values

Each dialect's module holds its config's schema, as its writers spell it. Keys that change nothing for us are let pass.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ...errors import Error, about
from . import compressed_tensors, modelopt, native, ours, quark, torchao
from .dialect import FIX_CONFIG, Dialect, Group, special_experts
from .encoding import ACTIVATION_SCALE_NAMES, CODE_DTYPES, SCALE_NAMES, Encoding, UnreadableError, is_guarded, unguarded
from .ours import MIXED_METHOD, ROTATED_METHOD, VERSION

__all__ = [
    "ACTIVATION_SCALE_NAMES",
    "CODE_DTYPES",
    "MIXED_METHOD",
    "ROTATED_METHOD",
    "SCALE_NAMES",
    "VERSION",
    "Dialect",
    "Encoding",
    "Group",
    "UnreadableError",
    "find_dialect",
    "is_guarded",
    "parse_dialect",
    "unguarded",
]

_PARSERS: dict[str, Callable[[str, Mapping[str, Any]], Dialect]] = {
    "fp8": native.parse,
    "mxfp8": native.parse,
    "blockwise_int8": native.parse,
    "fbgemm_fp8": native.parse_fbgemm,
    ROTATED_METHOD: ours.parse_rotated,
    MIXED_METHOD: ours.parse_mixed,
    "compressed-tensors": compressed_tensors.parse,
    "modelopt": modelopt.parse,
    "quark": quark.parse,
    "torchao": torchao.parse,
}


def find_dialect(config: Mapping[str, Any], hf_quant_config: Mapping[str, Any] | None = None) -> Dialect | None:
    """The dialect of a model; None if it is unquantized.

    `config` is its config.json or Mistral's params.json, and `hf_quant_config` is ModelOpt's file of that name.
    """
    holders = [holder for holder in (config, config.get("text_config")) if isinstance(holder, Mapping)]
    found = [holder.get(key) for holder in holders for key in ("quantization_config", "compression_config")]
    chosen = next((entry for entry in (*found, hf_quant_config, config.get("quantization")) if entry), None)
    if chosen is None:
        return None
    for holder in holders:
        _refuse_unreadable(*special_experts(expert_dtype=holder.get("expert_dtype")))
    return parse_dialect(chosen)


def parse_dialect(config: Mapping[str, Any], *, partial: bool = False) -> Dialect:
    """The dialect that a `quantization_config` describes. What we cannot read raises an `UnreadableError` by name.

    With `partial`, for a caller that can hand layers to another library, that happens only if no layer is ours.
    """
    with about("quantization_config"):
        if not isinstance(config, Mapping):
            raise Error(f"it is a {type(config).__name__}, not an object; {FIX_CONFIG}")
        if "qformat_weight" in config:
            config = native.from_mistral(config)
        method = _method(config)
        if method not in _PARSERS:
            raise UnreadableError(f"the method {method!r}")
        dialect = _PARSERS[method](method, config)
        _refuse_unreadable(*(group for group in dialect.exceptions if not (partial and group.targets)))
        if not partial or not dialect.encodings:
            _refuse_unreadable(*dialect.groups)
        if not dialect.encodings:
            raise UnreadableError("a checkpoint in which no weight is quantized")
        return replace(dialect, groups=tuple(sorted(dialect.groups, key=lambda g: not g.targets)), config=config)


def _method(config: Mapping[str, Any]) -> str:
    method = config.get("quant_method")
    if method is None and ("quant_algo" in config or "quantization" in config):
        return "modelopt"
    if not isinstance(method, str):
        raise Error(f'its quant_method is {method!r:.60}; name one, such as "fp8", or remove the whole entry')
    method = method.lower().replace("compressed_tensors", "compressed-tensors")
    return "modelopt" if method.startswith("modelopt") else method  # vLLM adds the algorithm to the name


def _refuse_unreadable(*groups: Group) -> None:
    for group in groups:
        if group.unreadable:
            raise UnreadableError(group.unreadable)
