"""Problems whose scales differ by row and by block, and the element-by-element check of a result."""

import torch

import fp8linear as fl
from fp8linear import reference

FP8 = torch.float8_e4m3fn


def uneven(rows, columns, device, dtype=torch.bfloat16):
    """Normal values whose magnitude changes from row to row, and from one block of either axis to the next."""

    def factors(count, run):
        return (torch.rand(count // run + 1, device=device) * 3 - 1.5).exp2().repeat_interleave(run)[:count]

    values = torch.randn(rows, columns, device=device)
    return (values * (factors(rows, 1) * factors(rows, 128))[:, None] * factors(columns, 128) / 4).to(dtype)


def ones_layer(scales, n, k, device, **options):
    """Every code is 1.0, so that the output shows which scales were used."""
    codes = torch.ones(n, k, device=device).to(FP8)
    return fl.BlockFP8Linear.from_quantized(codes, torch.as_tensor(scales).to(device), **options)


def assert_product(result, x, weight, bias=None, start=None):
    """Every element is the FP64 product of the same quantized operands, but for accumulation and one rounding."""
    if not isinstance(x, fl.Quantized):
        x = reference.quantize_activations(x.reshape(-1, x.shape[-1]), weight.scheme, weight.offset)
    exact = reference.matmul(x, weight, bias, torch.float64) + (0 if start is None else start.double())
    magnitude = x.dequantize(torch.float64).abs() @ weight.dequantize(torch.float64).abs().T
    # Hopper's FP8 tensor cores keep about 14 bits within a group; everything else sums in FP32 or exactly.
    accumulation = 2.0**-10 if result.is_cuda and weight.codes.dtype == FP8 else 2.0**-19
    info = torch.finfo(result.dtype)
    bound = accumulation * magnitude + 0.51 * info.eps * (exact.abs() + info.smallest_normal)
    wrong = ~((result.reshape(exact.shape).double() - exact).abs() <= bound)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.numel()} elements are wrong, first {wrong.nonzero()[0].tolist()}"


def assert_same(a, b):
    """Two `Quantized` hold the same bytes."""
    assert (a.block, a.offset, a.codes.dtype) == (b.block, b.offset, b.codes.dtype)
    assert torch.equal(a.codes.view(torch.uint8).cpu(), b.codes.view(torch.uint8).cpu())
    assert torch.equal(a.scales.cpu(), b.scales.cpu())


class Guarded:
    """An output full of NaN, between two bands that nothing may write."""

    BAND = 4096

    def __init__(self, m, n, dtype, device):
        self._whole = torch.full((m * n + 2 * self.BAND,), 7.0, dtype=dtype, device=device)
        self.out = self._whole[self.BAND : -self.BAND].view(m, n).fill_(float("nan"))

    def assert_intact(self):
        assert (self._whole[: self.BAND] == 7).all()
        assert (self._whole[-self.BAND :] == 7).all()
