"""What an operator can choose, with `--hf-overrides '{"fp8linear": {...}}'`."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from ...checkpoint.folder.configs import validate
from ...errors import Error, about
from ...paths import PATHS
from ...policy import Patterns
from ...quant.schemes import get_scheme
from .identity import NAME


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    scheme: str | None = None  # for the layers that are stored in 16 bits
    block: str | tuple[int, int] | None = None  # of their scales; "channel" is one for each row
    ignore: tuple[str, ...] = ()  # layers to serve in 16 bits
    include: tuple[str, ...] = ()  # layers to quantize that would stay in 16 bits, such as towers
    path: str = "auto"
    fuse_inputs: tuple[str, ...] = ()  # layers whose input vLLM's norm or activation kernel quantizes
    fuse_steps: bool = True  # our kernels also do the RMSNorm or SwiGLU before a layer, or the router's top-k
    experts: Literal["auto", "vllm", "fp8linear"] = "auto"  # whose kernels serve routed experts


def read_options(hf_config: Any) -> Options | None:
    """The options that vLLM has put on the model's config, checked; None if there are none.

    An override may also be flat, as `"fp8linear.scheme"`, which vLLM makes an attribute of that very name.
    """
    given = getattr(hf_config, NAME, None)
    attributes = getattr(hf_config, "__dict__", {}).items()
    flat = {key.removeprefix(f"{NAME}."): value for key, value in attributes if key.startswith(f"{NAME}.")}
    if flat and isinstance(given, dict | None):
        given = (given or {}) | flat
    if given is None:
        return None
    with about(f'--hf-overrides "{NAME}"'):
        cure = "pass an object with any of scheme and path (strings), block (channel, or two integers), ignore, "
        cure += "include and fuse_inputs (lists of strings), fuse_steps (true or false), "
        cure += "and experts (auto, vllm or fp8linear)"
        options = validate(Options, given, cure)
        if options.scheme is not None:
            get_scheme(options.scheme)
        if options.path not in ("auto", *PATHS):
            raise Error(f"unknown path {options.path!r}; choose one of auto, {', '.join(PATHS)}")
        for patterns in (options.ignore, options.include, options.fuse_inputs):
            Patterns(patterns)  # which refuses a bad one
    return options
