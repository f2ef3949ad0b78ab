"""Operands for the kernels of low-rank adapters, laid out as vLLM has them, and the check of a result."""

import torch
from torch.nn.functional import pad

from fp8linear.kernels.lora import Adapters, Assignment


def random_adapters(shape, dtype, device, count=2):
    def stack(rows, columns):
        return (torch.randn(count, 1, rows, columns) * columns**-0.5).to(device, dtype)

    return Adapters([stack(shape.rank, shape.k) for _ in shape.widths], [stack(n, shape.rank) for n in shape.widths])


def assigned(choices, adapters, device):
    """`choices` has each token's adapter, or -1. Groups that are not in use come last."""
    choices, order = torch.tensor(choices).sort(stable=True)
    used, counts = choices.unique(return_counts=True)
    spare = adapters + 1 - len(used)
    fields = order, pad(counts.cumsum(0), (1, spare)), pad(used, (0, spare), value=-1)
    return Assignment(*(each.to(device, torch.int32) for each in fields))


def assert_adapted(out, before, x, adapters, choices):
    """Each element may be off by one rounding of each value of h, and one of the result."""
    half_step = 0.501 * torch.finfo(x.dtype).eps
    for choice in set(choices):
        rows = [row for row, each in enumerate(choices) if each == choice]
        if choice < 0:
            assert torch.equal(out[rows], before[rows])
            continue
        terms, slack, tokens = [], [], x[rows].double()
        for a, b in zip(*adapters, strict=True):
            a, b = a[choice, 0].double(), b[choice, 0].double()
            terms.append(tokens @ a.T @ b.T)
            slack.append((half_step * (tokens @ a.T).abs() + 2**-20 * tokens.abs() @ a.abs().T) @ b.abs().T)
        exact, slack = before[rows] + torch.cat(terms, 1), torch.cat(slack, 1)
        assert ((out[rows] - exact).abs() <= slack + half_step * (exact.abs() + slack)).all()
