"""Chooses the few forms that a layer compiles when it loads, and one of them for each number of tokens."""

from functools import cache
from typing import NamedTuple

from ..shortlist import shortlist
from . import cost
from .configs import FORMS, Decode, Form, Operands

_MOST_DECODE_TOKENS = 1024
# One more row of tiles can start a wave that is nearly empty, and a form that suits its neighbours then loses a fifth.
_WHOLE_TILES = (24, 48, *range(64, 1024, 64), *range(65, 512, 64), *range(1024, 8192, 128))


class Layer(NamedTuple):
    n: int
    groups: int
    sms: int
    batch_invariant: bool = False
    operands: Operands = Operands()


def _time(form: Form, m: int, layer: Layer) -> float:
    suits = m <= _MOST_DECODE_TOKENS if isinstance(form, Decode) else form.sharers == 1 or m > form.tile[0]
    if not suits:
        return float("inf")
    return cost.microseconds(form, m, layer.n, layer.groups, layer.sms, layer.operands)


@cache
def forms_for(layer: Layer) -> tuple[Form, ...]:
    """Forms that do not split K all add the groups in the same order, and so give the same bits."""
    allowed = [form for form in FORMS if form.splits <= (1 if layer.batch_invariant else layer.groups)]
    return shortlist(allowed, lambda form, m: _time(form, m, layer), _WHOLE_TILES)


def form_for(m: int, layer: Layer) -> Form:
    return min(forms_for(layer), key=lambda form: _time(form, m, layer))
