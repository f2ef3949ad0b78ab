"""Multiply quantized tensors without a model. Uses a GPU if there is one."""

import torch

import fp8linear as fl

device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(40, 1000, device=device, dtype=torch.bfloat16)
w = torch.randn(300, 1000, device=device, dtype=torch.bfloat16)
exact = x.float() @ w.float().T

tokens = fl.quantize(x, "fp8-block", block=(1, 128))
weight = fl.quantize(w, "fp8-block")

once = fl.matmul(tokens, weight)
layer = fl.BlockFP8Linear(weight)  # packs the weight once, for many calls
total = torch.zeros_like(exact)
for _ in range(2):
    fl.matmul(tokens, weight, out=total, accumulate=True)

print("path:", layer.path)
for name, result in (("matmul", once), ("layer", layer(x)), ("accumulated", total / 2)):
    print(f"{name}: error {(result - exact).norm() / exact.norm():.1%}")
