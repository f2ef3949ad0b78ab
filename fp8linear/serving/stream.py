"""A quantized checkpoint's tensors on their way into a model's `load_weights`, before any model code has seen them."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from ..checkpoint.architecture import families, roles
from ..checkpoint.dialects import CODE_DTYPES, SCALE_NAMES, Dialect, Encoding, unguarded
from ..checkpoint.dialects.torchao import usual_name
from ..checkpoint.read.companions import Companion, Companions, Meaning, check_zero_point, unknown_companion
from ..checkpoint.read.weights import dequantize
from ..errors import Error, about

Tensors = Iterable[tuple[str, Tensor]]

_SCALE_ENDINGS = tuple(
    ending for leaf in SCALE_NAMES for ending in (f".{leaf}", f"proj_{leaf}", f"proj{leaf.removeprefix('weight')}")
)


def are_scales(name: str) -> bool:
    """Fused experts have no `.weight`: `down_proj` has `down_proj_scale`."""
    return name.endswith(_SCALE_ENDINGS)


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
        self._beside_widened = self._beside_served = Companions(())
        self._applied: set[str] = set()
        self.codes: dict[str, Tensor] = {}  # these two hold whichever half of such a weight came first
        self.scales: dict[str, tuple[str, Tensor]] = {}

    def widen(self, weights: set[str]) -> None:
        self.widened |= weights
        self._beside_widened = Companions(self.widened)

    def settle(self, served: set[str], unread: dict[str, bool], read: set[str]) -> None:
        """After the first load: refuse what the model has passed over beside an 8-bit weight, now and in updates.

        `served` are the weights that it took, and `unread` says of each tensor that it skipped whether it is all zeros.
        """
        beside = Companions(served | self.widened)
        for name, is_zero in unread.items():
            match companion := beside.find(name):
                case Companion(meaning=Meaning.SCALES):
                    raise Error(
                        f"the engine's code for this model loads {companion.weights[0]} and drops the scales; "
                        'name that layer in the "ignore" option, which serves it in 16 bits'
                    )
                case Companion(meaning=Meaning.UNKNOWN):
                    raise unknown_companion(name)
                case Companion(meaning=Meaning.ZERO_POINT):
                    check_zero_point(name, torch.tensor(not is_zero))
        self._beside_served, self._applied = beside, read

    def adapt(self, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            name, tensor = usual_name(name) if self.dialect.method == "torchao" else name, unguarded(tensor)
            if self.drops_head and name.startswith("lm_head.weight"):
                continue
            if name not in self._applied and (companion := self._beside_served.find(name)):
                if companion.meaning == Meaning.UNKNOWN:
                    raise unknown_companion(name)
                if companion.meaning == Meaning.ZERO_POINT and not tensor.is_meta:
                    check_zero_point(name, tensor)
            weights = []
            match companion := self._beside_widened.find(name) if self.widened else None:
                case Companion(meaning=Meaning.SCALES):
                    weights = companion.weights
                    self.scales |= dict.fromkeys(weights, (name, tensor.clone()))  # the caller may reuse its buffer
                case Companion(meaning=Meaning.ZERO_POINT):
                    check_zero_point(name, tensor)
                case Companion(meaning=Meaning.UNUSED):
                    pass
                case _ if name in self.widened and tensor.dtype in CODE_DTYPES:
                    self.codes[name], weights = tensor.clone(), [name]
                case _ if are_scales(name):
                    yield self._renamed(name, tensor), tensor
                case _:
                    yield name, self._oriented(name, tensor) if tensor.dtype in CODE_DTYPES else tensor
            for weight in [each for each in weights if each in self.codes and each in self.scales]:
                values = dequantize(self.dialect, (weight, self.codes.pop(weight)), self.scales.pop(weight), self.dtype)
                yield weight, self._oriented(weight, values)

    def forget_halves(self) -> None:
        """After a failed update, whose codes must not meet the next one's scales."""
        self.codes, self.scales = {}, {}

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
