"""What the cost models share: combining limits, and picking the few configs that are worth compiling for a layer."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Config = TypeVar("Config")

_SAMPLES = (8, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 8192)


def smooth_max(sharpness: int, *times: float) -> float:
    """The p-norm, a maximum with a rounded corner: limits that are close to each other also get in each other's way."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)


def shortlist(
    configs: Sequence[Config], time: Callable[[Config, int], float], also: Sequence[int] = (), within: float = 1.02
) -> tuple[Config, ...]:
    """`time` gives a config's cost for a number of tokens. `also` adds numbers to those that are tried.

    A config is left out if one that is already chosen is `within` this factor of it.
    """
    chosen: list[Config] = []
    for m in (*_SAMPLES, *also):
        times = {config: time(config, m) for config in configs}
        best = min(configs, key=times.__getitem__)
        if all(times[config] > within * times[best] for config in chosen):
            chosen.append(best)
    return tuple(chosen)
