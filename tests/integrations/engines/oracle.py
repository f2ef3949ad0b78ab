"""What an engine should answer: the same checkpoint in transformers, on the CPU, on the reference path.

It shares no code with the plugin. The two cannot agree exactly: they round to 16 bits at different places, a value
that crosses the midpoint of two FP8 codes moves by up to an eighth, and later layers pass that on.
"""

import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file

import fp8linear as fl
from fp8linear import ops
from fp8linear.checkpoint.dialects import ACTIVATION_SCALE_NAMES, SCALE_NAMES, find_dialect
from fp8linear.nn.linear import layer_class
from fp8linear.paths import PATHS
from fp8linear.quant import reencoding, reference
from fp8linear.quant.blocks import weight_block
from fp8linear.quant.schemes import INT8_ROTATED

from . import checkpoints


class Answer(NamedTuple):
    """A prompt with its continuation. `logprobs[i]` holds the likeliest candidates for `tokens[i + 1]`."""

    tokens: list[int]
    prompt_length: int
    logprobs: list[dict[int, float]]


class Distance(NamedTuple):
    """Root mean square differences of log-probabilities, as shares of their spread over the vocabulary."""

    prefill: float
    decode: float
    worst_token: float

    def __str__(self):
        return ", ".join(f"{name} {value:.4f}" for name, value in self._asdict().items())


class Oracle:
    def __init__(self, folder, options=None, adapter=None, path="reference"):
        """`options` are the plugin's. Weights and activations are rounded as `path` rounds them."""
        from transformers import AutoModelForCausalLM

        (config, tensors), options = checkpoints.read(folder), options or {}
        weights = _take_weights(config, tensors, options.get("scheme", "fp8-block"), options.get("block"))
        tensors |= {f"{name}.weight": weight.dequantize() for name, weight in weights.items()}
        config.pop("quantization_config", None)
        with tempfile.TemporaryDirectory() as scratch:
            checkpoints.write(Path(scratch), config, {name: t.float() for name, t in tensors.items()})
            self.model = AutoModelForCausalLM.from_pretrained(scratch, dtype=torch.float32)
        weights = {name.replace("model.language_model.", "model."): weight for name, weight in weights.items()}
        if "lm_head" in options.get("include", ()) and "lm_head" not in weights:
            weights["lm_head"] = fl.quantize(self.model.lm_head.weight, "int8-rotated", block="channel")
        self.layers = {}
        for name, module in list(self.model.named_modules()):
            if f"{name}.0.down_proj" in weights and name.endswith("experts"):
                self.model.set_submodule(name, _ExpertByExpert(module))
        for name, module in list(self.model.named_modules()):
            if name in weights:
                weight = weights[name]
                is_reencoded = PATHS[path].held_scheme(weight.scheme) != weight.scheme
                if options.get("scheme") == "int8-rotated" and not weight.rotated:
                    weight = reencoding.as_rotated(weight, weight_block(INT8_ROTATED, options.get("block")))
                else:
                    weight = reencoding.as_rotated(weight) if is_reencoded else PATHS[path].adapt(weight)
                self.layers[name] = layer_class(weight.scheme)(weight, module.bias, path="reference")
                if ops.linear.takes_plain_input(path, weight.scheme):
                    self.layers[name].register_forward_hook(
                        partial(_as_on_path, PATHS[path].token_scheme(weight.scheme))
                    )
                self.model.set_submodule(name, self.layers[name])
        if adapter is not None:
            self._adapt(load_file(adapter / "adapter_model.safetensors"))

    @torch.no_grad()
    def logprobs(self, tokens):
        return self.model(torch.tensor([tokens]), use_cache=False).logits[0].float().log_softmax(-1)

    def distance(self, answers):
        squares, generated, spreads = [], [], []
        for answer in answers:
            expected = self.logprobs(answer.tokens[:-1])
            spreads.append(expected.var(-1))
            for position, (row, found) in enumerate(zip(expected, answer.logprobs, strict=True)):
                squares.append((row[list(found)] - torch.tensor(list(found.values()))).square().mean())
                generated.append(position >= answer.prompt_length)
        squares, generated = torch.stack(squares) / torch.cat(spreads).mean(), torch.tensor(generated)
        shares = squares[~generated].mean(), squares[generated].mean(), squares.max()
        return Distance(*(share.sqrt().item() for share in shares))

    @contextmanager
    def doubled_scale(self, layer, block=(0, 0)):
        """Meanwhile the model is wrong by a factor of two in one 128×128 block of one layer, or in 128 whole rows."""
        original = self.layers[layer]
        weight = original.quantized()
        scales = weight.scales.clone()
        down, across = (max(1, 128 // size) for size in weight.block)
        chosen = scales[block[0] * down :, block[1] * across :][:down, :across]
        chosen += 1 if scales.dtype == torch.uint8 else chosen.clone()
        wrong = type(original).from_quantized(weight.codes, scales, original.bias, path="reference")
        wrong._forward_hooks = original._forward_hooks
        self.model.set_submodule(layer, wrong)
        try:
            yield
        finally:
            self.model.set_submodule(layer, original)

    @contextmanager
    def negated_expert(self):
        """Meanwhile the last routed expert's results have the wrong sign."""
        layer = [layer for name, layer in self.layers.items() if ".experts." in name][-1]
        with layer.register_forward_hook(lambda _, inputs, out: -out):
            yield

    def _adapt(self, adapter):
        for name, layer in self.layers.items():
            down, up = (adapter[f"base_model.model.{name}.lora_{side}.weight"].float() for side in "AB")
            layer.register_forward_hook(lambda _, inputs, out, delta=up @ down: out + inputs[0] @ delta.T)


class _ExpertByExpert(torch.nn.ModuleList):
    """Routed experts as linear layers under a checkpoint's names, which the oracle then replaces like any others."""

    def __init__(self, stacked):
        super().__init__(
            torch.nn.ModuleDict({f"{part}_proj": torch.nn.Linear(1, 1, bias=False) for part in ("gate", "up", "down")})
            for _ in stacked.down_proj
        )

    def forward(self, x, ids, weights):
        return sum(
            expert.down_proj(torch.nn.functional.silu(expert.gate_proj(x)) * expert.up_proj(x))
            * (weights * (ids == index)).sum(1, keepdim=True)
            for index, expert in enumerate(self)
        )


def _as_on_path(tokens, layer, inputs, out):
    x, weight = inputs[0].flatten(0, -2), layer.quantized()
    x = reference.as_multiplied(x, weight, tokens, torch.float32)
    return torch.nn.functional.linear(x, weight.scaled_codes(), layer.bias).view_as(out)


def _take_weights(config, tensors, scheme, block):
    """Each quantized layer's weight by name. The scales leave `tensors`."""
    dialect = find_dialect(config)
    if dialect is None:
        names = filter(checkpoints.is_projection, tensors)
        return {name.removesuffix(".weight"): fl.quantize(tensors[name], scheme, block=block) for name in names}
    weights = {}
    for name in list(tensors):
        layer, _, leaf = name.rpartition(".")
        if leaf in SCALE_NAMES:
            weights[layer] = dialect.encoding_of(layer).decode(tensors[f"{layer}.weight"], tensors.pop(name))
        elif leaf in ACTIVATION_SCALE_NAMES:
            del tensors[name]
    return weights
