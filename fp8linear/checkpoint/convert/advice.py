"""What to tell the user about a planned conversion: what would surprise them later, and how to load the result."""

import shlex
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ...policy import sensitive_role
from ...quant.schemes import CHANNEL, FP8_BLOCK, INT8_BLOCK, MXFP8
from .. import families, roles
from ..dialects import MIXED_METHOD
from ..folder.layouts import Layout
from ..read.reader import Checkpoint
from . import engines
from .plan import Plan, Step
from .selection import Target


class Advice:
    """`target` is None for a plan that dequantizes."""

    def __init__(self, checkpoint: Checkpoint, plan: Plan, target: Target | None) -> None:
        self.warnings: list[str] = []
        self._checkpoint, self._plan, self._target = checkpoint, plan, target
        self._quantized = [step for step in plan.steps if step.scheme]
        self._servable = engines.has_architecture(checkpoint)
        unknown = (step for step in plan.steps if step.left_because == roles.UNKNOWN_EXPERTS)
        self._warn(unknown, f"{roles.UNKNOWN_EXPERTS}; NOT quantized.")
        if checkpoint.layout.has_engines:
            if target is not None:
                self._warn_of_stock_engines(target)
            self._warn_of_vllm()

    def serve_command(self, dest: Path) -> str | None:
        """The command that serves the result with vLLM, if one will work."""
        flags = " --quantization fp8linear" * (self._target is not None)
        flags += " --trust-remote-code" * ("auto_map" in self._checkpoint.config)
        return f"vllm serve {shlex.quote(str(dest))}{flags}" if self._servable else None

    def load_code(self, dest: Path) -> list[str]:
        """The lines of Python that load the result."""
        layout, config, folder = self._checkpoint.layout, self._checkpoint.config, repr(str(dest))
        name = config.get("_class_name")
        if layout is Layout.TRANSFORMERS and "auto_map" in config:  # `load_model` runs no code of the model's own
            return [f"fp8linear.load_weights(model, {folder})  # into a model that its own code has built"]
        if layout is Layout.TRANSFORMERS:
            return [f"model = fp8linear.load_model({folder})"]
        if layout is Layout.DIFFUSERS and isinstance(name, str) and name.isidentifier():
            if self._target is None:
                return [f"model = diffusers.{name}.from_pretrained({folder})"]
            build = f"diffusers.{name}.from_config(diffusers.{name}.load_config({folder}))"
            return [
                f"with accelerate.init_empty_weights(): model = {build}",
                f"fp8linear.load_weights(model, {folder})",
            ]
        return [f"fp8linear.load_weights(model, {folder})  # into the module that these weights came from"]

    def _warn_of_stock_engines(self, target: Target) -> None:
        """What fp8linear reads and others do not."""
        scheme, block = target
        if scheme.rotated or self._plan.config["quantization_config"]["quant_method"] == MIXED_METHOD:
            what = "int8-rotated" if scheme.rotated else "the int8-rotated output head"
            self.warnings.append(f"No stock engine reads {what}; use fp8linear.load_model or fp8linear's vLLM plugin.")
            return
        if scheme == FP8_BLOCK and block != CHANNEL and families.is_family(self._checkpoint.config, "mistral3"):
            self.warnings.append("Stock vLLM cannot load block scales into this family; it needs fp8linear's plugin.")
        if scheme == INT8_BLOCK and block != CHANNEL:
            self.warnings.append("Of the stock engines only SGLang reads INT8 blocks.")
        self._warn(
            (step for step in self._quantized if step.is_ragged),
            f"not a whole number of {block[0]}×{block[1]} blocks. fp8linear reads such layers, but "
            + (
                "stock vLLM and stock transformers cannot load them."
                if scheme == MXFP8
                else "stock transformers fails on them or misreads them, and stock vLLM and SGLang can do the same "
                "where they fuse them or split them across GPUs."
            )
            + " --aligned-only leaves them unquantized.",
        )
        if self._plan.config["quantization_config"]["quant_method"] == "compressed-tensors":
            kind = "MXFP8" if scheme == MXFP8 else "these"
            unread = (
                s for s in self._experts if not engines.transformers_reads_experts(*target, len(s.source.shape) == 3)
            )
            self._warn(unread, f"stock transformers cannot read {kind} experts; use fp8linear.load_model.")
        self._warn(
            (step for step in self._quantized if self._servable and not _is_usual(step.source.name, step.source.shape)),
            "stock engines may build such a layer in 16 bits, and then fail on it or misread it; fp8linear reads it.",
        )

    def _warn_of_vllm(self) -> None:
        """What vLLM cannot serve even with our plugin."""
        checkpoint = self._checkpoint
        fused = defaultdict(list)
        for step in self._plan.steps:
            if roles.is_matrix(step.source.name, step.source.shape):
                fused[roles.fusion_group(step.source.name)].append(step)
        split = [step for steps in fused.values() if any(s.scheme for s in steps) for step in steps if not step.scheme]
        self._rule_out(
            split, "unquantized, but fused by vLLM and SGLang with quantized layers; give --ignore the whole group."
        )
        self._rule_out(
            (step for step in self._experts if step.mixes_gate_and_up),
            "some blocks hold both gate rows and up rows, which vLLM cannot load; use --block channel, "
            "--scheme mxfp8 or int8-rotated, or --aligned-only, which leaves them unquantized.",
        )
        self._rule_out(
            (step for step in self._quantized if families.is_conv1d(step.source.name, checkpoint.config)),
            "quantized Conv1D layers are read by fp8linear.load_model only, not by vLLM or stock transformers.",
        )
        if families.is_family(checkpoint.config, "dory"):
            self._rule_out(
                (step for step in self._quantized if step.block[0] > 1),
                "vLLM loads this family only with a scale for each row; use --block channel or --scheme mxfp8.",
            )
        misread = defaultdict(list)
        for step in self._quantized:
            if step.scheme and (reason := engines.why_misread(checkpoint, step.source, step.scheme, step.block)):
                misread[reason].append(step)
        for reason, steps in misread.items():
            self._rule_out(steps, f"{reason}, so do NOT serve this with vLLM; or leave them out of --include.")
        self._rule_out(
            (step for step in self._plan.steps if step.stored and step.stored.chunks > 1),
            "the rows keep the source's order, a chunk for each KV head, which vLLM reads only from fp8-block. "
            "Do NOT serve this with vLLM.",
        )

    @property
    def _experts(self) -> list[Step]:
        return [step for step in self._quantized if roles.expert_block(step.source.name)]

    def _warn(self, steps: Iterable[Step], what: str) -> bool:
        names = [roles.layer_name(step.source.name) for step in steps]
        if names:
            self.warnings.append(f"{some(names)}: {what}")
        return bool(names)

    def _rule_out(self, steps: Iterable[Step], what: str) -> None:
        if self._warn(steps, what):
            self._servable = False


def some(names: list[str]) -> str:
    """The first name, and how many follow it."""
    return names[0] + (f" and {len(names) - 1} more" if names[1:] else "")


def _is_usual(name: str, shape: tuple[int, ...]) -> bool:
    return roles.is_projection(name, shape) and not sensitive_role(roles.layer_name(name))
