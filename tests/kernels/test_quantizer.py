"""The kernels that quantize tokens, in each way that they share tokens out among thread blocks."""

import pytest
import torch

from fp8linear.paths import PATHS
from fp8linear.quant import reference
from fp8linear.quant.schemes import CHANNEL, SCHEMES

from ..support.chips import on_each_machine, use_path
from ..support.oracle import uneven


@on_each_machine
@pytest.mark.parametrize(
    ("scheme", "block", "m", "k"),
    [
        ("int8-rotated", CHANNEL, 1027, 256),  # eight tokens in a block, and three in the last
        ("fp8-block", CHANNEL, 259, 1320),  # two of three warps each
        ("int8-rotated", (1, 128), 5, 1320),  # the last block has idle warps
        ("fp8-block", (1, 128), 259, 1024),
    ],
)
def test_the_bytes_are_those_of_the_reference(monkeypatch, device, scheme, block, m, k):
    use_path(monkeypatch, device, "hopper")
    x = uneven(m, k, device)
    x[1, 5] = float("nan")
    got = PATHS["hopper"].quantize_activations(x, SCHEMES[scheme], 0, block)
    expected, others = reference.quantize_activations(x, SCHEMES[scheme], 0, block), torch.arange(m) != 1
    assert got.scales[1, 0].isnan()
    assert torch.equal(got.scales[others], expected.scales[others])
    assert torch.equal(got.codes.view(torch.uint8)[others], expected.codes.view(torch.uint8)[others])
