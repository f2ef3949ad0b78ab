"""Which path serves a scheme on a device."""

import os
import warnings
from dataclasses import dataclass

import torch

from ..cuda import compiler
from ..cuda.device import capability_of, resolve
from ..cuda.targets import Version
from ..errors import Error, SlowPathWarning
from ..quant.schemes import Block, Scheme, block_argument, get_block, get_scheme
from . import self_check
from .ada import AdaPath
from .ampere import AmperePath
from .base import Path
from .blackwell import BlackwellPath
from .blackwell_rtx import BlackwellRtxPath
from .cublaslt import CublasLtPath
from .hopper import HopperPath
from .reference import ReferencePath, ReferenceWeightOnlyPath
from .weight_only import WeightOnlyPath

_KINDS = BlackwellPath, BlackwellRtxPath, HopperPath, CublasLtPath, AdaPath, AmperePath, WeightOnlyPath
PATHS: dict[str, Path] = {kind.name: kind() for kind in (*_KINDS, ReferencePath, ReferenceWeightOnlyPath)}
"""In order of preference."""

PREFER_WEIGHT_ONLY = "prefer-weight-only"
"""As "auto", but with the paths that do not quantize inputs first. For checkpoints that were made for 16-bit inputs."""

_TIMED = {(9, 0)}
_NO_GPU = "the layer is not on an NVIDIA GPU"


@dataclass(frozen=True)
class Selection:
    name: str
    target: str | None
    reason: str
    forced: bool = False
    checks: tuple[self_check.Verdict, ...] = ()  # of the paths that gave way, and then of this one

    @property
    def has_kernels(self) -> bool:
        return PATHS[self.name].has_kernels


def select_path(
    scheme: str | Scheme,
    *,
    capability: Version | None = None,
    nvrtc: Version | None = None,
    device: torch.device | str | None = None,
    path: str = "auto",
    experts: bool | Block = False,
    block: Block | str | None = None,
    every_config: bool = False,
) -> Selection:
    """The path that a layer of `scheme` takes, and why.

    Given both `capability` and `nvrtc`, the answer depends on the arguments alone. Otherwise what is missing is read
    from `device` (by default the current GPU, if there is one) and the installed compiler, and `FP8LINEAR_PATH`
    stands in for `path="auto"`. Given neither, the path has also passed its self-check on that device.

    With `block`, it has passed that of every kernel for weights whose scales have this block, as a layer's path has.
    For routed experts it has passed that of the grouped kernels too. `experts` is True, or the block of their scales.
    The tests run every config on the chips that `is_timed` accepts, so there a sample will do, until `every_config`.
    """
    scheme = get_scheme(scheme)
    block = None if block is None else _checked_block(scheme, get_block(block))
    first, last = None, ReferencePath.name
    if path == PREFER_WEIGHT_ONLY:
        path, first, last = "auto", WeightOnlyPath.name, ReferenceWeightOnlyPath.name
    if path == "auto" and (capability is None or nvrtc is None):
        path = os.environ.get("FP8LINEAR_PATH") or "auto"
    if path != "auto" and path not in PATHS:
        raise Error(f"unknown path {path!r}; choose one of auto, {', '.join(PATHS)}")
    if path != "auto" and not PATHS[path].has_kernels:
        return Selection(path, None, "forced", forced=True)
    is_real = capability is None and nvrtc is None
    capability = capability or capability_of(device)
    if capability is None:
        if path != "auto":
            raise _cannot_force(path, _NO_GPU)
        return Selection(last, None, _NO_GPU)
    block, checked_on = scheme.block if experts is True else experts or block, resolve(device) if is_real else None
    choice = _Choice(scheme, capability, nvrtc or compiler.version(), checked_on, block, bool(experts), every_config)
    return choice.best(first, last) if path == "auto" else choice.forced(PATHS[path])


