"""What a checkpoint's files hold, for the cases in which our first release wrote a config that misleads vLLM.

Experts and embedding tables get their type when they are built, so it is too late to find out as their tensors arrive.
Only a folder is asked, since a model from the Hub may not have been downloaded by then.
"""

from pathlib import Path
from typing import Any

from ...checkpoint.architecture.roles import expert_block, table_of
from .engine import get_safetensors_params_metadata


def has_only_16_bit_experts(source: str) -> bool:
    types = {header["dtype"] for name, header in _headers(source).items() if expert_block(name)}
    return bool(types) and types <= {"BF16", "F16", "F32"}


def tables_with_block_scales(source: str) -> list[str]:
    """The embedding tables whose shards have scales of their own. vLLM's FP8 table has one scale in all."""
    shards = (name.removesuffix("_scale_inv") for name in _headers(source) if name.endswith(".weight_scale_inv"))
    return sorted(set(filter(None, map(table_of, shards))))


def _headers(source: str) -> dict[str, Any]:
    return get_safetensors_params_metadata(source) if source and Path(source).is_dir() else {}
