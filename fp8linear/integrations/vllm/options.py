"""What an operator can choose, with `--hf-overrides '{"fp8linear": {...}}'`."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from ... import policy
from ...checkpoint.configs import validate
from ...errors import Error, about
from ...paths import PATHS
from ...quant.schemes import get_scheme
from . import NAME


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    scheme: str | None = None  # for a 16-bit checkpoint; a quantized one has its own
    ignore: tuple[str, ...] = ()  # layers to leave unquantized
    path: str = "auto"
    fuse_inputs: tuple[str, ...] = ()  # layers whose input vLLM's norm or activation kernel quantizes
    fuse_steps: bool = True  # our quantizer also does the norm or the gate before a layer


def read_options(hf_config: Any) -> Options:
    """The options that vLLM has put on the model's config, checked."""
    given = getattr(hf_config, NAME, None)
    with about(f'--hf-overrides "{NAME}"'):
        cure = "pass an object with any of scheme and path (strings), ignore and fuse_inputs (lists of strings), "
        cure += "and fuse_steps (true or false)"
        options = validate(Options, {} if given is None else given, cure)
        if options.scheme is not None:
            get_scheme(options.scheme)
        if options.path not in ("auto", *PATHS):
            raise Error(f"unknown path {options.path!r}; choose one of auto, {', '.join(PATHS)}")
        for pattern in (*options.ignore, *options.fuse_inputs):
            policy.matches(pattern, "")  # raises for a broken regular expression
    return options
