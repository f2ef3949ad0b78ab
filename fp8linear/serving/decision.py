"""What serves each layer: our kernels, the engine's own method, or plain 16-bit arithmetic.

For a quantized checkpoint both the engine's reader and ours are asked, and a layer is built in 8 bits only if neither
leaves it out. A wrong guess costs speed and no accuracy, because a layer that is built in 16 bits is dequantized as it
loads, and one of ours that receives 16-bit weights keeps them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..checkpoint.dialects import Dialect, Encoding
from ..cuda.device import capability_of
from ..errors import Error, about
from ..paths.selection import PREFER_WEIGHT_ONLY, is_timed, select_path
from ..policy import Patterns, Policy
from ..quant.blocks import weight_block
from ..quant.schemes import CHANNEL, FP8_BLOCK, INT8_ROTATED, WHOLE, Block, Scheme, get_scheme
from .naming import Renames
from .options import Options
from .report import Report

_PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("w3", "w1", "w2"))


class Stored(NamedTuple):
    """Our kernels serve the layer's stored codes."""

    encoding: Encoding
    path: str
    scale_name: str  # of the layer's parameter
    reencoded: Block | None = None  # as `int8-rotated` in this block, if the options ask for that
    fine_inputs: bool = False  # one scale a token would be coarser than what the checkpoint asks for
    flat_channels: bool = False  # the engine's parameter for per-channel scales has the shape (N,) and not (N, 1)


class OnLoad(NamedTuple):
    """Our kernels serve the layer, which is quantized as it loads."""

    scheme: Scheme
    block: Block
    path: str


class Stock(NamedTuple):
    """The engine's answer for a layer."""

    method: Any = None  # None if it has none
    is_unquantized: bool = False
    refusal: Exception | None = None  # it may lack a kernel for the scheme or the GPU, or find that the parts differ
    has_zero_points: bool = False  # its inputs are asymmetric


Decision = Stored | OnLoad | Stock | None
"""None is 16 bits."""


