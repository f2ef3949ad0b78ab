"""Served weights for an engine that neither gives a layer memory as it loads, nor keeps its addresses in an update.

A layer gets fresh parameters of the declared shapes when its first tensor arrives, and is packed when its last one
does. So only the layers that are on their way take more memory. An update is then copied over the packed tensors, which
captured graphs go on reading, and the pieces that it leaves out keep their values.
"""

from abc import abstractmethod
from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import Error
from ..kernels.layout import parse_layout
from ..kernels.moe.problem import Projection, Which
from ..ops.packed import unpack
from ..ops.packed_experts import backend_of
from ..paths import PATHS
from ..quant.quantized import Quantized
from .experts import ServedExperts
from .life import ServedWeight
from .linear import ServedLinear
from .report import listed


class Staged(ServedWeight):
    """The layer keeps its `Parameter` objects, which model code holds on to during a load. Only their data changes."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.held: dict[str, Tensor] = {}  # the packed tensors, by their parameters' names
        self._declared_as: dict[str, Tensor] = {}  # without values, for a layer that is packed as soon as it is whole

    @abstractmethod
    def _merge(self, codes: str, new: tuple[Tensor, Tensor], old: tuple[Tensor, Tensor], kept: Tensor) -> Iterable[Any]:
        """Packed codes and scales, with the `old` values for each piece that is `kept`."""

    def placeholder(self, name: str, like: Tensor) -> Tensor:
        """What a parameter holds until its first tensor arrives. It takes no memory, and cannot be written to."""
        self._declared_as[name] = like
        return torch.zeros((), dtype=like.dtype).expand(like.shape)

    def finish(self) -> None:
        """It also notices bytes that were written past the loaders, in a layout that cannot have been ours."""
        if self.key and not self.is_open and not self.refusal and not torch.equal(self._seal, self._fingerprint()):
            with self._refusing():
                raise Error(f"{self.name}: its packed weight was overwritten; update it through load_weights")
        super().finish()

    def _serve(self, key: str) -> None:
        self._seal = self._fingerprint()
        super()._serve(key)

    def _fingerprint(self) -> Tensor:
        rows = (tensor.reshape(-1).view(torch.uint8) for tensor in self.held.values())
        return torch.cat([row[:: len(row) // 1021 + 1] for row in rows]).cpu()

    def _admits(self) -> bool:
        if self._declared_as and not any(self._arrived.values()) and (not self.key or self.roster.has_started):
            device = getattr(self.layer, self.code_names[0]).device
            for name, like in self._declared_as.items():
                getattr(self.layer, name).data = torch.zeros_like(like, device=device)
        return super()._admits()

    def _note(self, name: str, pieces: Iterable[Hashable], param: Tensor, tensor: Tensor) -> None:
        super()._note(name, pieces, param, tensor)
        if self._declared_as and all(len(self._arrived[each]) >= count for each, count in self._counts.items()):
            self.finish()

    @cached_property
    def _counts(self) -> dict[str, int]:
        return {name: len(pieces) for name, pieces in self._pieces().items()}

    def _check_complete(self) -> None:
        """After a failed update no old value can be trusted."""
        if not self.key or self.refusal:
            self._admits()  # for a layer that has had no tensor, and so has no memory
            return super()._check_complete()
        halves = [
            self._label(name, piece)
            for codes in self.code_names
            for name in self._pieces()
            if name.startswith(codes)
            for piece in (self._arrived[codes] | self._arrived[self._scales_of(codes)]) - self._arrived[name]
        ]
        if halves:
            raise Error(f"the update lacks {listed(sorted(halves))}; send each weight together with its scales")

    def _pack(self) -> tuple[str, dict[str, Tensor]]:
        pieces = self._pieces()
        self._declared_as = {name: getattr(self.layer, name).data.to("meta") for name in pieces}
        key, tensors = super()._pack()  # type: ignore[safe-super]
        for codes in self.code_names if key == self.key else ():
            kept = torch.tensor([piece not in self._arrived[codes] for piece in pieces[codes]])
            if kept.any():
                scales = self._scales_of(codes)
                new, old = ((each[codes], each[scales]) for each in (tensors, self.held))
                tensors[codes], tensors[scales] = self._merge(codes, new, old, kept.to(old[0].device))
        return key, tensors

    def _scales_of(self, codes: str) -> str:
        return codes.removesuffix("weight") + self.scale_name

    def _install(self, name: str, tensor: Tensor) -> None:
        if self.held.setdefault(name, tensor) is not tensor:
            self.held[name].copy_(tensor)
        if not hasattr(self.layer, name):
            self.layer.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
        getattr(self.layer, name).data = self.held[name]

    def _abandon_update(self) -> None:
        for name, tensor in self.held.items():
            getattr(self.layer, name).data = tensor


class StagedLinear(Staged, ServedLinear):
    def _release(self) -> None:
        self.layer.weight.data = self.layer.weight.new_empty(0)

    def _merge(self, codes: str, new: tuple[Tensor, Tensor], old: tuple[Tensor, Tensor], kept: Tensor) -> Iterable[Any]:
        layout, widths = parse_layout(self.key), [rows for rows in self.shard.widths.values() if rows]
        rows = kept.repeat_interleave(torch.tensor(widths, device=kept.device))
        weight = _where(rows, rows[:: layout.block[0]], unpack(*old, layout), unpack(*new, layout))
        return PATHS[layout.path].pack(replace(weight, margins=(0, 0)))


class StagedExperts(Staged, ServedExperts):
    def _merge(self, codes: str, new: tuple[Tensor, Tensor], old: tuple[Tensor, Tensor], kept: Tensor) -> Iterable[Any]:
        which: Which = "up" if codes == self.code_names[0] else "down"
        backend, parts = backend_of(self.key), kept.view(self.shard.experts, -1)
        before, after = (backend.unpack(which, Projection(*each)) for each in (old, new))
        masks = (parts.repeat_interleave(each.shape[1] // parts.shape[1], 1) for each in (after.codes, after.scales))
        return backend.pack(which, _where(next(masks), next(masks), before, after))[:2]


def _where(code_rows: Tensor, scale_rows: Tensor, old: Quantized, new: Quantized) -> Quantized:
    codes = torch.where(code_rows[..., None], old.codes.view(torch.uint8), new.codes.view(torch.uint8))
    scales = torch.where(scale_rows[..., None], old.scales, new.scales)
    return replace(new, codes=codes.view(new.codes.dtype), scales=scales)
