"""What a fused norm gives to model code in place of its output."""

from typing import Any

from torch import Tensor, nn

from ...errors import Error
from .engine import QuantizedActivation


class Finished(QuantizedActivation):
    """An input whose reader has already run. Model code passes a `QuantizedActivation` on without opening it.

    It has no codes and no scales, so code that did open it would fail, and not compute something else.
    """

    __slots__ = ("_output", "_reader")

    def __init__(self, like: Tensor, reader: nn.Module, output: Tensor) -> None:
        nothing: Any = None
        super().__init__(nothing, nothing, like.dtype, like.shape, nothing)
        self._reader, self._output = reader, output

    def output_of(self, reader: nn.Module) -> Tensor:
        if reader is not self._reader:
            raise Error(
                f"a norm was fused into one layer, but the model gave its output to another {type(reader).__name__}; "
                'set the option "fuse_steps" to false'
            )
        return self._output
