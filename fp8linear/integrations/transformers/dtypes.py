"""The floating-point types that transformers gives a model's tensors."""

from collections.abc import Callable
from typing import Any

import torch
from transformers.core_model_loading import build_glob_alternation

from ...checkpoint.modules.loading import usual_dtype
from ...checkpoint.read.reader import Checkpoint
from ...quant.schemes import FLOAT_DTYPES


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """The type that the config names, or else that of most unquantized tensors."""
    named = getattr(torch, str(checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")), None)
    return named if named in FLOAT_DTYPES else usual_dtype(checkpoint.specs.values())


def kept_in_fp32(model: Any, dtype: torch.dtype) -> Callable[[str], bool]:
    """Whether a model of `dtype` keeps a parameter in FP32, as T5 does a layer whose output overflows FP16."""
    plan = model._get_dtype_plan(dtype)
    pattern = build_glob_alternation(list(plan))[0] if plan else None
    return lambda name: pattern is not None and pattern.search(name) is not None
