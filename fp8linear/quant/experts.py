"""The quantized weights of a layer of routed experts, as a checkpoint or a shard of one holds them."""

from dataclasses import dataclass, replace

import torch

from ..errors import Error
from .quantized import Quantized


@dataclass(frozen=True, eq=False)
class ExpertWeights:
    """`up` is E×2I×H with the gate's rows first, or E×I×H in a layer without a gate. `down` is E×H×I."""

    up: Quantized
    down: Quantized
    interleaved: bool = False  # instead the rows of the gate and of the up projection alternate, as in gpt-oss

    def __post_init__(self) -> None:
        up, down = self.up, self.down
        inner, hidden = down.grid.inputs, down.grid.n
        if len(up) != len(down) or up.grid.k != hidden or up.grid.n not in (inner, 2 * inner):
            raise Error(
                f"the experts' weights have shapes {tuple(up.codes.shape)} and {tuple(down.codes.shape)}; "
                "pass E×2I×H (E×I×H without a gate) and E×H×I"
            )
        if up.scheme != down.scheme:
            raise Error(f"the experts' projections are {up.scheme.name} and {down.scheme.name}; quantize them alike")
        if up.device != down.device:
            raise Error(f"the experts' projections are on {up.device} and {down.device}; move one")
        if up.offset or any(up.margins) or down.row_offset:
            raise Error("the experts are cut along their hidden size; shard them along their inner size only")

    def to(self, device: torch.device | str) -> "ExpertWeights":
        return replace(self, up=self.up.to(device), down=self.down.to(device))
