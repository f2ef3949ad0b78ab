"""Pairing each 8-bit tensor of a checkpoint with its scales, and reading the two as a `Quantized`."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import torch

from ...errors import Error, about
from ...policy import Patterns, patterns
from ...quant.quantized import Quantized, concatenate
from ...quant.schemes import CHANNEL, FP8_BLOCK
from ..architecture import families, roles
from ..dialects import ACTIVATION_SCALE_NAMES, CODE_DTYPES, SCALE_NAMES, Dialect, Encoding, UnreadableError, is_guarded
from ..folder.shards import StoredTensor

_UNUSED = (*ACTIVATION_SCALE_NAMES, "input_scale_ub", "weight_zero_point", "input_zero_point")
_ONE_SCALE = Encoding(FP8_BLOCK, "tensor", None, "weight_scale")
_STRICTEST: dict[patterns.Syntax, patterns.Syntax] = {
    patterns.prefix_or_suffix: patterns.exact,  # transformers, and vLLM
    patterns.substring_or_glob: patterns.glob,  # vLLM, and ModelOpt
}
"""Where two libraries read one list differently, only a match under the stricter rule contradicts a stored type."""
_MISMATCH = "the config and the weights disagree, so restore the files that the model was published with"


@dataclass(frozen=True)
class StoredWeight:
    """An 8-bit matrix, or a stack of them with one for each expert."""

    codes: StoredTensor
    scales: StoredTensor
    encoding: Encoding
    transposed: bool = False  # a stack of K×N matrices, as far as the shape of the scales tells
    chunks: int = 1  # equal runs of rows, each of which starts a grid of scales of its own
    parts: tuple[int, ...] = ()  # if each chunk has a share of Q, K and V, and `read` is to gather them: their rows

    def read(self, expert: int | None = None, transpose: bool = False) -> Quantized:
        """The matrix, or one expert's, in the orientation in which it is stored, unless `transpose`."""
        codes = self.codes.read(expert)
        scales = self.scales.read(expert if self._scales_are_stacked else None)
        with about(self.codes.name):
            if self.encoding.granularity == "tensor":  # its scale goes to the rows of the result
                weight, transpose = self.encoding.decode(codes.T if transpose else codes, scales), False
            elif self.transposed:
                weight, transpose = self.encoding.decode(codes.T, scales.T), not transpose
            elif self.chunks > 1:
                weight = concatenate([*map(self.encoding.decode, codes.chunk(self.chunks), scales.chunk(self.chunks))])
            else:
                weight = self.encoding.decode(codes, scales)
            weight.check_finite()
        if self.parts:
            ends = list(accumulate((rows // self.chunks for rows in self.parts), initial=0))
            firsts = range(0, len(codes), ends[-1])
            weight = concatenate([weight.rows(first + a, first + b) for a, b in pairwise(ends) for first in firsts])
        return weight.T if transpose else weight

    def read_for_layer(self, expert: int | None = None, transpose: bool = False) -> Quantized:
        """As `read`. A checkpoint that was made for 16-bit inputs gets K blocks, so that its inputs get them too."""
        weight = self.read(expert, transpose)
        return weight.per_k_block() if self.encoding.weight_only and weight.block == CHANNEL else weight

    def check(self) -> None:
        shape, scale_shape = self.codes.shape, self.scales.shape
        if len(shape) == 3:
            shape, scale_shape = shape[1:], scale_shape[self._scales_are_stacked :]
        if self.transposed:
            shape, scale_shape = shape[::-1], scale_shape[::-1]
        if self.chunks > 1:
            shape, scale_shape = ((sides[0] // self.chunks, *sides[1:]) for sides in (shape, scale_shape))
        self.encoding.check(self.codes.dtype, shape, self.scales.dtype, scale_shape)

    @property
    def _scales_are_stacked(self) -> bool:
        return len(self.codes.shape) == 3 and self.scales.shape[:1] == self.codes.shape[:1]


class Pairing:
    """Finds the 8-bit weights among a checkpoint's tensors. The stored types decide, and the config must agree."""

    def __init__(self, tensors: Mapping[str, StoredTensor], dialect: Dialect | None, config: Mapping[str, Any]) -> None:
        self._tensors = tensors
        self._qkv_chunks = families.qkv_chunks(config)
        self._dialect = dialect
        if dialect is not None:
            # An entry that is the full name of an unquantized layer means that layer, not others that end alike.
            plain = {roles.layer_name(name) for name, tensor in tensors.items() if tensor.dtype not in CODE_DTYPES}
            entries = (entry for entry in dialect.ignore if entry not in plain)
            syntax = _STRICTEST.get(dialect.ignore.syntax, dialect.ignore.syntax)
            self._dialect = replace(dialect, ignore=Patterns(entries, syntax))

    def weight(self, tensor: StoredTensor) -> StoredWeight | None:
        """The weight whose codes are `tensor`, if there is one."""
        scales = next(self._beside(tensor.name, SCALE_NAMES), None)
        if is_guarded(tensor.dtype, tensor.shape) and (scales is None or len(scales.shape) == len(tensor.shape) - 1):
            tensor = replace(tensor, shape=tensor.shape[:-1])
        if len(tensor.shape) not in (2, 3):
            return None
        if tensor.dtype in CODE_DTYPES and (scales or tensor.dtype != torch.int8 or tensor.name.endswith(".weight")):
            return self._pair(tensor, scales)
        if scales is not None and self._dialect is not None:
            raise Error(f"it has scales but is stored as {tensor.dtype}, not as 8-bit codes; {_MISMATCH}")
        return None

    def companions(self, weight: StoredWeight) -> list[str]:
        """The names of a weight's scales, used or not."""
        return [tensor.name for tensor in self._beside(weight.codes.name, SCALE_NAMES + _UNUSED)]

    def _beside(self, weight: str, suffixes: tuple[str, ...]) -> Iterator[StoredTensor]:
        for owner in roles.owner_names(weight):
            for suffix in suffixes:
                # ModelOpt keeps the `weight_` that most writers drop after a name like `gate_up_proj`. Zaya has a dot.
                for name in (roles.companion_name(owner, suffix), f"{owner}_{suffix}", f"{owner}.{suffix}"):
                    if name in self._tensors:
                        yield self._tensors[name]

    def _pair(self, codes: StoredTensor, scales: StoredTensor | None) -> StoredWeight:
        layer, dialect = roles.layer_name(codes.name), self._dialect
        if dialect is None:
            raise Error(
                f"it is stored as {codes.dtype}, but no config has a quantization_config that says how; "
                "start from the 16-bit model, or restore the config that these weights were published with"
            )
        if scales is not None and roles.is_table(codes.name) and scales.shape in _ONE_SCALE.scale_shapes(1, 1):
            return _first_fit([StoredWeight(codes, scales, _ONE_SCALE)])  # a config describes linear layers only
        for pattern in dialect.ignore.matching(layer):
            raise Error(f"it is stored in 8 bits, but the config ignores {pattern!r}; correct the ignore list")
        expected = dialect.encoding_of(layer) or dialect.encoding
        if scales is None:
            if f"{layer}.scale" in self._tensors:
                raise UnreadableError("DeepSeek-V4's layout (`.scale` tensors)")
            raise Error(
                f"its scales, {roles.companion_name(codes.name, expected.scale_name)}, are missing; {_MISMATCH}"
            )
        expected.check_scale_name(scales.name)
        if dialect.method == "fbgemm_fp8" and len(codes.shape) == 3:
            # Its writer stacks K×N experts, and lays each expert's N scales out as a row or as a column.
            row = (codes.shape[0], 1, codes.shape[2])
            scales = replace(scales, shape=row) if sorted(scales.shape) == sorted(row) else scales
            return _first_fit([StoredWeight(codes, scales, expected, transposed=True)])
        # Targets may be class names, which headers do not show, so any group's encoding that fits the tensors will do.
        others = (other for other in dialect.encodings if other.scheme.rotated == expected.scheme.rotated)
        choices = [StoredWeight(codes, scales, encoding) for encoding in (expected, *others)]
        if len(codes.shape) == len(scales.shape) == 3:
            choices += [replace(choice, transposed=True) for choice in choices]
        chunks = self._qkv_chunks if layer.endswith("qkv_proj") and len(scales.shape) == 2 else None
        if chunks and not (codes.shape[0] % chunks or scales.shape[0] % chunks):
            choices.insert(0, replace(choices[0], chunks=chunks))
        return _first_fit(choices)


def _first_fit(choices: list[StoredWeight]) -> StoredWeight:
    for choice in choices:
        with suppress(Error):
            choice.check()
            return choice
    with about(choices[0].scales.name):
        choices[0].check()
    return choices[0]
