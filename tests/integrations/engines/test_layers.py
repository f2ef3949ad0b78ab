"""vLLM's layers on the GPU kernels: the pieces that tensor parallelism makes, reloads, and memory."""

import gc

import pytest
import torch

import fp8linear as fl
from fp8linear.kernels.layout import parse_layout

pytest.importorskip("vllm")

from ..vllm.harness import OneLayer, column, dialect_config, process_group, stored
from ..vllm.pieces import check_piece, random_weight, reload, reloadable

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", autouse=True)
def _one_rank(tmp_path_factory):
    with process_group(tmp_path_factory.mktemp("group") / "store"):
        yield


def assert_on_kernels(model):
    assert parse_layout(model.layer.quant_method.key).path == fl.select_path("fp8-block").name != "reference"


@pytest.mark.parametrize(
    ("kind", "size", "rank", "k", "width", "kv_heads"),
    [
        ("column", 2, 1, 128, 192, 1),
        ("row", 2, 1, 128, 192, 1),
        ("row", 3, 2, 200, 168, 1),
        ("row", 4, 3, 576, 385, 1),
        ("gate_up", 3, 1, 200, 168, 1),
        ("qkv", 4, 3, 576, 64, 2),
    ],
)
@pytest.mark.usefixtures("_stored_codes")
def test_a_piece_that_cuts_through_blocks(kind, size, rank, k, width, kv_heads):
    assert_on_kernels(check_piece(kind, size, rank, k, width, kv_heads, "cuda", tokens=(1, 17, 300)))


@pytest.mark.parametrize("mode", ["layerwise", "direct", "on-load"])
def test_a_captured_graph_sees_a_reload(mode, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise" if mode == "on-load" else mode)
    fresh, first, second = reloadable(mode, "cuda")
    model, x = fresh(first), torch.randn(4, 320).to("cuda", torch.bfloat16)
    assert_on_kernels(model)
    model(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = model(x)
    for tensors in (second, first):
        reload(model, tensors)
        graph.replay()
        assert torch.equal(out, fresh(tensors)(x))


@pytest.mark.parametrize("on_load", [False, True])
def test_layers_take_a_byte_a_weight_and_load_within_two_more_layers(on_load):
    n, k, count = 12288, 4096, 4
    tensors = {"proj.weight": torch.randn(n, k).bfloat16()} if on_load else stored(proj=random_weight(n, k))
    config = dialect_config(None) if on_load else dialect_config()
    models = [OneLayer(column(k, n), config, "cuda").load(tensors)]  # with whatever is allocated once for a shape
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    models += [OneLayer(column(k, n), config, "cuda") for _ in range(count)]
    for model in models[1:]:
        assert_on_kernels(model.load(tensors))
    assert torch.cuda.memory_allocated() - before <= 1.01 * count * n * k
    assert torch.cuda.max_memory_allocated() - before <= (1.01 * count + 2 * 2) * n * k
