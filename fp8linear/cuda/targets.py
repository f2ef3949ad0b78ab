"""Which machine code a GPU can load."""

_Version = tuple[int, int]

# The first NVRTC that knows each chip. A cubin also loads on later chips of the same major version.
_KNOWN_FROM: dict[_Version, _Version] = {
    **dict.fromkeys([(8, 0), (8, 6), (8, 7), (8, 9), (9, 0), (10, 0), (12, 0)], (12, 8)),
    (10, 3): (12, 9),
    (12, 1): (12, 9),
    (11, 0): (13, 0),
}


def portable_target(capability: _Version, nvrtc: _Version) -> str | None:
    """The nearest target without instructions of one chip only; None if this compiler has none that would load."""
    major, minor = capability
    known = [chip[1] for chip, first in _KNOWN_FROM.items() if chip[0] == major and first <= tuple(nvrtc)]
    return next((f"sm_{major}{each}" for each in sorted(known, reverse=True) if each <= minor), None)
