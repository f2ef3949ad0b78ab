"""Chooses the few forms that a layer compiles when it loads, and one of them for each number of tokens."""

from functools import cache

from . import cost
from .forms import FORMS, Decode, Form

_SAMPLES = (8, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 8192)
_WORTH_A_KERNEL = 1.02  # a form is left out if those already chosen are within this factor of it
_MOST_DECODE_TOKENS = 1024


def _time(form: Form, m: int, n: int, groups: int, sms: int) -> float:
    if isinstance(form, Decode) and m > _MOST_DECODE_TOKENS:
        return float("inf")
    return cost.microseconds(form, m, n, groups, sms)


@cache
def forms_for(n: int, groups: int, sms: int, batch_invariant: bool) -> tuple[Form, ...]:
    """Forms that do not split K all add the groups in the same order, and so give the same bits."""
    allowed = [form for form in FORMS if form.splits <= (1 if batch_invariant else groups)]
    chosen: list[Form] = []
    for m in _SAMPLES:
        times = {form: _time(form, m, n, groups, sms) for form in allowed}
        best = min(allowed, key=times.__getitem__)
        if all(times[form] > _WORTH_A_KERNEL * times[best] for form in chosen):
            chosen.append(best)
    return tuple(chosen)


def form_for(m: int, n: int, groups: int, sms: int, batch_invariant: bool) -> Form:
    return min(forms_for(n, groups, sms, batch_invariant), key=lambda form: _time(form, m, n, groups, sms))
