"""The few forms of a kernel that are worth compiling for one layer."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Form = TypeVar("Form")

_SAMPLES = (8, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 8192)
_WORTH_A_KERNEL = 1.02  # a form is left out if those already chosen are within this factor of it


def shortlist(forms: Sequence[Form], time: Callable[[Form, int], float], also: Sequence[int] = ()) -> tuple[Form, ...]:
    """`time` gives a form's cost for a number of tokens. `also` adds numbers to those that are tried."""
    chosen: list[Form] = []
    for m in (*_SAMPLES, *also):
        times = {form: time(form, m) for form in forms}
        best = min(forms, key=times.__getitem__)
        if all(times[form] > _WORTH_A_KERNEL * times[best] for form in chosen):
            chosen.append(best)
    return tuple(chosen)
