"""What an operator can choose. Engines take it as an override of the model's config: `{"fp8linear": {...}}`."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from ..checkpoint.folder.configs import validate
from ..errors import Error, about
from ..paths import PATHS
from ..policy import Patterns
from ..quant.schemes import get_scheme

NAME = "fp8linear"
HEADS = ("auto", "refined", "16-bit")


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    scheme: str | None = None  # for the layers that are stored in 16 bits; "int8-rotated" also re-encodes 8-bit ones
    block: str | tuple[int, int] | None = None  # of their scales; "channel" is one for each row
    ignore: tuple[str, ...] = ()  # layers to serve in 16 bits
    include: tuple[str, ...] = ()  # layers to quantize that would stay in 16 bits, such as towers
    path: str = "auto"
    fuse_inputs: tuple[str, ...] = ()  # layers whose input the engine's norm or activation kernel quantizes
    fuse_steps: bool = True  # our kernels also do the RMSNorm or SwiGLU before a layer, routers and their top-k
    experts: str = "auto"  # whose kernels serve routed experts: "fp8linear", or the engine's name
    head: str = "auto"  # for an output head that is not included or stored in 8 bits; see `HEADS`
    strict: bool = False  # stop the start if a layer that we were asked to serve goes to the engine, or to 16 bits


def read_options(hf_config: Any, engine: str) -> Options | None:
    """The options that the engine has put on the model's config, checked; None if there are none.

    An override may also be flat, as `"fp8linear.scheme"`, which it makes an attribute of that very name.
    """
    given = getattr(hf_config, NAME, None)
    attributes = getattr(hf_config, "__dict__", {}).items()
    flat = {key.removeprefix(f"{NAME}."): value for key, value in attributes if key.startswith(f"{NAME}.")}
    if flat and isinstance(given, dict | None):
        given = (given or {}) | flat
    if given is None:
        return None
    with about(f'the options "{NAME}"'):
        cure = "pass an object with any of scheme and path (strings), block (channel, or two integers), ignore, "
        cure += "include and fuse_inputs (lists of strings), fuse_steps and strict (true or false), "
        cure += f"head ({', '.join(HEADS)}), and experts (auto, {engine} or {NAME})"
        options = validate(Options, given, cure)
        if options.experts not in ("auto", engine, NAME):
            raise Error(f"experts: unknown value {options.experts!r}; choose auto, {engine} or {NAME}")
        if options.head not in HEADS:
            raise Error(f"head: unknown value {options.head!r}; choose one of {', '.join(HEADS)}")
        if options.scheme is not None:
            get_scheme(options.scheme)
        if options.path not in ("auto", *PATHS):
            raise Error(f"unknown path {options.path!r}; choose one of auto, {', '.join(PATHS)}")
        for patterns in (options.ignore, options.include, options.fuse_inputs):
            Patterns(patterns)  # which refuses a bad one
    return options
