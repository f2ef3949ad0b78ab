"""One family's way through the converter and vLLM."""

import re
import shutil
import traceback
from dataclasses import dataclass, field
from pathlib import Path

from fp8linear.checkpoint.convert import convert
from fp8linear.policy import tower_of
from fp8linear.quant.schemes import SCHEMES

from ..whole import differences, load
from .tiny import write_tiny

TOLERANCE = 0.1
"""For each row. Rounding gives up to 0.07 in `int8-block`, whose small rows share a scale with large ones."""

STOCK_READS = ("fp8-block", "mxfp8")

_FEATURES = {  # and how a tensor's name gives each away
    "experts": re.compile(r"w13_weight").search,
    "MLA": re.compile(r"kv_b_proj").search,
    "indexer": re.compile(r"indexer").search,
    "state space": re.compile(r"conv1d|\.A_log|short_conv").search,
    "tower": tower_of,
}


@dataclass
class Outcome:
    features: list[str] = field(default_factory=list)
    ours: int = 0  # weights on our kernels, after a conversion to fp8-block
    tensors: int = 0  # that vLLM holds
    stock_refuses: dict[str, str] = field(default_factory=dict)  # by scheme, of those whose dialect it reads
    faults: list[str] = field(default_factory=list)


def sweep(family, scratch, on_load_schemes=tuple(SCHEMES)):
    outcome = Outcome()
    try:
        _sweep(family, scratch, on_load_schemes, outcome)
    except Exception as error:  # of the converter, or of the 16-bit model
        outcome.faults.append(_describe(error))
    shutil.rmtree(scratch, ignore_errors=True)
    return outcome


def _sweep(family, scratch, on_load_schemes, outcome):
    source = write_tiny(scratch / "source", family)
    conversions = {scheme: convert(source, scratch / scheme, scheme, search=False, workers=1) for scheme in SCHEMES}
    for part in ({}, {"draft": True})[: 1 + bool(family.draft)]:
        settings = family.settings | part
        truth = load(source, flag=None, **settings)
        outcome.tensors += len(truth.weights)
        outcome.features += (
            ["draft"] if part else [key for key, sign in _FEATURES.items() if any(map(sign, truth.weights))]
        )
        label = "draft, " * bool(part)
        for scheme, conversion in conversions.items():
            if scheme in family.refused:
                _check_refusal(conversion, settings, outcome)
            else:
                _check_conversion(conversion, truth, settings, outcome, f"{label}{scheme}")
        for scheme in on_load_schemes:
            _check(outcome, f"{label}{scheme} on load", truth, source, {"scheme": scheme}, **settings)
        if family.tower and not part:
            options = {"include": [family.tower]}
            loaded = _check(outcome, "tower on load", truth, source, options, **settings)
            if loaded and not any(family.tower in name for name in loaded.ours):
                outcome.faults.append(f"the option include left all of {family.tower} in 16 bits")


def _check(outcome, label, truth, folder, options=None, **settings):
    try:
        loaded = load(folder, options, **settings)
    except Exception as error:
        outcome.faults.append(f"{label}: {_describe(error)}")
        return None
    faults = differences(loaded, truth, TOLERANCE) + ([] if loaded.ours else ["no layer is ours"])
    outcome.faults += [f"{label}: {fault}" for fault in faults[:3]]
    return loaded


def _check_conversion(conversion, truth, settings, outcome, label):
    ours = _check(outcome, label, truth, conversion.dest, **settings)
    if ours and conversion.scheme == "fp8-block":
        outcome.ours += len(ours.ours)
    try:
        stock = load(conversion.dest, flag=None, **settings)
    except Exception as error:
        if conversion.scheme in STOCK_READS:
            outcome.stock_refuses[conversion.scheme] = _describe(error)
        return
    faults = differences(stock, truth, TOLERANCE)
    outcome.faults += [f"{label} without the flag: {fault}" for fault in faults[:3]]
    if ours and not faults:
        outcome.faults += [f"{label} against stock: {fault}" for fault in differences(ours, stock)[:3]]
        outcome.faults += [f"{label}: {name} is 8-bit only in stock" for name in stock.eight_bit - ours.eight_bit]


def _check_refusal(conversion, settings, outcome):
    for flag in ("fp8linear", None):
        try:
            load(conversion.dest, flag=flag, **settings)
        except Exception as error:
            if flag and "cannot load such scales" not in str(error):
                outcome.faults.append(f"{conversion.scheme}: {_describe(error)}")
            elif not flag and conversion.scheme in STOCK_READS:
                outcome.stock_refuses[conversion.scheme] = _describe(error)
        else:
            outcome.faults.append(f"{conversion.scheme} loads now; take it out of `refused` in families.py")


def _describe(error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {' '.join(str(error).split())[:240]}"
