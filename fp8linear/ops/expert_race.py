"""Whether the grouped kernels are worth using on this GPU, for experts of a given shape."""

import torch

from ..cuda.device import capability_of, resolve
from ..paths import PATHS, select_path, self_check
from ..paths.self_check import Verdict
from ..paths.self_check.experts_trial import ExpertsShape
from ..paths.self_check.race import BF16, Race, Rival
from ..quant.schemes import Scheme, get_scheme

__all__ = ["ExpertsShape", "Rival", "race_experts"]


def race_experts(
    scheme: str | Scheme, shape: ExpertsShape, device: torch.device | str, rival: Rival = BF16, *, path: str = "auto"
) -> Verdict | None:
    """Its outcome is "passed", "slower" or "unfinished", and the first two are stored as a self-check's are.

    None if there is nothing to decide: on a timed GPU, on a forced path, with no kernels, or if races are switched off.
    """
    scheme, capability = get_scheme(scheme), capability_of(device)
    if capability is None or tuple(capability) in self_check.TIMED or self_check.mode() != "full":
        return None
    chosen = select_path(scheme, device=device, path=path, experts=True)
    if chosen.forced or chosen.name == "reference":
        return None
    return self_check.verdict_of_race(Race(PATHS[chosen.name], scheme, resolve(device), shape, rival))
