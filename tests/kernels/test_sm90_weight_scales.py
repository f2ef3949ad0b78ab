import torch
from hypothesis import given
from hypothesis import strategies as st

from fp8linear.kernels.sm90 import weight_scales


@given(n=st.integers(1, 1000), rows=st.sampled_from([16, 32, 64, 128]))
def test_each_rows_scale_is_where_the_kernels_look_for_it(n, rows):
    scales = torch.rand(3, -(-n // rows))
    memory, row = weight_scales.spread(scales, n, rows).flatten(), torch.arange(n)
    stride = weight_scales.stride(n, rows)
    assert len(memory) == 3 * stride
    assert torch.equal(memory[stride * torch.arange(3)[:, None] + row // weight_scales.RUN], scales[:, row // rows])
