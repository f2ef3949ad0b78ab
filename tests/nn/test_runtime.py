"""The kernels among their neighbours: graphs, streams, threads, other processes, and very large inputs."""

import threading

import pytest
import torch

import fp8linear as fl
from fp8linear import ops
from fp8linear.cuda import compiler
from fp8linear.ops.fused import can_fuse

from ..support.oracle import assert_product, uneven

pytestmark = pytest.mark.gpu


def make(n, k, scheme="fp8-block", device="cuda"):
    weight = fl.quantize(uneven(n, k, device) / k**0.5, scheme)
    layer = {"fp8-block": fl.BlockFP8Linear, "int8-block": fl.BlockInt8Linear}[scheme](weight)
    assert layer.path != "reference"
    return layer


def capture(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


@pytest.mark.parametrize("m", [8, 200])
def test_padding_rows_and_dirty_scratch_do_not_reach_real_rows(m):
    layer, x = make(576, 1536), uneven(m, 1536, "cuda")
    x[3:] = 0
    expected = layer(x)[:3]

    def after_dirtying():
        torch.full((2**19,), 0xFF, dtype=torch.uint8, device="cuda")  # the layer's scratch reuses this memory
        return layer(x)

    graph, y = capture(after_dirtying)
    x[3::2], x[4::2] = float("nan"), float("inf")
    graph.replay()
    assert torch.equal(y[:3], expected)


def test_a_captured_graph_sees_reloaded_weights():
    layer, x = make(256, 512), uneven(4, 512, "cuda")
    graph, y = capture(lambda: layer(x))
    for other in (make(256, 512), make(256, 512)):
        layer.load_state_dict(other.state_dict())
        graph.replay()
        assert torch.equal(y, other(x))


def fused_block(width):
    """A norm and a gated pair of layers, in four kernels."""
    packed = [ops.pack(fl.quantize(uneven(n, width, "cuda") / width**0.5, "fp8-block")) for n in (2 * width, width)]
    up, down = ((codes, scales, None, layout.key) for codes, scales, layout in packed)
    if not can_fuse("norm", up[-1], torch.bfloat16):
        pytest.skip("this path fuses nothing")
    gains = torch.ones(width, device="cuda", dtype=torch.bfloat16)

    def block(x):
        y, _ = torch.ops.fp8linear.norm_linear(x, x, gains, 1e-6, *up)
        return torch.ops.fp8linear.gate_linear(y, *down)

    return block


@pytest.mark.parametrize("m", [1, 16, 64, 256, 2048])
@pytest.mark.parametrize("fused", [False, True])
def test_a_chain_of_dependent_layers(m, fused):
    """Each kernel starts before the last has finished, and the allocator hands it the last one's memory."""
    layers, x = [fused_block(2048) if fused else make(2048, 2048) for _ in range(12)], uneven(m, 2048, "cuda")

    def chain(pause):
        y = x
        for layer in layers:
            y = layer(y)
            pause()
        return y

    graph, y = capture(lambda: chain(lambda: None))
    for _ in range(10):
        x.copy_(uneven(m, 2048, "cuda"))
        graph.replay()
        assert torch.equal(y, chain(torch.cuda.synchronize))
    assert y.isfinite().all()


@pytest.mark.parametrize("m", [1, 64, 1024])
@pytest.mark.parametrize("written", ["input", "codes", "scales"])
def test_right_after_a_kernel_that_wrote_an_operand(m, written):
    layer, other, x = make(4096, 4096), make(4096, 4096), uneven(m, 4096, "cuda")
    target, new = {
        "input": (x, uneven(m, 4096, "cuda")),
        "codes": (layer.packed_codes, other.packed_codes),
        "scales": (layer.packed_scales, other.packed_scales),
    }[written]
    versions, expected = [new, target.clone()], []
    for version in versions:
        target.copy_(version)
        torch.cuda.synchronize()
        expected.append(layer(x))
    assert not torch.equal(*expected)

    def write_and_multiply(version):
        torch.add(version, 0, out=target)  # a kernel, where copy_ could be a memcpy
        return layer(x)

    graph, results = capture(lambda: [write_and_multiply(versions[i % 2]) for i in range(20)])
    graph.replay()
    assert all(torch.equal(y, expected[i % 2]) for i, y in enumerate(results))


@pytest.mark.parametrize("m", [1, 16, 64, 129, 1024])
def test_repeats_are_identical(m):
    layer, x = make(1024, 7168), uneven(m, 7168, "cuda", torch.float32)
    first = layer(x)
    assert all(torch.equal(layer(x), first) for _ in range(20))


@pytest.mark.parametrize("m", [4, 300])
def test_another_stream(m):
    layer, x = make(512, 512), uneven(m, 512, "cuda")
    expected, late, stream = layer(x), torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(20_000_000)  # a launch on any other stream would still find zeros
        y = layer(late.copy_(x))
    stream.synchronize()
    assert torch.equal(y, expected)


def test_a_thread_that_has_not_used_cuda():
    layer, x, results = make(512, 512), uneven(300, 512, "cuda"), []
    layer(x)  # leaves free blocks, so that the thread's allocations need no CUDA call
    thread = threading.Thread(target=lambda: results.append(layer(x[:299])))
    thread.start()
    thread.join()
    assert torch.equal(results[0], layer(x[:299]))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("m", [4, 300])
def test_a_device_that_is_not_current(m):
    layer, x = make(512, 512), uneven(m, 512, "cuda:0")
    expected = layer(x)
    assert torch.equal(layer.to("cuda:1")(x.to("cuda:1")).cpu(), expected.cpu())
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize(("n", "k"), [(128, 16384), (16384, 128)])
def test_offsets_past_two_to_the_31(n, k):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    layer, x = make(n, k), torch.zeros(131_200, k, device="cuda", dtype=torch.bfloat16)
    x[-1] = uneven(1, k, "cuda")
    y = layer(x)
    assert_product(y[-1:], x[-1:], layer.quantized())
    assert y[-1].any()
    assert y[:-1].aminmax() == (0, 0)
    del x, y
    torch.cuda.empty_cache()


def test_nothing_is_compiled_or_loaded_after_the_layer_is(monkeypatch):
    layer, x = make(1000, 2048), uneven(4096, 2048, "cuda")
    monkeypatch.setattr(compiler, "build", lambda source: pytest.fail(f"a call needed {source}"))
    for m in range(1, 4097):
        layer(x[:m])
    assert_product(layer(x), x, layer.quantized())


@pytest.mark.parametrize("block", [(128, 128), (1, 128)])
@pytest.mark.parametrize(("n", "k"), [(576, 576), (2112, 7168)])
def test_a_weight_takes_one_byte_and_its_scales(block, n, k):
    layer = fl.BlockFP8Linear(fl.quantize(uneven(n, k, "cuda"), "fp8-block", block=block))
    assert sum(buffer.untyped_storage().nbytes() for buffer in layer.buffers()) <= 1.04 * n * k
