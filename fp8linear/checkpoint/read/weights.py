"""Pairing each 8-bit tensor of a checkpoint with its scales, and reading the two as a `Quantized`."""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import torch

from ...errors import Error, about
from ...policy import Patterns, patterns
from ...quant.quantized import Quantized, concatenate, scale_values
from ...quant.schemes import FP8_BLOCK
from ..architecture import families, roles
from ..dialects import CODE_DTYPES, SCALE_NAMES, Dialect, Encoding, UnreadableError, is_guarded, unguarded
from ..folder.shards import StoredTensor
from .companions import Companion, Companions, Meaning, check_zero_point

_COMPANION = re.compile(r"(?:[._]q?scale|_zero_point|_amax|[._]bias)\w*$")  # a matrix that is no weight
_ONE_SCALE = Encoding(FP8_BLOCK, "tensor", None, "weight_scale")
_STRICTEST: dict[patterns.Syntax, patterns.Syntax] = {
    patterns.prefix_or_suffix: patterns.exact,  # transformers, and vLLM
    patterns.substring_or_glob: patterns.glob,  # vLLM, and ModelOpt
}
"""Where two libraries read one list differently, only a match under the stricter rule contradicts a stored type."""
_MISMATCH = "the config and the weights disagree, so restore the files that the model was published with"


@dataclass(frozen=True)
class _HeldTensor:
    """A tensor in memory that is read like one in a file."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    values: torch.Tensor

    def read(self, index: int | None = None) -> torch.Tensor:
        values = self.values.reshape(self.shape)
        return values if index is None else values[index]


@dataclass(frozen=True)
class StoredWeight:
    """An 8-bit matrix, or a stack of them with one for each expert."""

    codes: StoredTensor
    scales: StoredTensor
    encoding: Encoding
    transposed: bool = False  # a stack of K×N matrices, as far as the shape of the scales tells
    chunks: int = 1  # equal runs of rows, each of which starts a grid of scales of its own
    parts: tuple[int, ...] = ()  # if each chunk has a share of Q, K and V, and `read` is to gather them: their rows

    @property
    def experts(self) -> list[int | None]:
        """What `read` takes."""
        return [*range(self.codes.shape[0])] if len(self.codes.shape) == 3 else [None]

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
        matrices = (name for name, tensor in tensors.items() if tensor.shape[1:] and not _COMPANION.search(name))
        companions = Companions(name for name in matrices if dialect or tensors[name].dtype in CODE_DTYPES)
        self.beside: dict[str, dict[str, Companion]] = defaultdict(dict)  # by the weight's name, and then their own
        for name in tensors:
            if companion := companions.find(name):
                for weight in companion.weights:
                    self.beside[weight][name] = companion

    def weight(self, tensor: StoredTensor) -> StoredWeight | None:
        """The weight whose codes are `tensor`, if there is one."""
        beside = self.beside.get(tensor.name, {})
        found = sorted((SCALE_NAMES.index(c.leaf), name) for name, c in beside.items() if c.meaning is Meaning.SCALES)
        scales = self._tensors[found[0][1]] if found else None
        if is_guarded(tensor.dtype, tensor.shape) and (scales is None or len(scales.shape) == len(tensor.shape) - 1):
            tensor = replace(tensor, shape=tensor.shape[:-1])
        if len(tensor.shape) not in (2, 3):
            return None
        if tensor.dtype in CODE_DTYPES and (scales or tensor.dtype != torch.int8 or tensor.name.endswith(".weight")):
            return None if scales is None and _COMPANION.search(tensor.name) else self._pair(tensor, scales)
        if scales is not None and self._dialect is not None:
            raise Error(f"it has scales but is stored as {tensor.dtype}, not as 8-bit codes; {_MISMATCH}")
        return None

    def _pair(self, codes: StoredTensor, scales: StoredTensor | None) -> StoredWeight:
        layer, dialect = roles.layer_name(codes.name), self._dialect
        if dialect is None:
            raise Error(
                f"it is stored as {codes.dtype}, but no config has a quantization_config that says how; "
                "start from the 16-bit model, or restore the config that these weights were published with"
            )
        if scales is None or not _is_table_with_one_scale(codes, scales):
            for pattern in dialect.ignore.matching(layer):
                raise Error(f"it is stored in 8 bits, but the config ignores {pattern!r}; correct the ignore list")
        if scales is not None:
            return pair(dialect, codes, scales, self._qkv_chunks)
        if f"{layer}.scale" in self._tensors:
            raise UnreadableError("DeepSeek-V4's layout (`.scale` tensors)")
        expected = (dialect.encoding_of(layer) or dialect.encoding).scale_name
        raise Error(f"its scales, {roles.companion_name(codes.name, expected)}, are missing; {_MISMATCH}")


def pair(dialect: Dialect, codes: Any, scales: Any, qkv_chunks: int | None = None) -> StoredWeight:
    """The weight that two stored or held tensors make, or an `Error` that says why they make none."""
    if _is_table_with_one_scale(codes, scales):
        return _first_fit([StoredWeight(codes, scales, _ONE_SCALE)])
    layer = roles.layer_name(codes.name)
    expected = dialect.encoding_of(layer) or dialect.encoding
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
    chunks = qkv_chunks if layer.endswith("qkv_proj") and len(scales.shape) == 2 else None
    if chunks and not (codes.shape[0] % chunks or scales.shape[0] % chunks):
        choices.insert(0, replace(choices[0], chunks=chunks))
    return _first_fit(choices)


def dequantize(
    dialect: Dialect, codes: tuple[str, torch.Tensor], scales: tuple[str, torch.Tensor], dtype: torch.dtype
) -> torch.Tensor:
    """The values of a weight whose named codes and scales are in memory, in the orientation in which it is stored."""
    held = [_HeldTensor(name, t.dtype, tuple(t.shape), t) for name, t in ((codes[0], unguarded(codes[1])), scales)]
    with about(codes[0]):
        weight = pair(dialect, held[0], held[1])
    values = codes[1].new_empty(weight.codes.shape, dtype=dtype)
    for expert in weight.experts:
        place = values if expert is None else values[expert]
        # Blocks of one row lie along K, so that is the orientation in which a weight dequantizes.
        (place.T if weight.transposed else place).copy_(weight.read(expert, weight.transposed).dequantize(dtype))
    return values


def check_companion(weight: StoredWeight, tensor: StoredTensor, meaning: Meaning) -> None:
    """Raise for a companion that is harmless only with other values than it has."""
    if meaning is Meaning.ZERO_POINT:
        check_zero_point(tensor.name, tensor.read())
    elif meaning is Meaning.SCALES and tensor.name != weight.scales.name:
        with about(tensor.name):
            if not torch.equal(*(scale_values(each.read()).flatten() for each in (tensor, weight.scales))):
                raise Error(f"these scales differ from {weight.scales.name}, which serves the same weight; {_MISMATCH}")


def _is_table_with_one_scale(codes: StoredTensor, scales: StoredTensor) -> bool:
    """A config describes linear layers only."""
    return roles.is_table(codes.name) and scales.shape in _ONE_SCALE.scale_shapes(1, 1)


def _first_fit(choices: list[StoredWeight]) -> StoredWeight:
    for choice in choices:
        with suppress(Error):
            choice.check()
            return choice
    with about(choices[0].scales.name):
        choices[0].check()
    return choices[0]
