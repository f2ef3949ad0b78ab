"""The kernels' arguments, as ctypes structs with the names of their C++ counterparts, which explain each field.

A test compiles the offset, size and kind of every field here against the C++ struct. A field not given is zero.
"""

from ctypes import Structure, c_char, c_float, c_int32, c_int64, c_uint64, c_void_p, sizeof
from typing import Any

from ..cuda.driver import TensorMap
from ..quant.schemes import BLOCK_K

_Fields = list[tuple[str, Any]]


def _fields(kind: Any, names: str) -> _Fields:
    return [(name, kind) for name in names.split()]


class Tokens(Structure):
    """csrc/common/tokens.cuh."""

    __slots__ = ()  # a misspelt field is then an error
    _fields_ = [("values", c_void_p), ("stride", c_int64), *_fields(c_int32, "rows columns offset")]


class ActivationParameters(Structure):
    """csrc/common/activation.cuh."""

    __slots__ = ()
    _fields_ = _fields(c_float, "limit alpha beta")


class RouterArguments(Structure):
    """`Router` in csrc/moe/routing.cuh."""

    __slots__ = ()
    _fields_ = [
        *_fields(c_void_p, "logits correction is_padding"),
        ("scale", c_float),
        *_fields(c_int32, "sigmoid renormalizes groups kept_groups group_size lane_bits"),
    ]


class Routing(Structure):
    """csrc/moe/routing.cuh."""

    __slots__ = ()
    _fields_ = [
        *_fields(c_void_p, "ids weights expert_map"),
        *_fields(c_int32, "slots top_k experts known_ids wide_ids"),
        ("router", RouterArguments),
    ]


class Sorting(Structure):
    """csrc/moe/routing.cuh."""

    __slots__ = ()
    _fields_ = _fields(c_void_p, "token_tiles groups position_of token_of")


class Experts(Structure):
    """csrc/common/problem.cuh."""

    __slots__ = ()
    _fields_ = [
        ("routing", Routing),
        ("sorting", Sorting),
        *_fields(c_int64, "weight_stride scale_stride"),
        ("out_scales", c_void_p),
        *_fields(c_int32, "out_scale_stride weight_offset gathers"),
        ("activation", ActivationParameters),
    ]


class Norm(Structure):
    """csrc/common/problem.cuh."""

    __slots__ = ()
    _fields_ = [*_fields(c_void_p, "residual gains sum"), *_fields(c_float, "epsilon gain_offset")]


class Problem(Structure):
    """csrc/common/problem.cuh."""

    __slots__ = ()
    _fields_ = [
        ("tokens", Tokens),
        ("token_scales", c_void_p),
        *_fields(c_int64, "token_scale_row_stride token_scale_k_stride"),
        *_fields(c_void_p, "weights weight_scales bias out workspace"),
        *_fields(c_int32, "n k_blocks whole_k_blocks tail_bytes weight_scale_stride"),
        *_fields(c_int32, "token_scale_bits band_bits prefetch_k_blocks"),
        ("experts", Experts),
        ("norm", Norm),
    ]


class SplitK(Structure):
    """csrc/mma/split_k.cuh."""

    __slots__ = ()
    _fields_ = [("tag", c_uint64), ("splits", c_int32)]


class MmaArguments(Structure):
    """csrc/mma/tile.cuh."""

    __slots__ = ()
    _fields_ = [("problem", Problem), ("split_k", SplitK)]


def _maps_and_problem(maps: str, **others: Any) -> _Fields:
    """C++ aligns a tensor map to 64 bytes, and so pads any struct that holds one."""
    padding = c_char * (-sum(map(sizeof, (Problem, *others.values()))) % 64)
    return [*_fields(TensorMap, maps), ("problem", Problem), *others.items(), ("padding", padding)]


class DecodeArguments(Structure):
    """csrc/sm90/decode_tile.cuh."""

    __slots__ = ()
    _fields_ = _maps_and_problem("tail")


class PrefillArguments(Structure):
    """csrc/sm90/prefill_tile.cuh."""

    __slots__ = ()
    _fields_ = _maps_and_problem("tail tokens last_tokens out")


class SwappedArguments(Structure):
    """csrc/sm90/swapped_tile.cuh."""

    __slots__ = ()
    _fields_ = _maps_and_problem("tail tokens last_tokens out", tiles=c_int32, whole_tiles=c_int32)


class Sm100Arguments(Structure):
    """csrc/sm100/tile.cuh."""

    __slots__ = ()
    _fields_ = _maps_and_problem("tokens tail out")


class Span(Structure):
    """csrc/quantize/arguments.cuh."""

    __slots__ = ()
    _fields_ = [("start", c_void_p), ("bytes", c_int64)]


class Quantization(Structure):
    """csrc/quantize/arguments.cuh."""

    __slots__ = ()
    _fields_ = [
        ("tokens", Tokens),
        *_fields(c_void_p, "codes scales"),
        *_fields(Span, "weights weight_scales"),
        *_fields(c_int32, "k_blocks scale_stride"),
    ]


