"""Turns the planner's choice into launches."""

import struct
from functools import lru_cache
from typing import NamedTuple

import torch

from ...cuda import driver
from ...cuda.compiler import Source
from ...quant.quantized import Quantized
from ...quant.schemes import BLOCK_K, MXFP8, ceil_div, round_up
from ..launch import NO_MAP, PlannedGemm
from ..problem import Layout, Norm, Signature
from ..quantizer import C_TYPES, TOKENS_FORMAT, Quantizer, is_aligned, norm_arguments, readable
from . import heuristics, weight_scales
from .configs import Config, Decode, Operands

TARGET = "sm_90a"

_PROBLEM = struct.Struct(f"128s{TOKENS_FORMAT}PqqPPPP6i16x")  # csrc/sm90/problem.cuh
_PREFETCH_BYTES = 4.5e6  # what DRAM delivers between one kernel's last load and the next one's first
_BAND_TOKENS = 4096


class _Step(NamedTuple):
    """All that a call needs for one number of tokens."""

    weight_slice: int
    schedule: tuple[int, int]  # Problem's prefetch_groups and band
    launch: driver.Launch
    quantize: driver.Launch | None
    prefetch_bytes: tuple[int, int]  # of codes and of scales, by the kernel that quantizes
    boxes: tuple[int, int] | None  # rows of a box of tokens, and columns of a box of output (0: there are none)


def source_of(config: Config, layout: Layout, signature: Signature) -> Source:
    """The kernel for `config`. N and K are arguments, so layers of all shapes share it."""
    code = layout.scheme.code_dtype
    source = signature.input if isinstance(config, Decode) and not signature.fused else code
    defines: dict[str, int | str] = {
        "INPUT": C_TYPES[source],
        "CODE": C_TYPES[code],
        "OUTPUT": C_TYPES[signature.output],
        "BIAS": C_TYPES[signature.bias],
        "ACCUMULATE": signature.accumulate,
        "ROTATED": layout.scheme.rotated and source != code,
        "SCALE_ROWS": weight_scales.rows_of(layout),
        "FACTORS": layout.scheme == MXFP8,
        **config.defines(),
    }
    if isinstance(config, Decode):
        defines["ALIGNED"] = source == code or is_aligned(layout.k, layout.offset)
    else:
        defines["BATCH"] = config.batch(_operands(layout, signature))
        defines["PAIRS"] = layout.n % 2 == 0
        if not _stores_by_tma(layout, signature):
            defines["BOX_COLUMNS"] = 0
    return Source.of(config.kernel, TARGET, defines)


def _operands(layout: Layout, signature: Signature) -> Operands:
    scheme, quantized = layout.scheme, signature.input.itemsize == 1 or signature.fused is not None
    return Operands(scheme.code_dtype == torch.int8, weight_scales.rows_of(layout) == 1, scheme.rotated, quantized)


def _stores_by_tma(layout: Layout, signature: Signature) -> bool:
    return signature.output.itemsize == 2 and layout.n % 8 == 0


@lru_cache(maxsize=4096)
def _prefill_maps(index: int, tokens: tuple[int, ...], out: int, n: int, boxes: tuple[int, int]) -> bytes:
    """The maps of whole tiles of tokens, of the last tile, and of the output."""
    address, stride, m, width = tokens
    rows, columns = boxes
    maps = [
        driver.tensor_map(index, address, 1, m, width, stride, min(m, tall), BLOCK_K)
        for tall in (rows, m % rows or rows)
    ]
    return b"".join([*maps, driver.tensor_map(index, out, 2, m, n, 2 * n, 16, columns) if columns else NO_MAP])


