"""The activations that the kernels can apply between two linear layers. csrc/common/activation.cuh repeats them."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from ..errors import Error

FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu2")


@dataclass(frozen=True)
class Activation:
    """`function(gate) * up`, or `function(gate)` alone in a layer that has no gate.

    The three numbers give the clamped forms, such as gpt-oss's SwiGLU. `gate` is cut off above `limit`, and `up` at
    ±`limit`; `beta` is then added to `up`; and SiLU becomes `gate * sigmoid(alpha * gate)`.
    """

    function: str = "silu"
    limit: float = math.inf
    alpha: float = 1.0
    beta: float = 0.0

    def __post_init__(self) -> None:
        if self.function not in FUNCTIONS:
            raise Error(f"unknown activation {self.function!r}; choose one of {', '.join(FUNCTIONS)}")
        if not self.limit > 0:
            raise Error(f"the activation's limit is {self.limit}; pass a positive number, or leave it out")
        if self.alpha != 1 and self.function != "silu":
            raise Error(f"alpha is {self.alpha}, but {self.function} has none; leave it out, or choose silu")

    @property
    def clamped(self) -> bool:
        return (self.limit, self.alpha, self.beta) != (math.inf, 1, 0)

    @property
    def key(self) -> str:
        """The form that operators take."""
        return f"{self.function}:{self.limit}:{self.alpha}:{self.beta}" if self.clamped else self.function

    def __call__(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        if self.clamped:
            gate = gate.clamp(max=self.limit)
            up = None if up is None else up.clamp(-self.limit, self.limit) + self.beta
        if self.function == "silu":
            result = gate * torch.sigmoid(self.alpha * gate)
        elif self.function == "relu2":
            result = gate.relu().square()
        else:
            result = torch.nn.functional.gelu(gate, approximate="tanh" if self.function == "gelu_tanh" else "none")
        return result if up is None else result * up


@cache
def parse_activation(key: str) -> Activation:
    function, *numbers = key.split(":")
    return Activation(function, *map(float, numbers))
