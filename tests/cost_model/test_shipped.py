"""The shipped constants against the committed timings of an H100."""

import pytest

from benchmarks.cost_model import regret, timings
from benchmarks.cost_model.models import MODELS


@pytest.mark.parametrize(("name", "most"), [("sm90", 1.035), ("mma", 1.05)])
def test_choices_on_held_out_shapes_are_near_the_fastest(name, most):
    _, held_out = regret.split(timings.read()[name])
    means = regret.by_band(held_out, MODELS[name].cost.SHIPPED)
    assert list(means) == list(regret.BANDS)
    assert max(means.values()) < most, means
