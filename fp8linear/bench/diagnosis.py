"""What `fp8linear doctor` finds: this machine's software and GPUs, each scheme's path, and on request their times."""

import platform
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import metadata
from typing import Any

import torch

from ..cuda import compiler, rates
from ..cuda.cache import cache_folder, survey
from ..cuda.device import capability_of, describe, driver_cuda, driver_version, resolve
from ..errors import Error, SlowPathWarning
from ..integrations.sglang.engine import INTERFACE as SGLANG
from ..integrations.vllm import compatibility
from ..paths import PATHS, Selection, select_path, self_check
from ..quant.schemes import FP8_BLOCK, INT8_ROTATED, Block, Scheme, block_name
from ..version import __version__
from . import privacy, shapes, spot_checks
from .cases import Benchmark, Measurements, reason_for
from .experts import ExpertsBenchmark

_PACKAGES = ("cuda-bindings", "transformers", "vllm", "sglang")
_WORST_ERROR = 0.15  # of a timed result; quantizing costs a layer of experts up to half as much


@dataclass(frozen=True)
class Weights:
    """A kind of layer. Without a block, it is whatever a scheme's layers have in common."""

    scheme: Scheme
    block: Block | None = None
    experts: bool = False

    def __str__(self) -> str:
        return " ".join(
            filter(None, (self.scheme.name, self.block and block_name(self.block), "experts" * self.experts))
        )


@dataclass
class Timed:
    weights: str
    report: Measurements[Any]


@dataclass
class Device:
    name: str
    description: str
    paths: dict[str, Selection] = field(default_factory=dict)  # by the kind of weights
    verdicts: list[self_check.Verdict] = field(default_factory=list)  # of these checks, and of those that layers ran
    rates: dict[str, Any] = field(default_factory=dict)  # that the cost models plan with
    timings: list[Timed] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


@dataclass
class Diagnosis:
    versions: dict[str, str | None]
    cache: str | None
    vllm: str | None = None  # whether the flag can serve on it, if it is installed
    sglang: str | None = None
    cache_state: str | None = None
    devices: list[Device] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # those of the devices too


Step = tuple[str, Callable[[Device], None]]


def diagnose(
    schemes: Sequence[Scheme],
    experts: bool = False,
    full: bool = False,
    rivals: bool = False,
    advance: Callable[[int, int], None] = lambda done, total: None,
) -> Diagnosis:
    """Runs the self-checks that have no verdict yet. A step that fails becomes a fault, and the others still run.

    If `full`, it checks and times every kind of weights on the current GPU, and the result holds nothing personal.
    """
    result = Diagnosis(_versions(), str(cache_folder()))
    with _recording_faults(result.faults, "the kernel cache"):
        _check_cache(result)
    result.faults += _cuda_faults()
    result.vllm = _check_engine("vLLM", compatibility.verdict, result.faults)
    result.sglang = _check_engine("SGLang", SGLANG.verdict, result.faults)
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    gpus = [resolve(None)] if full and gpus else gpus
    result.devices = [Device(str(gpu), describe(gpu)) for gpu in gpus] or [Device("cpu", "PyTorch sees no CUDA GPU")]
    for device in result.devices:
        has_kernels = capability_of(device.name) is not None
        steps = list(_full_checks(schemes) if full and has_kernels else _brief_checks(schemes, experts))
        if has_kernels and self_check.is_on():
            steps += _spot_checks(schemes, experts or full)
        if has_kernels and full:  # last, since a kernel that faults as it is timed ruins the CUDA context
            steps += _timings(schemes, rivals)
        for done, (name, step) in enumerate(steps, 1):
            with _recording_faults(device.faults, name):
                step(device)
            advance(done, len(steps))
        verdicts = {*device.verdicts, *(verdict for chosen in device.paths.values() for verdict in chosen.checks)}
        verdicts.update(self_check.stored(resolve(device.name)) if has_kernels else ())
        device.verdicts = sorted(
            verdicts, key=lambda each: (each.scheme, each.experts, each.block, each.path, each.detail)
        )
        result.faults += [f"{device.name}: {fault}" for fault in device.faults]
    return _without_personal_details(result) if full else result


def _versions() -> dict[str, str | None]:
    nvrtc = compiler.version()
    return {
        "fp8linear": __version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": str(torch.__version__),
        "torch's CUDA": torch.version.cuda,
        "Driver": driver_version(),
        "NVRTC": nvrtc and "{}.{}".format(*nvrtc),
        **{name: next((each.version for each in metadata.distributions(name=name)), None) for name in _PACKAGES},
    }


def _check_engine(name: str, judge: Callable[[], Any], faults: list[str]) -> str | None:
    with _recording_faults(faults, name), redirect_stdout(sys.stderr):  # engines log to standard output
        if verdict := judge():
            faults += [] if verdict.serves else [verdict.message]
            return verdict.message
    return None


def _check_cache(result: Diagnosis) -> None:
    found = survey()
    result.cache_state = f"{len(found.kernels)} kernels, {'writable' if found.is_writable else 'read-only'}"
    if not found.is_writable and (found.unusable or not found.kernels):
        held = f"has {found.unusable} damaged or unreadable entries" if found.unusable else "is empty"
        raise Error(
            f"it {held} and cannot be written, so every start compiles; "
            "fill it with `fp8linear warm`, or set FP8LINEAR_CACHE_DIR to a folder that can be written"
        )


