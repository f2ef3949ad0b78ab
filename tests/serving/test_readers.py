"""Which layers' weights a model's own code reads."""

import pytest
import torch
from torch import nn

from fp8linear.serving.readers import weights_read


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj, self.out = nn.Linear(2, 2), nn.Linear(2, 2)
        self.dtype = self.proj.weight.dtype


class Model(Block):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block()])

    def load_weights(self, tensor):
        self.proj.weight.data.copy_(tensor)


class Multiplies(Model):
    def forward(self, x):
        return x @ self.proj.weight.T


class Overrides(Multiplies):
    def forward(self, x):
        return self.proj(x)


class Casts(Model):
    @property
    def kind(self):
        return self.out.weight.dtype


class Stacks(Model):
    def process_weights_after_loading(self):
        self.stacked = torch.stack([block.out.weight for block in self.blocks[:1]])


class Chooses(Model):
    def forward(self, x):
        if self.is_plain:
            x = x @ self.proj.weight.T
        if not self.is_plain:
            return self.out(x.to(self.out.weight.device))
        return x @ self.out.weight.T


@pytest.mark.parametrize(
    ("kind", "guarded", "expected"),
    [
        (Model, (), {}),
        (Multiplies, (), {"proj": "Multiplies.forward"}),
        (Multiplies, ["forward"], {}),
        (Overrides, (), {}),
        (Casts, (), {"out": "Casts.kind"}),
        (Stacks, (), dict.fromkeys(["out", "blocks.0.out"], "Stacks.process_weights_after_loading")),
        (Chooses, (), {}),
    ],
)
def test_only_a_read_that_the_model_cannot_avoid_counts(kind, guarded, expected):
    model = kind()
    names = {layer: name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    assert {names[layer]: reader for layer, reader in weights_read(model, names, guarded).items()} == expected
