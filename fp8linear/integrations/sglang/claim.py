"""What the flag does to a `ModelConfig`.

SGLang still finds its own method for the checkpoint, or none, and keeps that name, so all that it derives from the name
holds. The config gains a `Claim`, by which the loader knows that the model is ours to serve.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...checkpoint.dialects import Dialect, parse_dialect
from ...errors import Error
from ...serving.options import Options, read_options
from ...serving.report import Report
from .engine import logger, resolve_checkpoint_quant_spec


@dataclass
class Claim:
    settings: dict[str, Any] | None  # the checkpoint's `quantization_config`
    options: Options

    def __post_init__(self) -> None:
        from . import loader  # which imports every quantization method's kernels

        loader.install()

    def __reduce__(self) -> tuple[Any, ...]:
        """A scheduler that gets its config by pickle needs our loader too."""
        return Claim, (self.settings, self.options)

    def dialect(self) -> Dialect | None:
        return None if self.settings is None else parse_dialect(self.settings, partial=True)

    def report(self) -> Report:
        return Report("SGLang", logger, self.options.strict)


def claim(model_config: Any, verify: Callable[[Any], None]) -> None:
    """`verify` is how SGLang finds its method."""
    spec = resolve_checkpoint_quant_spec(model_config.hf_config)  # a copy, from before `verify` edits it
    claimed = Claim(spec and spec.config, read_options(model_config.hf_config, "sglang") or Options())
    try:
        dialect, unreadable = claimed.dialect(), None
    except Error as error:
        dialect, unreadable = None, error

    model_config.quantization = None
    try:
        verify(model_config)
    except ValueError as refusal:
        if dialect is None:
            raise (unreadable or refusal) from None
        model_config.quantization = None
    if dialect is None and model_config.quantization is not None:
        claimed.report().hand_over_model(model_config.quantization)
    elif unreadable is not None:
        raise unreadable
    else:
        model_config.fp8linear_claim = claimed