class Sm90Gemm(PlannedGemm[_Step]):
    def __init__(self, layout: Layout, signature: Signature, index: int, config: Config | None = None) -> None:
        """`config` overrides the planner, for tests and tuning."""
        super().__init__(layout, signature, index)
        self._forced = config
        self._scale_stride = weight_scales.stride(layout.n, weight_scales.rows_of(layout))
        source = torch.bfloat16 if self._takes_codes else signature.input
        code, rotated = layout.scheme.code_dtype, layout.scheme.rotated
        self._quantizer = Quantizer(
            TARGET, source, code, layout.k, layout.offset, index, rotated, fused=signature.fused
        )
        sms = torch.cuda.get_device_properties(index).multi_processor_count
        self._layer = heuristics.Layer(
            layout.n, self._k_blocks, sms, layout.batch_invariant, _operands(layout, signature)
        )

    def sources(self) -> list[Source]:
        configs = [self._forced] if self._forced else heuristics.configs_for(self._layer)
        sources = [source_of(config, self._layout, self._signature) for config in configs]
        return sources + ([] if self._takes_codes else [self._quantizer.source])

    def linear(
        self, x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        m = out.numel() // self._n
        step = self._steps.get(m) or self._step(m)
        x, stride = readable(x, self._k, self._aligned)
        if step.quantize is None:
            tokens = x.data_ptr(), stride, m, self._k, self._offset, 0, 0, 0
            self._multiply(step, tokens, (codes.data_ptr(), scales.data_ptr()), bias, out)
        else:
            self._quantize_and_multiply(step, (x.data_ptr(), stride, m), b"", codes, scales, bias, out)

    def linear_fused(
        self,
        x: torch.Tensor,
        norm: Norm | None,
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        m = out.numel() // self._n
        step, more = self._steps.get(m) or self._step(m), norm_arguments(norm) if norm else b""
        self._quantize_and_multiply(step, (x.data_ptr(), x.shape[-1], m), more, codes, scales, bias, out)

    def _quantize_and_multiply(
        self,
        step: _Step,
        x: tuple[int, int, int],
        more: bytes,
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        """`x` is the tokens' address, stride and number; `more` follows the quantizer's arguments."""
        assert step.quantize
        m, weights = x[2], (codes.data_ptr(), scales.data_ptr())
        width, height = self._k_blocks * BLOCK_K, (m + 3) // 4 * 4
        scratch = codes.new_empty(height * (width + 4 * self._k_blocks))
        x_codes = scratch.data_ptr()
        x_scales = x_codes + m * width
        prefetch = weights[0], step.prefetch_bytes[0], weights[1], step.prefetch_bytes[1]
        step.quantize(self._quantizer.arguments(*x, x_codes, x_scales, *prefetch, scale_stride=height) + more)
        self._multiply(step, (x_codes, width, m, width, 0, x_scales, 1, height), weights, bias, out)

    def linear_quantized(
        self, x: Quantized, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        x = x.per_row()
        m, x_codes = x.shape[0], x.codes.view(torch.uint8)
        step = self._steps.get(m) or self._step(m)
        stride, across = x_codes.stride()
        if self._offset or across != 1 or stride < self._k or (self._k | stride | x_codes.data_ptr()) % 16:
            stride = round_up(self._offset + self._k, 16)
            x_codes = x_codes.new_zeros((m, stride))
            x_codes[:, self._offset : self._offset + self._k] = x.codes.view(torch.uint8)
        x_scales = x.scales
        if step.boxes and (x_scales.stride(0) != 1 or x_scales.stride(1) % 4 or x_scales.data_ptr() % 16):
            x_scales = x_scales.new_empty((self._k_blocks, round_up(m, 4)))[:, :m].T.copy_(x_scales)
        tokens = (x_codes.data_ptr(), stride, m, x_codes.shape[1], 0, x_scales.data_ptr(), *x_scales.stride())
        aligned = out.clone() if out.data_ptr() % 16 else out
        self._multiply(step, tokens, (codes.data_ptr(), scales.data_ptr()), bias, aligned)
        if aligned is not out:
            out.copy_(aligned)

    def _multiply(
        self,
        step: _Step,
        tokens: tuple[int, ...],
        weights: tuple[int, int],
        bias: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        """`tokens` is a struct Tokens, then the address and the two strides of their scales."""
        n, index, out_address = self._n, self._index, out.data_ptr()
        if bias is not None:
            bias = bias.contiguous()
        arguments = _PROBLEM.pack(
            self._tail_map(weights[0], step.weight_slice),
            *tokens,
            *weights,
            0 if bias is None else bias.data_ptr(),
            out_address,
            n,
            self._k_blocks,
            self._whole,
            *step.schedule,
            self._scale_stride,
        )
        if step.boxes:
            arguments += _prefill_maps(index, tokens[:4], out_address, n, step.boxes)
        step.launch(arguments)

    def _plan(self, m: int) -> _Step:
        config = self._forced or heuristics.config_for(m, self._layer)
        (kernel,) = driver.load([source_of(config, self._layout, self._signature)], self._index)
        tile_m, tile_n = config.tile
        head = round(_PREFETCH_BYTES / (self._n * BLOCK_K))  # K blocks that the first kernel to start prefetches
        boxes = None
        if isinstance(config, Decode):
            grid, band = (ceil_div(self._n, tile_n) * config.splits, ceil_div(m, tile_m)), 1
        else:
            clusters = config.clusters(m, self._n)
            if config.splits == 1:
                clusters = min(clusters, kernel.resident_clusters(config.threads, config.shared, config.cluster))
            grid, band = (clusters * config.cluster, 1), _BAND_TOKENS // tile_m
            boxes = tile_m, config.box_columns * _stores_by_tma(self._layout, self._signature)
        apart = self._signature.fused or (boxes and not self._takes_codes)
        quantize = self._quantizer.launch_for(m) if apart else None
        launch = driver.Launch(kernel, grid, config.threads, config.shared, config.cluster)
        # A block of the prefill kernel fills an SM, so it starts too late to prefetch; the quantizer does, if any.
        schedule = 0 if quantize and boxes else ceil_div(head, config.splits), band
        head = min(head, self._whole) if boxes and m <= 512 else 0  # more tokens keep DRAM busy by themselves
        prefetch = head * self._n * BLOCK_K, 4 * head * self._scale_stride
        return _Step(config.weight_slice, schedule, launch, quantize, prefetch, boxes)
