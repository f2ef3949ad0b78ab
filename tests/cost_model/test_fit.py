"""The fit and the regret, on timings that are made up from known constants."""

import inspect
import shutil

import pytest

from benchmarks.cost_model import fit, regret
from benchmarks.cost_model.models import MmaModel, Sm90Model, name_of
from benchmarks.cost_model.problems import FITTED, HELD_OUT, Problem
from benchmarks.cost_model.timings import Timed
from fp8linear.kernels.mma.configs import Chip, Operands, configs_of, with_splits
from fp8linear.kernels.sm90.configs import CONFIGS

A100, INT8 = Chip.described((8, 0), 108, "sm_80"), Operands(1, 128, raw=True)
SM90 = Sm90Model({"sms": 132, "operands": {}, "configs": list(map(name_of, CONFIGS))})
_FORMS = [form for config in configs_of(A100, INT8) for form in with_splits(config)]  # all that a layer can choose
MMA = MmaModel({"chip": A100._asdict(), "operands": INT8._asdict(), "configs": list(map(name_of, _FORMS))})
OTHER_CARDS = [
    pytest.param(SM90, {"prefill_mma": 0.9, "decode_mma_issue": 0.4, "prefill_split_k": 3}, id="sm90"),
    pytest.param(MMA, {"quantizer": 20_000, "promotion": 40, "store": 400}, id="mma"),
]


def made_up(model, constants, shapes):
    rows = []
    for problem in (Problem("any", n, k, m) for n, k in shapes for m in (1, 24, 64, 256, 2048)):
        times = {config: model.estimate(config, problem, constants) for config in model.configs}
        limit = 2 * min(times.values())
        rows.append(Timed(problem, model, {config: time for config, time in times.items() if time < limit}))
    return rows


@pytest.mark.parametrize(("model", "changes"), OTHER_CARDS)
def test_a_refit_chooses_well_on_shapes_that_it_has_not_seen(model, changes):
    shipped = model.cost.SHIPPED
    truth = shipped._replace(**changes)
    fitted, unseen = fit.fit(made_up(model, truth, FITTED[::2]), shipped), made_up(model, truth, HELD_OUT[::4])
    assert max(regret.by_band(unseen, shipped).values()) > 1.05
    assert max(regret.by_band(unseen, fitted).values()) < 1.02


def test_held_out_timings_do_not_move_the_fit():
    shipped = MMA.cost.SHIPPED
    rows, held_out = made_up(MMA, shipped, FITTED[:2]), made_up(MMA, shipped._replace(promotion=99), HELD_OUT[:2])
    assert fit.fit(rows + held_out, shipped) == fit.fit(rows, shipped)


def test_a_choice_that_was_not_timed_counts_as_the_slowest():
    problem, shipped = Problem("any", 4096, 4096, 1), MMA.cost.SHIPPED
    chosen = MMA.choice(problem, shipped)
    a, b, *_ = (config for config in MMA.configs if config != chosen)
    assert regret.regret(Timed(problem, MMA, {a: 2, b: 6, chosen: 3}), shipped) == 1.5
    assert regret.regret(Timed(problem, MMA, {a: 2, b: 6}), shipped) == 3


@pytest.mark.parametrize("model", [SM90, MMA], ids=["sm90", "mma"])
def test_written_constants_become_the_shipped_ones(model, tmp_path):
    source = tmp_path / "cost.py"
    shutil.copy(inspect.getfile(model.cost), source)
    wanted = model.cost.Constants(*(number / 8 for number in range(1, len(model.cost.SHIPPED) + 1)))
    fit.write(wanted, source)
    written = {"__package__": model.cost.__package__, "__name__": model.cost.__name__}
    exec(source.read_text(encoding="utf-8"), written)
    assert written["SHIPPED"] == wanted