class Rules:
    """What one checkpoint's config and the operator's options say of the model's layers."""

    def __init__(self, dialect: Dialect | None, report: Report) -> None:
        self.dialect, self.report, self.renames = dialect, report, Renames()
        self.set_options(Options())

    def set_options(self, options: Options) -> None:
        self.options, self.policy = options, Policy(options.ignore, options.include)
        self.fuse_inputs, self.report.is_strict = Patterns(options.fuse_inputs), options.strict
        lists = [self.policy.ignore, self.policy.include, self.fuse_inputs]
        if self.dialect is not None:
            lists += [self.dialect.ignore, *(group.targets for group in self.dialect.groups)]
        self.renames.watch(lists)

    def check_options(self, model: str) -> None:
        """Stored layers can become `int8-rotated` and nothing else, so any other request must be for included ones."""
        options = self.options
        with about("the option block"):
            block = self.block
        stored = self.dialect.encodings if self.dialect and not options.include else []
        if not stored or options.scheme == INT8_ROTATED.name:
            return
        cure = f"ask for the scheme {INT8_ROTATED.name}, which re-encodes it, or serve the 16-bit checkpoint"
        if options.scheme not in (None, *(schemes := dict.fromkeys(each.scheme.name for each in stored))):
            found = " and ".join(schemes)
            raise Error(
                f"{model} is already quantized as {found}, not {options.scheme}; drop the scheme option, {cure}"
            )
        if options.block is not None and block not in (encoding.block for encoding in stored):
            raise Error(f"{model} is already quantized as {stored[0].describe()}; drop the block option, {cure}")

    @property
    def scheme(self) -> Scheme:
        """The scheme of the layers that are quantized as they load."""
        return get_scheme(self.options.scheme or (self.dialect.scheme if self.dialect else FP8_BLOCK))

    @property
    def block(self) -> Block:
        """The block of their scales."""
        return weight_block(self.scheme, self.options.block)

    def note(self, *layers: str) -> list[str]:
        """All the names of these layers. The patterns that pick any of them count as used."""
        names = self.renames.aliases(*layers)
        self.report.tried(names, self.policy.ignore, self.policy.include, self.fuse_inputs)
        return names

    def linear(
        self, prefix: str, parts: Sequence[str], ask: Callable[[], Stock], scale_name: Callable[[Encoding], str]
    ) -> Decision:
        """`parts` are the checkpoint's layers that the engine fuses into this one, and `ask` asks the engine."""
        names, dialect = [self.renames.aliases(prefix, part) for part in parts], self.dialect
        if dialect is None:
            return self._on_load(parts, names)
        if any(self.policy.ignore.picks(*each) for each in names):
            return None
        groups = [dialect.group_of(*each) for each in names]
        encodings, stock = {group.encoding if group else None for group in groups}, ask()
        if not all(
            group.encoding if group else dialect.ignores(*each) for group, each in zip(groups, names, strict=True)
        ):
            if stock.refusal is not None:
                raise stock.refusal
            unreadable = next((group.unreadable for group in groups if group and group.unreadable), None)
            if stock.method is not None and not stock.is_unquantized:
                self.report.hand_over_linear(stock.method, unreadable or "the config gives them no scheme that we know")
                return stock
            if unreadable and not stock.is_unquantized:
                engine = self.report.engine
                raise Error(
                    f"neither fp8linear nor {engine} can read {unreadable} in this config; try it without the flag"
                )
        if encodings == {None} and all(self.policy.include.picks(*each) for each in names):
            return self._on_load(parts, names)
        encoding = encodings.pop()
        if stock.is_unquantized or encoding is None or encodings:
            return None
        stored = self.stored(encoding, scale_name(encoding))
        if stock.method is not None and _is_untimed_weight_only(stored):
            reason = 'ours for 16-bit inputs have not been timed on this GPU; "path": "weight-only" chooses them anyway'
            self.report.hand_over_linear(stock.method, reason)
            return stock
        return stored._replace(fine_inputs=stock.has_zero_points)

    def experts(
        self, prefix: str, names: Sequence[str], count: int, is_gated: bool
    ) -> Encoding | OnLoad | Stock | None:
        """As `linear`, before the engine's limits are known. `names` are all those of one expert's projections."""
        dialect = self.dialect
        if self.policy.ignore.picks(*names, prefix) or (dialect is not None and dialect.ignores(*names)):
            return None
        if dialect is None:
            is_left = self.policy.why_left(*(name for name in names if ".0." in name))
            return None if is_left else OnLoad(self.scheme, self.block, self.options.path)
        encoding = dialect.encoding_of(*names)
        if encoding is None:
            return Stock()
        for family in _PROJECTIONS if len(dialect.encodings) > 1 else ():
            matrices = (f"{prefix}.{expert}.{part}" for expert in range(count) for part in family[not is_gated :])
            if len({dialect.encoding_of(*self.renames.aliases(name)) for name in matrices}) > 1:
                self.report.leave_experts("the config gives one layer's experts several schemes")
                return None
        return encoding

    def stored(self, encoding: Encoding, scale_name: str) -> Stored:
        is_as_asked = encoding.scheme == INT8_ROTATED and (self.options.block is None or encoding.block == self.block)
        if self.options.scheme == INT8_ROTATED.name and not is_as_asked:
            return Stored(encoding, self.options.path, scale_name, self.block)
        return Stored(encoding, self._path_for(encoding), scale_name)

    def objection_to_experts(self, source: Stored | OnLoad, device: torch.device, engine_has_method: bool) -> str:
        """Why our kernels should not serve a layer of experts on this GPU, or nothing."""
        if isinstance(source, OnLoad):
            scheme, block = source.scheme, source.block
        elif source.reencoded:
            scheme, block, engine_has_method = INT8_ROTATED, source.reencoded, False
        else:
            scheme, block = source.encoding.scheme, _experts_block(source.encoding)
        is_untimed = engine_has_method and self.options.experts == "auto" and not is_timed(device)
        if is_untimed and not select_path(scheme, device=device, path=self.options.path).forced:
            return 'ours have not been timed on this GPU; "experts": "fp8linear" chooses them anyway'
        chosen = select_path(scheme, device=device, path=source.path, experts=block)
        if not chosen.has_kernels:  # plain PyTorch reads the routing on the host, so that no CUDA graph can hold it
            return f"this GPU has no kernels of ours for {scheme.name} experts ({chosen.reason})"
        return ""

    def _on_load(self, parts: Sequence[str], names: list[list[str]]) -> OnLoad | None:
        left = {bool(self.policy.why_left(*each)) for each in names}
        if len(left) > 1:
            raise Error(
                f"{self.report.engine} fuses {', '.join(part.rpartition('.')[2] for part in parts)} into this layer, "
                "and they are not quantized alike; pick all of them or none"
            )
        scheme = self.policy.scheme_for(self.scheme, *names[0])
        if scheme is None:
            return None
        block = self.block if scheme == self.scheme else CHANNEL  # a head that is a plain linear layer
        return OnLoad(scheme, block, self.options.path)

    def _path_for(self, encoding: Encoding) -> str:
        """The `path` option, but that a W8A16 checkpoint keeps its 16-bit inputs unless some other path is forced."""
        if not encoding.weight_only or self.options.path != "auto":
            return self.options.path
        self.report.wants_16_bit_inputs = True
        return PREFER_WEIGHT_ONLY


def _is_untimed_weight_only(source: Stored) -> bool:
    device = torch.get_default_device()
    if source.path != PREFER_WEIGHT_ONLY or (capability := capability_of(device)) is None or is_timed(device):
        return False
    return not select_path(source.encoding.scheme, capability=capability, path=source.path).forced


def _experts_block(encoding: Encoding) -> Block:
    return (WHOLE, WHOLE) if encoding.granularity == "tensor" else encoding.block
