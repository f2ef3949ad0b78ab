"""The check of a router's rule in our kernels. It runs on the layer's own experts, in each place that can choose."""

from collections.abc import Iterator, Sequence

import torch

from ...kernels.moe.problem import Choices, ExpertsLayer, Logits, Projection
from .problems import Answer, Chooser, Problem

_SLACK = 2**-6  # of a token's largest result; the two calls differ only in the last bits of the router's weights


class RouterProblem(Problem):
    """From the logits, a layer must give what it gives from the ids and weights that PyTorch finds."""

    is_large = False

    def __init__(self, up: Projection, down: Projection, batches: Sequence[int], corrects: bool) -> None:
        self.name, self.device = "the choice of experts", up.codes.device
        self._weights, self._batches, self._corrects = (up, down), batches, corrects

    def answers(self, layer: ExpertsLayer) -> Iterator[Answer]:
        signature, layout, choose, most = layer.signature, layer.layout, Chooser(), max(self._batches)
        assert signature.router
        ids = signature.known_ids
        tokens = choose([-0.5, -0.25, 0.25, 0.5], most, layout.hidden).to(self.device, signature.dtype)
        logits = choose([each / 64 for each in range(-128, 128)], most, ids).to(self.device, signature.router.dtype)
        correction = choose([each / 1009 for each in range(200)], ids).to(self.device) if self._corrects else None
        expert_map = (torch.arange(ids, device=self.device) % layout.experts).int()
        chosen, weights = signature.router.choose(logits, signature.top_k, correction)
        for m in self._batches:
            x, (result, wanted) = tokens[:m], tokens.new_full((2, m, layout.hidden), torch.nan)
            layer.run_from_logits(x, Logits(logits[:m], correction, None, expert_map), *self._weights, result)
            layer.run(x, Choices(chosen[:m].contiguous(), weights[:m].float(), expert_map), *self._weights, wanted)
            slack = _SLACK * wanted.float().abs().amax(1, keepdim=True)
            yield Answer(f"{m} tokens", result, wanted - slack, wanted + slack)
