"""Chooses the few forms that a layer compiles when it loads, and one of them for each number of tokens."""

from functools import cache, partial

from ..shortlist import shortlist
from . import cost
from .configs import Chip, Form, Operands, forms_of


class Planner:
    def __init__(self, chip: Chip, operands: Operands, n: int, groups: int, batch_invariant: bool) -> None:
        """Forms that do not split K all add the groups in the same order, and so give the same bits."""
        self._clocks = partial(cost.clocks, chip, operands, n, groups)
        allowed = [form for form in forms_of(chip, operands) if form.splits == 1 or not batch_invariant]
        self.forms = shortlist(allowed, self._clocks, also=[1])

    def plan(self, m: int) -> Form:
        return min(self.forms, key=lambda form: self._clocks(form, m))


planner_for = cache(Planner)