def _cuda_faults() -> Iterator[str]:
    """A driver runs the code of any CUDA that has its major version or an older one."""
    supported, nvrtc = driver_cuda(), compiler.version()
    if nvrtc is None and torch.version.cuda and torch.cuda.is_available():
        yield f"the CUDA compiler NVRTC was not found; {compiler.INSTALL_HINT}"
    if supported is None:
        return
    if torch.version.cuda is None:
        yield f"there is an NVIDIA driver, but this PyTorch has no CUDA; {compiler.INSTALL_HINT}"
    for name, major in (
        ("PyTorch", int((torch.version.cuda or "0").split(".")[0])),
        ("NVRTC", nvrtc[0] if nvrtc else 0),
    ):
        if major > supported[0]:
            cure = f"upgrade the driver, or install builds for CUDA {supported[0]}"
            yield f"{name} is built for CUDA {major}, and the driver for {supported[0]}.{supported[1]}; {cure}"


def _brief_checks(schemes: Sequence[Scheme], experts: bool) -> Iterator[Step]:
    for scheme in schemes:
        for weights in (Weights(scheme), Weights(scheme, scheme.block, True))[: 1 + experts]:
            yield str(weights), partial(_select, weights)


def _full_checks(schemes: Sequence[Scheme]) -> Iterator[Step]:
    for scheme in schemes:
        for experts, blocks in ((False, self_check.checked_blocks(scheme)), (True, scheme.stored_blocks)):
            for weights in (Weights(scheme, block, experts) for block in blocks):
                yield str(weights), partial(_check_every_config, weights)


def _spot_checks(schemes: Sequence[Scheme], experts: bool) -> Iterator[Step]:
    if INT8_ROTATED in schemes:
        yield spot_checks.HEAD, partial(_spot_check, spot_checks.check_head)
    if experts and FP8_BLOCK in schemes:
        yield spot_checks.ROUTER, partial(_spot_check, spot_checks.check_router)


def _timings(schemes: Sequence[Scheme], rivals: bool) -> Iterator[Step]:
    yield "the card's rates", _read_rates
    for scheme in schemes:
        for weights in (*(Weights(scheme, block) for block in scheme.blocks), Weights(scheme, scheme.block, True)):
            yield str(weights), partial(_time, weights, rivals)


@contextmanager
def _recording_faults(faults: list[str], subject: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore", category=SlowPathWarning):  # the verdicts say it all
            yield
    except Exception as error:  # a kernel's fault may surface as anything, and the report is then needed most
        faults.append(f"{subject}: {error if isinstance(error, Error) else reason_for(error)}")


def _select(weights: Weights, device: Device, every_config: bool = False) -> None:
    experts, block = (weights.block or True, None) if weights.experts else (False, weights.block)
    device.paths[str(weights)] = select_path(
        weights.scheme, device=device.name, experts=experts, block=block, every_config=every_config
    )


def _check_every_config(weights: Weights, device: Device) -> None:
    _select(weights, device, every_config=True)
    failed = (verdict for verdict in device.paths[str(weights)].checks if not verdict.passed)
    device.faults += [f"{weights}: {verdict.path}: {verdict.complaint}" for verdict in failed]


def _spot_check(check: Callable[[torch.device], self_check.Verdict | None], device: Device) -> None:
    if verdict := check(torch.device(device.name)):
        device.verdicts.append(verdict)
        device.faults += [f"{verdict.scheme}: {verdict.detail}"] * (not verdict.passed)


def _read_rates(device: Device) -> None:
    if any(chosen.has_kernels for chosen in device.paths.values()):
        device.rates = rates.of(resolve(device.name).index)._asdict()


def _time(weights: Weights, rivals: bool, device: Device) -> None:
    if chosen := device.paths.get(str(weights)):
        _time_path(weights, chosen.name, rivals, device)
        if PATHS[chosen.name].untried and (other := _next_path(chosen.name, weights.scheme, device.name)):
            _time_path(weights, other, False, device)  # nobody has measured that the preferred path is the faster


def _next_path(name: str, scheme: Scheme, device: str) -> str | None:
    capability, later = capability_of(device), list(PATHS.values())[list(PATHS).index(name) + 1 :]
    assert capability
    able = (path for path in later if path.suits(scheme, capability) and path.has_kernels)
    return next((path.name for path in able if not path.refusal(scheme, capability, compiler.version())), None)


def _time_path(weights: Weights, path: str, rivals: bool, device: Device) -> None:
    kind: Any = ExpertsBenchmark if weights.experts else Benchmark
    layers = shapes.DOCTOR_EXPERTS if weights.experts else shapes.DOCTOR_SHAPES
    with kind(weights.scheme.name, weights.block, path, rivals, device.name) as benchmark:
        device.timings.append(Timed(str(weights), benchmark.report))
        for case in benchmark.run(layers, shapes.DOCTOR_TOKENS):
            if not case.error <= _WORST_ERROR:
                device.faults.append(f"{weights}: {path}'s timed result for {case.m} tokens is off by {case.error:.0%}")
    torch.cuda.empty_cache()


def _without_personal_details(result: Diagnosis) -> Diagnosis:
    """They can enter only through error messages, and the cache's folder."""
    scrub = partial(privacy.scrub, public=[*PATHS, "cuda", "nvidia", "gpu"])

    def scrubbed(verdicts: Sequence[self_check.Verdict]) -> list[self_check.Verdict]:
        return [replace(verdict, detail=scrub(verdict.detail)) for verdict in verdicts]

    for device in result.devices:
        device.faults, device.verdicts = list(map(scrub, device.faults)), scrubbed(device.verdicts)
        for name, chosen in device.paths.items():
            device.paths[name] = replace(chosen, reason=scrub(chosen.reason), checks=tuple(scrubbed(chosen.checks)))
        for case in (case for timed in device.timings for case in timed.report.cases):
            case.refusals = {rival: scrub(reason) for rival, reason in case.refusals.items()}
    vllm, sglang = (message and scrub(message) for message in (result.vllm, result.sglang))
    return replace(result, cache=None, vllm=vllm, sglang=sglang, faults=list(map(scrub, result.faults)))
