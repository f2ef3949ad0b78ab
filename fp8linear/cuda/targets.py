"""Which code a GPU can load."""

from dataclasses import dataclass

Version = tuple[int, int]

OLDEST_NVRTC = (12, 6)
_BLACKWELL_FROM = (12, 8)
_FAMILIES_FROM = (12, 9)

# The first NVRTC that knows each chip. A cubin also loads on later chips of the same major version.
_KNOWN_FROM: dict[Version, Version] = {
    **dict.fromkeys([(8, 0), (8, 6), (8, 7), (8, 9), (9, 0)], OLDEST_NVRTC),
    **dict.fromkeys([(10, 0), (12, 0)], _BLACKWELL_FROM),
    (10, 3): (12, 9),
    (12, 1): (12, 9),
    (11, 0): (13, 0),
}

_THOR_IN_CUDA_12 = (10, 1)  # CUDA 13 calls it 11.0. It loads no code for the other chips of 10.x.


def oldest_nvrtc(capability: Version) -> Version:
    """The first NVRTC that we compile with for such a chip."""
    return OLDEST_NVRTC if capability[0] < 10 else _BLACKWELL_FROM


def portable_target(capability: Version, nvrtc: Version) -> str:
    """The nearest target without instructions of one chip only. For an unknown chip, PTX that its driver compiles."""
    major, minor = capability
    if (major, minor) == _THOR_IN_CUDA_12:
        return "sm_101"
    known = [chip[1] for chip, first in _KNOWN_FROM.items() if chip[0] == major and first <= tuple(nvrtc)]
    return next((f"sm_{major}{each}" for each in sorted(known, reverse=True) if each <= minor), "compute_90")


def native_target(capability: Version) -> tuple[str, Version]:
    """The target with a Blackwell chip's own instructions, or else its family's; and the first NVRTC that has it."""
    major, minor = capability
    if (major, minor) == _THOR_IN_CUDA_12:
        return "sm_101a", _BLACKWELL_FROM
    if (major, minor) in _KNOWN_FROM:
        return f"sm_{major}{minor}a", _KNOWN_FROM[major, minor]
    return f"sm_{major}0f", max(_FAMILIES_FROM, _KNOWN_FROM[major, 0])


@dataclass(frozen=True)
class Target:
    """Where kernels run."""

    name: str  # for the compiler
    index: int  # of the device
    dependent: bool = True  # a kernel can start before the previous one ends
