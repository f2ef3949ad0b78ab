"""The few configs of a kernel that are worth compiling for one layer."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Config = TypeVar("Config")

_SAMPLES = (8, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 8192)
_WORTH_A_KERNEL = 1.02  # a config is left out if those already chosen are within this factor of it


def shortlist(
    configs: Sequence[Config], time: Callable[[Config, int], float], also: Sequence[int] = ()
) -> tuple[Config, ...]:
    """`time` gives a config's cost for a number of tokens. `also` adds numbers to those that are tried."""
    chosen: list[Config] = []
    for m in (*_SAMPLES, *also):
        times = {config: time(config, m) for config in configs}
        best = min(configs, key=times.__getitem__)
        if all(times[config] > _WORTH_A_KERNEL * times[best] for config in chosen):
            chosen.append(best)
    return tuple(chosen)
