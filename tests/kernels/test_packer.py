"""The kernel that packs for `matmul` must give the bytes of `ops.pack`, wherever the operand's own bytes lie."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fp8linear as fl
from fp8linear import ops
from fp8linear.kernels import packer
from fp8linear.ops import matmul
from fp8linear.quant.schemes import SCHEMES

from ..support.chips import on_each_machine, use_path
from ..support.oracle import assert_product, uneven
from ..support.sass import disassemble_all, disassemble_with, needs_compiler, needs_nvrtc

sizes = st.one_of(st.integers(1, 300), st.sampled_from([16, 48, 128, 256, 640]))
starts = st.one_of(st.just(0), st.integers(1, 200), st.sampled_from([16, 64, 128]))
VIEWS = {
    "as it is": lambda matrix: matrix,
    "contiguous": lambda matrix: matrix.contiguous(),
    "transposed": lambda matrix: matrix.T.contiguous().T,
    "every other": lambda matrix: torch.stack([matrix, matrix.flip(0)], 2)[..., 0],
}
views = st.sampled_from(list(VIEWS))


@on_each_machine
@pytest.mark.parametrize(
    ("path", "scheme"),
    [*(("hopper", name) for name in SCHEMES if name != "mxfp8"), *(("weight-only", name) for name in SCHEMES)],
)
@settings(max_examples=25)
@given(data=st.data(), n=sizes, k=sizes, row=starts, column=starts, of_codes=views, of_scales=views)
def test_a_view_of_a_shard(device, path, scheme, data, n, k, row, column, of_codes, of_scales):
    with pytest.MonkeyPatch.context() as patch:
        use_path(patch, device, path)
        block = data.draw(st.sampled_from(SCHEMES[scheme].blocks))
        whole = fl.quantize(uneven(row + n, column + k + 16, device), scheme, block=block)
        shard = replace(whole.rows(row, row + n).columns(column, column + k), run=1)
        codes = VIEWS[of_codes](shard.codes.view(torch.uint8)).view(shard.codes.dtype)
        view = replace(shard, codes=codes, scales=VIEWS[of_scales](shard.scales))
        pack, key = matmul.bind(view.scheme, view.grid, view.device, False, path, False, None)
        *expected, layout = ops.pack(shard, path=path, exact=True)
        assert isinstance(pack, packer.Packer)
        assert key == layout.key
        for result, wanted in zip(pack(view), expected, strict=True):
            assert torch.equal(result, wanted.flatten().view(torch.uint8))


@on_each_machine
def test_each_call_follows_its_operand_and_the_forced_path(monkeypatch, device):
    use_path(monkeypatch, device, "hopper")
    x, weight, other = uneven(5, 300, device), *(fl.quantize(uneven(70, 300, device), "fp8-block") for _ in range(2))
    assert_product(fl.matmul(x, weight), x, weight, path="hopper")
    weight.codes.copy_(other.codes), weight.scales.copy_(2 * other.scales)
    assert_product(fl.matmul(x, weight), x, weight, path="hopper")
    monkeypatch.setenv("FP8LINEAR_PATH", "weight-only")
    assert_product(fl.matmul(x, weight), x, weight, path="weight-only")


@pytest.mark.gpu
@pytest.mark.parametrize("m", [3, 300])
def test_a_cuda_graph_packs_again(m):
    x, weight, other = (
        uneven(m, 1024, "cuda"),
        *(fl.quantize(uneven(2048, 1024, "cuda"), "fp8-block") for _ in range(2)),
    )
    fl.matmul(x, weight)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = fl.matmul(x, weight)
    weight.codes.copy_(other.codes), weight.scales.copy_(other.scales)
    graph.replay()
    assert_product(result, x, other)


@needs_compiler
@needs_nvrtc("12.6")
def test_the_kernel_moves_vectors_and_does_not_spill():
    sources = [packer.source_for(target) for target in ("sm_80", "sm_90")]
    for machine in (*disassemble_all(sources).values(), *disassemble_with("12.6", sources).values()):
        assert (machine.stack_bytes, machine.count(r"LDG\.E\.EF\.128"), machine.count(r"STG\.E\.128")) == (0, 1, 1)
