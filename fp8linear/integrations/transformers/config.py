"""The `quantization_config` that asks transformers for our layers."""

from collections.abc import Iterable
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from ...nn.replace import Settings
from ...policy import Policy
from ...quant.schemes import FP8_BLOCK, Block, get_scheme

METHOD = "fp8linear"

_OPTIONS = ("scheme", "ignore", "include", "path", "block", "batch_invariant")


class Fp8LinearConfig(QuantizationConfigMixin):
    """Pass as `quantization_config` to `from_pretrained`. The arguments are those of `quantize_model`.

    An 8-bit checkpoint loads exactly as it is stored, unless the scheme `int8-rotated` asks to re-encode it. Any other
    is quantized as it loads, by default to `fp8-block`.
    """

    # Defaults for what older pickles lack.
    include: Iterable[str] = ()
    block: Block | str | None = None
    batch_invariant = False
    names_scheme = False

    def __init__(
        self,
        scheme: str | None = None,
        *,
        ignore: str | Iterable[str] | None = (),
        include: str | Iterable[str] | None = (),
        path: str = "auto",
        block: Block | str | None = None,
        batch_invariant: bool = False,
    ) -> None:
        policy = Policy(ignore, include)
        self.quant_method = METHOD
        self.scheme = get_scheme(FP8_BLOCK if scheme is None else scheme).name
        self.names_scheme = scheme is not None
        self.ignore, self.include = list(policy.ignore), list(policy.include)
        self.path, self.block, self.batch_invariant = path, block, batch_invariant
        self.settings().check()

    def settings(self) -> Settings:
        return Settings(get_scheme(self.scheme), self.path, self.block, self.batch_invariant)

    def policy(self) -> Policy:
        return Policy(self.ignore, self.include)

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_dict().items() if key != "names_scheme"}

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        """From `to_dict`, or from the config of a checkpoint in one of the dialects that only we read."""
        is_own = config_dict.get("quant_method", METHOD) == METHOD
        config = cls(**{key: config_dict[key] for key in _OPTIONS if is_own and key in config_dict})
        return (config, kwargs) if return_unused_kwargs else config
