"""Chooses a form of kernel for each number of tokens."""

from dataclasses import dataclass
from functools import cache

from ...schemes import GROUP, ceil_div
from ..base import Layout
from .forms import Decode, Form, Prefill


@dataclass(frozen=True)
class Plan:
    form: Form
    prefetch_groups: int = 0
    quantizer_prefetch_groups: int = 0
    band: int = 8
    flags: int = 0
    deep: bool | None = None


class Planner:
    def __init__(self, layout: Layout, takes_codes: bool, sms: int) -> None:
        tiles, groups = ceil_div(layout.n, 128), ceil_div(layout.offset + layout.k, GROUP)
        splits = max([1] + [s for s in (2, 4) if s * tiles <= sms and s <= groups and not layout.batch_invariant])
        self.forms: list[Form] = [Decode(16, 2, splits, not takes_codes), Prefill(2, 1, 1, 128)]

    def plan(self, m: int) -> Plan:
        return Plan(self.forms[m > 32], 8)


@cache
def planner_for(layout: Layout, takes_codes: bool, sms: int) -> Planner:
    return Planner(layout, takes_codes, sms)
