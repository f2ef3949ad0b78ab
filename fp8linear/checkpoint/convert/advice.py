"""What to tell the user about a planned conversion: what would surprise them later, and how to load the result."""

import shlex
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ...quant.schemes import CHANNEL, FP8_BLOCK, MXFP8
from ..architecture import families, roles
from ..folder.kinds import FolderKind
from ..read.reader import Checkpoint
from ..write.engines import Target
from ..write.formats import Format
from .plan import ConversionPlan, Step


class Advice:
    """`target` is None for a plan that dequantizes."""

    def __init__(self, checkpoint: Checkpoint, plan: ConversionPlan, target: Target | None) -> None:
        self.warnings: list[str] = []
        self._checkpoint, self._plan, self._target = checkpoint, plan, target
        self._quantized = [step for step in plan.steps if step.scheme]
        self._servable = _is_language_model(checkpoint)
        unknown = (step for step in plan.steps if step.left_because == roles.UNKNOWN_EXPERTS)
        self._warn(unknown, f"{roles.UNKNOWN_EXPERTS}; NOT quantized.")
        if checkpoint.kind.has_engines:
            if target is not None and plan.format is not None:
                self._warn_of_stock_engines(target, plan.format)
            self._warn_of_vllm()

    def serve_command(self, dest: Path) -> str | None:
        """The command that serves the result with vLLM, unless we know that it will not work."""
        flags = " --quantization fp8linear" * (self._target is not None)
        flags += " --trust-remote-code" * ("auto_map" in self._checkpoint.config)
        return f"vllm serve {shlex.quote(str(dest))}{flags}" if self._servable else None

    def load_code(self, dest: Path) -> list[str]:
        """The lines of Python that load the result."""
        kind, config, folder = self._checkpoint.kind, self._checkpoint.config, repr(str(dest))
        name = config.get("_class_name")
        if kind is FolderKind.TRANSFORMERS and "auto_map" in config:  # `load_model` runs no code of the model's own
            return [f"fp8linear.load_weights(model, {folder})  # into a model that its own code has built"]
        if kind is FolderKind.TRANSFORMERS:
            return [f"model = fp8linear.load_model({folder})"]
        if kind is FolderKind.DIFFUSERS and isinstance(name, str) and name.isidentifier():
            if self._target is None:
                return [f"model = diffusers.{name}.from_pretrained({folder})"]
            build = f"diffusers.{name}.from_config(diffusers.{name}.load_config({folder}))"
            return [
                f"with accelerate.init_empty_weights(): model = {build}",
                f"fp8linear.load_weights(model, {folder})",
            ]
        return [f"fp8linear.load_weights(model, {folder})  # into the module that these weights came from"]

    def _warn_of_stock_engines(self, target: Target, form: Format) -> None:
        """What fp8linear reads and others refuse."""
        scheme, block = target
        if form.is_ours:
            self.warnings.append(
                f"No stock engine reads {form.method}; use fp8linear.load_model or fp8linear's vLLM plugin."
            )
            return
        if scheme == FP8_BLOCK and block != CHANNEL and families.is_family(self._checkpoint.config, "mistral3"):
            self.warnings.append("Stock vLLM cannot load block scales into this family; it needs fp8linear's plugin.")
        ragged = [step for step in self._quantized if step.is_ragged]
        self._warn(
            ragged,
            f"not a whole number of {block[0]}×{block[1]} blocks. fp8linear reads such layers, but stock engines may "
            f"refuse them. They read {'--scheme fp8-block ' * (scheme == MXFP8)}--block channel in any shape.",
        )
        barred = set(form.misread_by_transformers) - {step.source.name for step in ragged}
        self._warn(
            (step for step in self._quantized if step.source.name in barred),
            "stock transformers cannot read these, and will refuse the model; import fp8linear before loading it.",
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


def _is_language_model(checkpoint: Checkpoint) -> bool:
    """Whether this is the kind of model that vLLM serves, with code of its own or with that of transformers."""
    config = checkpoint.config
    if checkpoint.kind is FolderKind.MISTRAL:  # we know the names that vLLM gives the layers only for dense text models
        return not any(config.get(key) for key in ("moe", "vision_encoder", "multimodal"))
    return families.generates(config) and not config.get("is_encoder_decoder")