def select_quantizer(scheme: Scheme, device: torch.device) -> Selection:
    """The path whose kernels quantize to `scheme`. One that is forced for other schemes' layers is passed over."""
    forced, capability = PATHS.get(os.environ.get("FP8LINEAR_PATH", "")), capability_of(device)
    if forced and capability and forced.refusal(scheme, capability, compiler.version()):
        return _Choice(scheme, capability, compiler.version(), resolve(device)).best()
    return select_path(scheme, device=device)


def is_timed(device: torch.device | str | None) -> bool:
    """Whether the kernels were tested and timed on such a chip. Elsewhere nobody has measured that they are faster."""
    return capability_of(device) in _TIMED


def _checked_block(scheme: Scheme, block: Block) -> Block:
    if block in self_check.checked_blocks(scheme):
        return block
    if block[1] == scheme.block[1] and scheme.block[0] % block[0] == 0:  # too short to matter to a kernel
        return 1, block[1]
    known = ", ".join(map(block_argument, scheme.blocks))
    raise Error(f"{scheme.name} has no block {block_argument(block)}; choose one of {known}")


@dataclass
class _Choice:
    scheme: Scheme
    capability: Version
    nvrtc: Version | None
    device: torch.device | None  # to check paths on
    block: Block | None = None  # of the scales, if the path is for a known weight
    experts: bool = False
    every_config: bool = False

    def best(self, first: str | None = None, last: str = ReferencePath.name) -> Selection:
        """`last` serves if no path with kernels can."""
        found, obstacles, checks = self._search(sorted(PATHS.values(), key=lambda path: path.name != first))
        chosen = found or PATHS[last]
        passed_over = [f"{', '.join(names)}: {obstacle}" for obstacle, names in obstacles.items()]
        reason = "; ".join(["the GPU has compute capability {}.{}".format(*self.capability), *passed_over])
        if not all(verdict.passed for verdict in checks):
            what = f"a layer of {self.scheme.name} experts" if self.experts else self.scheme.name
            message = f"{what} falls back to the path {chosen.name!r} ({reason}); see `fp8linear doctor`"
            warnings.warn(message, SlowPathWarning, stacklevel=1)
        return Selection(chosen.name, self._target(chosen), reason, checks=tuple(checks))

    def forced(self, path: Path) -> Selection:
        if refusal := path.refusal(self.scheme, self.capability, self.nvrtc):
            raise _cannot_force(path.name, refusal)
        verdict = self._check(path)
        if verdict and not verdict.passed:
            raise _cannot_force(path.name, verdict.complaint, verdict.remedy)
        return Selection(path.name, self._target(path), "forced", True, (verdict,) if verdict else ())

    def _search(self, paths: list[Path]) -> tuple[Path | None, dict[str, list[str]], list[self_check.Verdict]]:
        """The first of `paths` whose kernels can serve; which paths each obstacle stopped; and the verdicts met."""
        obstacles: dict[str, list[str]] = {}
        checks: list[self_check.Verdict] = []
        for path in paths:
            if not path.has_kernels or not path.suits(self.scheme, self.capability):
                continue
            if refusal := path.refusal(self.scheme, self.capability, self.nvrtc):
                obstacles.setdefault(refusal, []).append(path.name)
                continue
            verdict = self._check(path)
            checks += filter(None, [verdict])
            if verdict is None or verdict.passed:
                return path, obstacles, checks
            obstacles.setdefault(verdict.complaint, []).append(path.name)
        return None, obstacles, checks

    def _target(self, path: Path) -> str | None:
        return path.target(self.capability, self.nvrtc) if self.nvrtc and path.has_kernels else None

    def _check(self, path: Path) -> self_check.Verdict | None:
        if self.device is None or not self_check.is_on():
            return None
        every_config = self.every_config or not is_timed(self.device)
        return self_check.check(path, self.scheme, self.device, self.block, self.experts, every_config)


def _cannot_force(path: str, obstacle: str, remedy: str = "") -> Error:
    cures = ", or ".join(filter(None, ["use path='auto' and unset FP8LINEAR_PATH", remedy]))
    return Error(f"the path {path!r} was forced, but {obstacle}; {cures}")
