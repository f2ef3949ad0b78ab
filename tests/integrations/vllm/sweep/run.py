"""One family's way through the converter and vLLM."""

import re
import shutil
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from fp8linear.checkpoint.convert import convert
from fp8linear.integrations.vllm.refined_head import refine
from fp8linear.policy import tower_of
from fp8linear.quant.schemes import SCHEMES

from ..whole import build, differences, load
from . import forward
from .tiny import write_tiny

TOLERANCE = 0.1
"""For each row. Rounding gives up to 0.07 in `int8-block`, whose small rows share a scale with large ones."""

LOGITS_TOLERANCE = 0.03
"""For an 8-bit head, as a share of the logits' norm."""

OUTPUT_TOLERANCE = {"int8-rotated": 0.05, "fp8-block": 0.2}
"""For a forward pass, as a share of the output's norm. FP8 rounds about four times as coarsely."""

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
    runs: list[str] = field(default_factory=list)  # the parts whose forward passes were compared
    cannot_run: dict[str, str] = field(default_factory=dict)  # the others, and what stops stock's 16-bit model
    faults: list[str] = field(default_factory=list)


def sweep(family, scratch, on_load_schemes=tuple(SCHEMES), by_row=True):
    outcome = Outcome()
    try:
        source = write_tiny(scratch / "source", family)
        _sweep(family, source, scratch, on_load_schemes, outcome)
        if by_row:
            _sweep_by_row(family, source, scratch, outcome)
    except Exception as error:  # of the converter, or of the 16-bit model
        outcome.faults.append(_describe(error))
    shutil.rmtree(scratch, ignore_errors=True)
    return outcome


def _sweep(family, source, scratch, on_load_schemes, outcome):
    conversions = {scheme: convert(source, scratch / scheme, scheme, search=False, workers=1) for scheme in SCHEMES}
    for part in ({}, {"draft": True})[: 1 + bool(family.draft)]:
        settings = family.settings | part
        truth = load(source, flag=None, **settings)
        outcome.tensors += len(truth.weights)
        outcome.features += (
            ["draft"] if part else [key for key, sign in _FEATURES.items() if any(map(sign, truth.weights))]
        )
        label, name = ("draft, ", "draft") if part else ("", "text")
        for scheme, conversion in conversions.items():
            if scheme in family.refused:
                _check_refusal(conversion, settings, outcome)
            else:
                _check_conversion(conversion, truth, settings, outcome, f"{label}{scheme}")
        for scheme in on_load_schemes:
            _check(outcome, f"{label}{scheme} on load", truth, source, {"scheme": scheme}, **settings)
        stored = [
            (conversions[scheme].dest, scheme, None) for scheme in OUTPUT_TOLERANCE if scheme not in family.refused
        ]
        _check_outputs(outcome, name, source, [*stored, (source, "int8-rotated", {"scheme": "int8-rotated"})], settings)
        if family.tower and not part:
            options = {"include": [family.tower]}
            loaded = _check(outcome, "tower on load", truth, source, options, **settings)
            if loaded and not any(family.tower in name for name in loaded.ours):
                outcome.faults.append(f"the option include left all of {family.tower} in 16 bits")
            _check_outputs(
                outcome,
                family.tower,
                source,
                [(source, "int8-rotated", options | {"scheme": "int8-rotated"})],
                settings,
            )


def _check_outputs(outcome, part, source, variants, settings):
    """Wherever the CPU can run stock's 16-bit model, each folder, scheme and options must give nearly the same."""
    settings = {key: value for key, value in settings.items() if key != "joined"}
    try:
        expected = forward.run(build(source, flag=None, **settings), part)
        assert expected.isfinite().all(), "a kernel that is missing here leaves the output unwritten"
    except Exception as error:
        outcome.cannot_run[part] = _describe(error)
        return
    outcome.runs.append("tower" if tower_of(part) else part)
    for folder, scheme, options in variants:
        label = f"running the {part} of {folder.name}"
        try:
            found = forward.run(build(folder, options, **settings), part)
        except Exception as error:
            outcome.faults.append(f"{label}: {_describe(error)}")
            continue
        if not (error := (found - expected).norm() / expected.norm()) <= OUTPUT_TOLERANCE[scheme]:
            outcome.faults.append(f"{label}: the output is off by {error:.3g}")


def _sweep_by_row(family, source, scratch, outcome):
    """Conversions with a scale a row, and then an output head in 8 bits."""

    def converted(name, scheme, include=()):
        return convert(source, scratch / name, scheme, block="channel", include=include, search=False, workers=1).dest

    truth = load(source, flag=None, **family.settings)
    for scheme in ("fp8-block", "int8-rotated"):
        folder = converted(f"{scheme} by row", scheme)
        _check(outcome, f"{scheme} by row", truth, folder, **family.settings)
    if not family.heads:
        return
    settings = {key: value for key, value in family.settings.items() if key != "joined"}
    plain = build(source, flag=None, **settings)
    if _logits_error(build(folder, **settings), plain):
        outcome.faults.append("a head that was not included has changed")
    _check_refined_head(source, plain, settings, outcome)
    for way in family.heads:
        folder = converted("head", "int8-rotated", ["lm_head"]) if way == "stored" else source
        model = build(folder, None if way == "stored" else {"include": ["lm_head"], "block": "channel"}, **settings)
        if not (error := _logits_error(model, plain)) <= LOGITS_TOLERANCE:
            outcome.faults.append(f"head {way}: the logits are off by {error:.3g}")


def _check_refined_head(source, plain, settings, outcome):
    """A model that takes the memory for a copy must also use it."""
    model = build(source, {"head": "refined", "block": "channel"}, **settings)
    refine(model, model.engine.quant_config, model.engine, is_draft=False)
    has_copy, error = any(hasattr(module, "fp8linear_head") for module in model.modules()), _logits_error(model, plain)
    if not error <= LOGITS_TOLERANCE or has_copy != bool(error):
        outcome.faults.append(f"refined head, {'with' if has_copy else 'without'} a copy: off by {error:.3g}")
    return has_copy


@torch.no_grad()
def _logits_error(model, plain):
    tables = [module for module in plain.modules() if isinstance(module, VocabParallelEmbedding)]
    table = next((each for each in tables if isinstance(each, ParallelLMHead)), tables[0]).weight
    x = (torch.randn(3, table.shape[1]) * table.shape[1] ** -0.5).to(table.dtype)
    found, expected = (each.compute_logits(x.clone()).float().nan_to_num(neginf=0) for each in (model, plain))
    return ((found - expected).norm() / expected.norm()).item()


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
