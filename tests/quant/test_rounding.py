"""The package's rounding of inputs agrees with the tests' own, which the kernels' results are checked by."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fp8linear as fl
from fp8linear.quant import reference
from fp8linear.quant.schemes import SCHEMES

from ..support.oracle import uneven
from ..support.rounding import as_multiplied


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
@given(start=st.integers(0, 200), k=st.integers(1, 300), outlier=st.floats(0, 2.0**20))
def test_both_round_a_shards_tokens_alike(scheme, start, k, outlier):
    weight, x = fl.quantize(uneven(1, start + k, "cpu"), scheme).columns(start, start + k), uneven(9, k, "cpu")
    x[0], x[1, 0] = 0, outlier
    for per_token in (False, True) if start == 0 and scheme.name != "mxfp8" else (False,):
        expected = as_multiplied(x, weight, scheme, per_token)
        assert torch.equal(reference.as_multiplied(x, weight, scheme, torch.float64, per_token), expected)
