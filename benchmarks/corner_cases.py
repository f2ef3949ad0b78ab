"""What `corners.py` times: calls that users make, at sizes that no kernel was tuned for."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

Interface = Literal["module", "compile", "matmul", "matmul of codes", "matmul of a transpose"]

VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "": lambda x: x,
    "half of each row": lambda x: torch.cat([x, x], -1)[..., x.shape[-1] :],
    "rows that start unaligned": lambda x: functional.pad(x, (1, 0))[..., 1:],
    "column-major": lambda x: x.mT.contiguous().mT,
    "sequence first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "without the first token": lambda x: functional.pad(x, (0, 0, 1, 0))[:, 1:],
}
"""The same values, laid out as the operator before a layer may leave them."""


class Subject(NamedTuple):
    """A module, and the inputs to time it on."""

    name: str
    build: Callable[[], nn.Module]
    width: int
    batches: Sequence[tuple[int, ...]]  # each input's shape, but for the width
    views: Sequence[str] = ("",)
    dtype: torch.dtype = torch.bfloat16
    interface: Interface = "module"


class DiffusionBlock(nn.Module):
    """A block of a diffusion transformer. The time step, one token for each image, shifts, scales and gates it."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.modulation = heads, nn.Linear(width, 6 * width)
        self.to_q, self.to_k, self.to_v, self.to_out = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(functional.silu(x[:, :1])).chunk(6, -1)
        normed = functional.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift
        q, k, v = (
            to(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2) for to in (self.to_q, self.to_k, self.to_v)
        )
        x = x + gate * self.to_out(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + mlp_gate * self.mlp(functional.layer_norm(x, x.shape[-1:]) * (1 + mlp_scale) + mlp_shift)


def _bert_layer(width: int) -> nn.Module:
    from transformers.models.bert.modeling_bert import BertConfig, BertLayer

    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 64}
    return BertLayer(BertConfig(**sizes, attn_implementation="sdpa"))


def _layer(n: int, k: int, *tokens: int, bias: bool = False) -> Subject:
    return Subject(f"{n}×{k}{' with a bias' * bias}", partial(nn.Linear, k, n, bias), k, [(m,) for m in tokens])


def _diffusion(model: str, width: int, heads: int, *batches: tuple[int, ...]) -> Subject:
    return Subject(f"a block of {model}'s size", partial(DiffusionBlock, width, heads), width, batches)


def _bert(model: str, width: int, *batches: tuple[int, ...]) -> Subject:
    return Subject(f"a layer of {model}", partial(_bert_layer, width), width, batches)


_STRIDED = _layer(3584, 3584)._replace(batches=[(2, 3), (3, 1111)], views=list(VIEWS))
_PRODUCTS = _layer(3584, 3584, 7, 3000), _layer(640, 896, 450)
_TORCH_ENCODER = partial(nn.TransformerEncoderLayer, 1024, 16, 4096, batch_first=True)

GROUPS: dict[str, Sequence[Subject]] = {
    "biases": [
        _layer(4608, 3584, 3, 150, 5000, bias=True),
        _layer(1152, 896, 5, 700, 40_000, bias=True),
        _layer(384, 1536, 90, 20_000, bias=True),
    ],
    "fp16": [
        each._replace(dtype=torch.float16)
        for each in (_layer(11008, 4096, 2, 77, 2500), _layer(1280, 5120, 9, 1500, bias=True))
    ],
    "odd": [
        _layer(4099, 4096, 3, 300, 3000),
        _layer(4096, 4099, 3, 300, 3000),
        _layer(2880, 2880, 3, 300, 3000),
        _layer(1000, 1000, 20, 9000),
        _layer(50257, 768, 4, 600),
    ],
    "strided": [_STRIDED],
    "matmul": [
        each._replace(interface=kind)
        for kind in ("matmul", "matmul of codes", "matmul of a transpose")
        for each in _PRODUCTS
    ],
    "diffusion": [
        _diffusion("DiT-XL", 1152, 16, (2, 256), (8, 1024)),
        _diffusion("FLUX", 3072, 24, (1, 1101), (1, 4608)),
    ],
    "encoder": [
        _bert("BERT-base", 768, (1, 19), (64, 384)),
        _bert("MiniLM", 384, (32, 70)),
        Subject("nn.TransformerEncoderLayer", _TORCH_ENCODER, 1024, [(1, 50), (16, 500)]),
    ],
    # Inductor compiles in one thread, so each of these has a process of its own.
    "compiled-diffusion": [_diffusion("FLUX", 3072, 24, (1, 4608))._replace(interface="compile")],
    "compiled-encoder": [_bert("BERT-base", 768, (64, 384))._replace(interface="compile")],
    "compiled-layer": [_layer(3584, 3584, 7)._replace(interface="compile")],
}
