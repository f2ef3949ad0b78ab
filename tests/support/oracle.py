"""Problems whose scales differ by row and by block, and the element-by-element check of a result."""

import torch

import fp8linear as fl
from fp8linear.paths import PATHS
from fp8linear.quant.schemes import CHANNEL

from .rounding import as_multiplied, takes_one_scale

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


def held(weight):
    """What a layer on the weight's device holds in its place: the weight itself, unless the path re-encodes it."""
    return PATHS[fl.select_path(weight.scheme, device=weight.device).name].adapt(weight)


def assert_product(result, x, weight, bias=None, start=None, path="auto", batch_invariant=False):
    """Every element is the FP64 product of the operands as `path` takes them, but for accumulation and one rounding."""
    path = fl.select_path(weight.scheme, device=result.device, path=path).name
    if isinstance(x, fl.Quantized):
        a, per_token = x.scaled_codes(torch.float64), x.block == weight.block == CHANNEL
    else:
        x, tokens = x.reshape(-1, x.shape[-1]), PATHS[path].token_scheme(weight.scheme)
        per_token = takes_one_scale(len(x), weight, batch_invariant)
        a = as_multiplied(x, weight, tokens, per_token)
    b = weight.scaled_codes(torch.float64)
    exact = a @ b.T + sum(term.double() for term in (bias, start) if term is not None)
    magnitude = a.abs() @ b.abs().T
    # FP8 tensor cores keep about 14 bits of a running sum, which is one K block's, or the whole row's if nothing scales
    # the K blocks. All else sums in FP32 or exactly.
    accumulation = 2.0**-19
    if path not in ("ampere", "weight-only", "reference") and weight.codes.dtype == FP8:
        accumulation = 2.0**-9 if per_token else 2.0**-10
    info = torch.finfo(result.dtype)
    bound = accumulation * magnitude + 0.51 * info.eps * (exact.abs() + info.smallest_normal)
    wrong = ~((result.reshape(exact.shape).double() - exact).abs() <= bound)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.numel()} elements are wrong, first {wrong.nonzero()[0].tolist()}"


def assert_same(a, b):
    """Two `Quantized` hold the same bytes."""
    assert (a.scheme, a.block, a.offset, a.margins) == (b.scheme, b.block, b.offset, b.margins)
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


def assert_gemm(gemm, x, weight, packed, bias, path, config):
    """`gemm.linear` gives the product and writes nothing else. A failure names the config."""
    guarded = Guarded(len(x), weight.shape[0], x.dtype, x.device)
    gemm.linear(x, *packed, bias, guarded.out)
    try:
        assert_product(guarded.out, x, weight, bias, path=path)
        guarded.assert_intact()
    except AssertionError as error:
        error.add_note(f"{config} with {len(x)} tokens and {weight.shape[0]} rows")
        raise