class TokenArguments(Structure):
    """csrc/quantize/tokens.cu."""

    __slots__ = ()
    _fields_ = [("work", Quantization), ("up", c_void_p), ("activation", ActivationParameters)]


class RowArguments(Structure):
    """csrc/quantize/rows.cu."""

    __slots__ = ()
    _fields_ = [
        ("work", Quantization),
        *_fields(c_void_p, "second gains sum normed"),
        *_fields(c_float, "epsilon gain_offset"),
        *_fields(c_int32, "token_warps block_tokens"),
    ]


class MxResult(Structure):
    """csrc/quantize/mx.cu."""

    __slots__ = ()
    _fields_ = [*_fields(c_void_p, "codes scales"), *_fields(c_int32, "lines length")]


class MxArguments(Structure):
    """csrc/quantize/mx.cu."""

    __slots__ = ()
    _fields_ = [("values", c_void_p), ("stride", c_int64), *_fields(MxResult, "rows columns")]


class RouteArguments(Structure):
    """csrc/moe/route.cu."""

    __slots__ = ()
    _fields_ = [("routing", Routing), ("sorting", Sorting), ("ends", c_void_p), *_fields(c_int32, "block_m scatters")]


class ScatterArguments(Structure):
    """csrc/moe/scatter.cu."""

    __slots__ = ()
    _fields_ = [("work", Quantization), ("position_of", c_void_p), ("top_k", c_int32)]


class CombineArguments(Structure):
    """csrc/moe/combine.cu."""

    __slots__ = ()
    _fields_ = [*_fields(c_void_p, "slots position_of weights out"), *_fields(c_int32, "width top_k")]


class Stream(Structure):
    """csrc/small/norm.cuh."""

    __slots__ = ()
    _fields_ = [
        *_fields(c_void_p, "tokens residual gains sum normed"),
        *_fields(c_float, "epsilon gain_offset"),
        *_fields(c_int32, "m k"),
    ]


class SmallArguments(Structure):
    """csrc/small/linear.cu."""

    __slots__ = ()
    _fields_ = [
        ("stream", Stream),
        *_fields(c_void_p, "weight bias out"),
        *_fields(c_int32, "n slice_bits across tiles"),
    ]


MOST_PARTS = 8


class AssignmentArguments(Structure):
    """`Assignment` in csrc/lora/tile.cuh."""

    __slots__ = ()
    _fields_ = [*_fields(c_void_p, "order starts adapters"), *_fields(c_int32, "groups m")]


class ShrinkArguments(Structure):
    """csrc/lora/shrink.cu."""

    __slots__ = ()
    _fields_ = [
        ("assignment", AssignmentArguments),
        ("tokens", c_void_p),
        ("weights", c_void_p * MOST_PARTS),
        ("shrunk", c_void_p),
        *_fields(c_int32, "k rows splits share"),
    ]


class ExpandArguments(Structure):
    """csrc/lora/expand.cu."""

    __slots__ = ()
    _fields_ = [
        ("assignment", AssignmentArguments),
        ("shrunk", c_void_p),
        ("weights", c_void_p * MOST_PARTS),
        ("out", c_void_p),
        *_fields(c_int32 * (MOST_PARTS + 1), "first_columns first_blocks"),
        *_fields(c_int32, "parts splits run"),
    ]


class ScalePlaces(Structure):
    """csrc/common/packed_matrix.cuh."""

    __slots__ = ()
    _fields_ = _fields(c_int32, "stride row_bits shuffled factors")

    @classmethod
    def of(cls, stride: int, rows: int, shuffled: bool = False) -> "ScalePlaces":
        """`rows`, a power of two, share a scale."""
        return cls(stride, rows.bit_length() - 1, shuffled)


class PackedMatrix(Structure):
    """csrc/common/packed_matrix.cuh."""

    __slots__ = ()
    _fields_ = [*_fields(c_int32, "n end whole_k_blocks tail_bytes tail_start"), ("scales", ScalePlaces)]

    @property
    def code_bytes(self) -> int:
        return self.n * (self.whole_k_blocks * BLOCK_K + self.tail_bytes)


class Strided(Structure):
    """csrc/pack/weights.cu."""

    __slots__ = ()
    _fields_ = [("values", c_void_p), *_fields(c_int64, "down across"), *_fields(c_int32, "rows columns")]


class PackArguments(Structure):
    """csrc/pack/weights.cu."""

    __slots__ = ()
    _fields_ = [
        ("matrix", PackedMatrix),
        *_fields(Strided, "codes scales"),
        *_fields(c_void_p, "packed_codes packed_scales"),
        *_fields(c_int32, "scale_words block_rows exponents"),
    ]


class DequantizeArguments(Structure):
    """csrc/dequantize/weights.cu."""

    __slots__ = ()
    _fields_ = [
        ("matrix", PackedMatrix),
        *_fields(c_void_p, "codes scales row_places out"),
        *_fields(c_int64, "code_stride scale_stride out_stride"),
        *_fields(c_int32, "rows columns first_column"),
    ]
