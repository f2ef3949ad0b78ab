"""A quantized checkpoint's tensors on their way into a model's `load_weights`, before any model code has seen them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import torch
from torch import Tensor

from ..checkpoint.architecture import families, roles
from ..checkpoint.dialects import ACTIVATION_SCALE_NAMES, CODE_DTYPES, SCALE_NAMES, Dialect, Encoding, unguarded
from ..checkpoint.dialects.torchao import usual_name
from ..errors import Error, about

Tensors = Iterable[tuple[str, Tensor]]


def weight_of(name: str, leaves: Iterable[str] = SCALE_NAMES) -> str | None:
    """The weight whose scales `name` would be. Fused experts have no `.weight`: `down_proj` has `down_proj_scale`."""
    for leaf in leaves:
        if name.endswith(f".{leaf}"):
            return name.removesuffix(leaf) + "weight"
        for ending in (f"_{leaf}", leaf.removeprefix("weight")):
            if ending.startswith("_") and name.endswith(f"proj{ending}"):
                return name.removesuffix(ending)
    return None


def owners_of(weight: str) -> list[str]:
    """What `weight_of` may give for this weight's scales, which can be called after a whole table or stack."""
    return [*roles.owner_names(weight), *([] if weight.endswith(".weight") else [f"{weight}.weight"])]


class Stream:
    """Gives scales the names that the layers have, and dequantizes the weights in `widened`. It also serves reloads."""

    gate_ends_inside_block = False  # in the model's 8-bit experts
    drops_head = False
    dots_stacked_scales = False  # the model knows `down_proj.weight_scale`, and not `down_proj_scale`

    def __init__(
        self, dialect: Dialect, scale_name: Callable[[Encoding], str], model_type: str, dtype: torch.dtype
    ) -> None:
        self.dialect, self.dtype, self._config = dialect, dtype, {"model_type": model_type}
        self._scale_names = {encoding: scale_name(encoding) for encoding in dialect.encodings}
        self.widened: set[str] = set()  # stored in 8 bits, and built in 16
        self._scaled: dict[str, list[str]] = {}  # those weights, by the name that their scales are called after
        self.codes: dict[str, Tensor] = {}  # these two hold whichever half of such a weight came first
        self.scales: dict[str, tuple[str, Tensor]] = {}

    def widen(self, weights: set[str]) -> None:
        self.widened = weights
        for weight in weights:
            for owner in owners_of(weight):
                self._scaled.setdefault(owner, []).append(weight)

    def adapt(self, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            tensor = unguarded(tensor)
            name = usual_name(name) if self.dialect.method == "torchao" else name
            if self.drops_head and name.startswith("lm_head."):
                continue
            owner = weight_of(name)
            weights = self._scaled.get(owner or "", [])
            if weights:
                self.scales |= dict.fromkeys(weights, (name, tensor))
            elif name in self.widened and tensor.dtype in CODE_DTYPES:
                self.codes[name], weights = tensor, [name]
            elif owner is not None:
                yield self._renamed(name, tensor), tensor
            elif not self.widened or weight_of(name, ACTIVATION_SCALE_NAMES) not in self._scaled:
                yield name, self._oriented(name, tensor) if tensor.dtype in CODE_DTYPES else tensor
            for weight in [each for each in weights if each in self.codes and each in self.scales]:
                with about(weight):
                    values = self._dequantize(weight, self.codes.pop(weight), *self.scales.pop(weight))
                yield weight, self._oriented(weight, values)

    def _oriented(self, name: str, weight: Tensor) -> Tensor:
        """GPT-2's 16-bit weights are K×N, so engines transpose them, but quantized ones are stored N×K already."""
        return weight.T if families.is_conv1d(name, self._config) else weight

    def _renamed(self, name: str, scales: Tensor) -> str:
        layer, _, leaf = name.rpartition(".")
        if self.gate_ends_inside_block and roles.expert_block(name) and roles.holds_gate_and_up(name):
            raise Error(
                f"{name} has blocks that cover both gate rows and up rows, and the engine would cut it in half; "
                'name "experts" in the "ignore" option to serve them in 16 bits, or serve the 16-bit checkpoint'
            )
        endings = ("proj_scale_inv", "proj_scale_rotated", *(["proj_scale"] if self.dots_stacked_scales else []))
        if leaf.endswith(endings):  # of fused experts
            stack, _, ending = name.rpartition("_scale")
            dotted = self._renamed(f"{stack}.weight_scale{ending}", scales)
            return dotted if self.dots_stacked_scales else "_".join(dotted.rsplit(".weight_", 1))
        encoding = self.dialect.encoding_of(layer) if leaf.startswith("weight_scale") else None
        if encoding is None or (encoding.granularity == "block" and scales.dim() < 2):  # an embedding table's
            return name
        with about(layer):
            encoding.check_scale_name(leaf)
        return f"{layer}.{self._scale_names[encoding]}"

    def _dequantize(self, name: str, codes: Tensor, scale_name: str, scales: Tensor) -> Tensor:
        if codes.dim() == 3:  # fused experts
            is_stacked = scales.shape[:1] == codes.shape[:1]
            values = codes.new_empty(codes.shape, dtype=self.dtype)
            for expert, matrix in enumerate(codes):
                values[expert] = self._dequantize(name, matrix, scale_name, scales[expert] if is_stacked else scales)
            return values
        expected = self.dialect.encoding_of(name.removesuffix(".weight")) or self.dialect.encoding
        for encoding in (expected, *self.dialect.encodings):
            with suppress(Error):
                encoding.check_scale_name(scale_name)
                with suppress(Error):
                    return encoding.decode(codes, scales).dequantize(self.dtype)
                if scales.dim() == 2 and not name.endswith(".weight"):  # some families' fused experts are K×N
                    return encoding.decode(codes.T, scales.T).dequantize(self.dtype).T
        expected.check_scale_name(scale_name)
        return expected.decode(codes, scales).dequantize(self.dtype)  # which raises the most telling error
