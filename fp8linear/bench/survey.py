"""`fp8linear doctor --full`: every check and a short benchmark on one GPU, with nothing personal in the result."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from ..cuda import rates
from ..cuda.device import capability_of, describe, resolve
from ..errors import SlowPathWarning
from ..paths import PATHS, diagnosis, select_path, self_check
from ..quant.blocks import block_name
from ..quant.experts import expert_blocks
from ..quant.schemes import Block, Scheme
from . import privacy, shapes, timing
from .cases import Benchmark, Report, reason_for
from .experts import ExpertsBenchmark

_WORST_ERROR = 0.15  # of a timed result; quantizing costs a layer of experts up to half as much


@dataclass
class Checked:
    weights: str
    path: str
    reason: str
    verdicts: list[self_check.Verdict]  # of the paths that gave way, and then of this one


@dataclass
class Timed:
    weights: str
    report: Report[Any]


@dataclass
class Survey:
    versions: dict[str, str | None]
    gpu: str
    rates: dict[str, Any] = field(default_factory=dict)  # that the cost models plan with
    checks: list[Checked] = field(default_factory=list)
    timings: list[Timed] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def survey(
    schemes: Sequence[Scheme], rivals: bool, advance: Callable[[int, int], None], device: str = "cuda"
) -> Survey:
    """A step that fails becomes one of the `faults`, and the others still run."""
    timing.check_gpu()
    result = Survey(diagnosis.versions(), describe(resolve(device)))
    steps: list[tuple[str, Callable[[Survey, str], None]]] = []
    for scheme in schemes:
        for experts, blocks in ((False, self_check.checked_blocks(scheme)), (True, expert_blocks(scheme))):
            steps += [(_name(scheme, b, experts), partial(_check, scheme, b, experts, device)) for b in blocks]
    steps.append(("the card's rates", partial(_read_rates, device)))
    for scheme in schemes:
        for block, experts in (*((block, False) for block in scheme.blocks), (scheme.block, True)):
            steps.append((_name(scheme, block, experts), partial(_time, scheme, block, experts, rivals, device)))
    for done, (name, step) in enumerate(steps):
        advance(done, len(steps))
        with _recording_faults(result, name), warnings.catch_warnings(action="ignore", category=SlowPathWarning):
            step(result, name)
    advance(len(steps), len(steps))
    return result


def _name(scheme: Scheme, block: Block, experts: bool) -> str:
    return f"{scheme.name} {block_name(block)}{' experts' if experts else ''}"


def _scrub(text: str) -> str:
    return privacy.scrub(text, public=[*PATHS, "cuda", "nvidia", "gpu"])


@contextmanager
def _recording_faults(result: Survey, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a kernel's fault may surface as anything, and the report is then needed most
        result.faults.append(f"{name}: {_scrub(reason_for(error))}")


def _read_rates(device: str, result: Survey, name: str) -> None:
    if any(check.path != "reference" for check in result.checks):
        result.rates = rates.of(resolve(device).index)._asdict()


def _check(scheme: Scheme, block: Block, experts: bool, device: str, result: Survey, name: str) -> None:
    select = partial(select_path, scheme, device=device, experts=experts and block, block=None if experts else block)
    chosen, capability = select(), capability_of(device)
    while capability and not experts and chosen.name != "reference":  # until a path has passed in every config
        path = PATHS[chosen.name]
        self_check.verdict_on_configs(path, *path.held(scheme, block), resolve(device), capability, every=True)
        if (chosen := select()).name == path.name:
            break
    verdicts = [replace(verdict, detail=_scrub(verdict.detail)) for verdict in chosen.checks]
    result.checks.append(Checked(name, chosen.name, _scrub(chosen.reason), verdicts))
    result.faults += [f"{name}: {each.path}: {each.complaint}" for each in verdicts if not each.passed]


def _time(scheme: Scheme, block: Block, experts: bool, rivals: bool, device: str, result: Survey, name: str) -> None:
    kind: Any = ExpertsBenchmark if experts else Benchmark
    with kind(scheme.name, block, rivals=rivals, device=device) as benchmark:
        result.timings.append(Timed(name, benchmark.report))
        for case in benchmark.run(shapes.SURVEY_EXPERTS if experts else shapes.SURVEY_SHAPES, shapes.SURVEY_TOKENS):
            case.refusals = {rival: _scrub(reason) for rival, reason in case.refusals.items()}
            if not case.error <= _WORST_ERROR:
                result.faults.append(f"{name}: the timed result for {case.m} tokens is off by {case.error:.0%}")
    torch.cuda.empty_cache()
