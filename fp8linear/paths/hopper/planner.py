"""Chooses the few forms that a layer compiles when it loads, and one of them for each number of tokens."""

from functools import cache

from ..shortlist import shortlist
from . import cost
from .forms import FORMS, Decode, Form

_MOST_DECODE_TOKENS = 1024
# One more row of tiles can start a wave that is nearly empty, and a form that suits its neighbours then loses a fifth.
_WHOLE_TILES = (*range(64, 1024, 64), *range(1024, 8192, 128))


def _time(form: Form, m: int, n: int, groups: int, sms: int) -> float:
    if isinstance(form, Decode) and m > _MOST_DECODE_TOKENS:
        return float("inf")
    return cost.microseconds(form, m, n, groups, sms)


@cache
def forms_for(n: int, groups: int, sms: int, batch_invariant: bool) -> tuple[Form, ...]:
    """Forms that do not split K all add the groups in the same order, and so give the same bits."""
    allowed = [form for form in FORMS if form.splits <= (1 if batch_invariant else groups)]
    return shortlist(allowed, lambda form, m: _time(form, m, n, groups, sms), _WHOLE_TILES)


def form_for(m: int, n: int, groups: int, sms: int, batch_invariant: bool) -> Form:
    return min(forms_for(n, groups, sms, batch_invariant), key=lambda form: _time(form, m, n, groups, sms))
