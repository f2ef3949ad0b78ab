"""The two cost models behind one interface, which needs no GPU."""

import math
from abc import ABC, abstractmethod
from dataclasses import astuple
from types import ModuleType
from typing import Any

from fp8linear.kernels.mma import configs as mma_configs
from fp8linear.kernels.mma import cost as mma_cost
from fp8linear.kernels.mma.heuristics import planner_for
from fp8linear.kernels.sm90 import configs as sm90_configs
from fp8linear.kernels.sm90 import cost as sm90_cost
from fp8linear.kernels.sm90 import heuristics as sm90_heuristics
from fp8linear.quant.schemes import BLOCK_K, ceil_div

from .problems import Problem


class Model(ABC):
    """A cost model for one kind of operands on one chip, made from their description in a file of timings."""

    cost: ModuleType  # has `Constants` and `SHIPPED`
    config_classes: ModuleType

    def __init__(self, description: dict[str, Any]) -> None:
        self.description = description
        names = (name.split() for name in description["configs"])
        self.configs = [getattr(self.config_classes, kind)(*map(int, fields)) for kind, *fields in names]
        self.operands = self.config_classes.Operands(**description["operands"])

    @abstractmethod
    def estimate(self, config: Any, problem: Problem, constants: Any) -> float:
        """In the model's own unit; infinite for a config that the heuristics rule out."""

    @abstractmethod
    def choice(self, problem: Problem, constants: Any) -> Any:
        """The config that a layer would run, which is the best of its shortlist from the sweep's configs."""


class Sm90Model(Model):
    cost, config_classes = sm90_cost, sm90_configs

    def _layer(self, problem: Problem, constants: Any) -> sm90_heuristics.Layer:
        k_blocks, sms = ceil_div(problem.k, BLOCK_K), self.description["sms"]
        card = sm90_cost.Card(*self.description.get("card", sm90_cost.H100))
        return sm90_heuristics.Layer(problem.n, k_blocks, sms, operands=self.operands, constants=constants, card=card)

    def estimate(self, config: Any, problem: Problem, constants: Any) -> float:
        return sm90_heuristics.estimate(config, problem.m, self._layer(problem, constants))

    def choice(self, problem: Problem, constants: Any) -> Any:
        return sm90_heuristics.config_for(problem.m, self._layer(problem, constants), tuple(self.configs))


class MmaModel(Model):
    cost, config_classes = mma_cost, mma_configs

    def _layer(self, problem: Problem) -> tuple[mma_configs.Chip, mma_configs.Operands, int, int]:
        return mma_configs.Chip(**self.description["chip"]), self.operands, problem.n, ceil_div(problem.k, BLOCK_K)

    def estimate(self, config: Any, problem: Problem, constants: Any) -> float:
        chip, _, n, k_blocks = self._layer(problem)
        if config not in mma_configs.splits_of(config.kernel, chip, n, k_blocks, problem.m):
            return math.inf
        return mma_cost.clocks(*self._layer(problem), config, problem.m, constants)

    def choice(self, problem: Problem, constants: Any) -> Any:
        return planner_for(*self._layer(problem), False, constants).plan(problem.m)


MODELS: dict[str, type[Model]] = {"sm90": Sm90Model, "mma": MmaModel}


def name_of(config: Any) -> str:
    """A config's class and fields, such as `Prefill 2 128 2 1`."""
    return " ".join([type(config).__name__, *(str(int(value)) for value in astuple(config))])
