"""`RefinedHead`, and the operator under it."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.optim.optimizer import _foreach_supported_types

import fp8linear as fl
from fp8linear.kernels import head as kernel
from fp8linear.kernels.gemm import KernelGemm
from fp8linear.ops import head as ops

from ..support.simulator import CHIPS, Simulator, needs_simulator

BF16 = torch.bfloat16


def plain(n=700, k=256, bias=False, dtype=BF16, device="cpu"):
    return nn.Linear(k, n, bias, device, dtype).requires_grad_(False)


def tokens(head, *shape):
    return torch.randn(*shape, head.in_features).to(head.weight)


def exact(head, x):
    return x.double() @ head.weight.double().T + (0 if head.bias is None else head.bias.double())


def assert_refined(head, x, logits=None):
    """The likeliest are as good as FP32 sums, and the rest as good as 8 bits, but no better."""
    logits, right = head(x) if logits is None else logits, exact(head, x)
    assert (logits.dtype, logits.shape) == (torch.float32, right.shape)
    error = (logits - right).abs() / right.std()
    assert torch.equal(logits.argmax(-1), right.argmax(-1))
    assert error.gather(-1, right.topk(2).indices).max() < 1e-5
    assert 1e-3 < error.median() < error.max() < 0.08


@pytest.mark.simulated
@pytest.mark.parametrize(("shape", "bias"), [((1,), False), ((2, 3), True)])
def test_few_tokens(device, shape, bias):
    head = fl.RefinedHead.from_linear(plain(bias=bias, device=device))
    x = tokens(head, *shape)
    assert_refined(head, x, logits := head(x))
    assert torch.equal(head(x), logits)


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
def test_ragged_sizes_and_strided_tokens(device, dtype):
    head = fl.RefinedHead.from_linear(plain(1001, 203, True, dtype, device))
    assert_refined(head, tokens(head, 6)[::2])
    assert_refined(head, tokens(head, 3).T.contiguous().T)
    assert_refined(head, tokens(head))
    assert head(tokens(head, 0, 4)).shape == (0, 4, 1001)


def test_many_tokens_take_the_weight_itself(device):
    head = fl.RefinedHead.from_linear(plain(bias=True, device=device))
    x = tokens(head, ops.most_tokens(700, 256) + 1)
    assert_refined(head, x[1:])
    torch.testing.assert_close(head(x), exact(head, x).float())


def test_the_limit_falls_with_the_width_and_with_more_ranks():
    assert 256 < ops.most_tokens(151_936, 4096) < 512
    assert ops.most_tokens(151_936, 1024) < 256
    assert ops.most_tokens(151_936 // 8, 4096, 8) < ops.most_tokens(151_936 // 2, 4096, 2) < 256


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_token_that_is_not_finite_spoils_only_itself(device, value):
    head = fl.RefinedHead.from_linear(plain(device=device))
    x = tokens(head, 3)
    x[1, 5] = value
    logits = head(x)
    assert not logits[1].isfinite().any()
    assert_refined(head, x[::2], logits[::2])


def test_a_tied_weight_stays_tied_and_the_state_dict_is_a_linear_layers():
    linear = plain(bias=True)
    head = fl.RefinedHead.from_linear(linear)
    assert head.weight is linear.weight
    assert head.state_dict().keys() == linear.state_dict().keys()
    assert type(fl.quantize_model(nn.Sequential(plain(256), head), "fp8-block")[1]) is fl.RefinedHead


CHANGES = {
    "in place": lambda head: head.weight.neg_(),
    "replaced": lambda head: setattr(head, "weight", plain(900, device=head.weight.device).weight),
    "loaded": lambda head: head.load_state_dict(plain().state_dict()),
    "cast": lambda head: head.half(),
    "through data": lambda head: head.weight.data[3:].neg_(),
    "new data": lambda head: setattr(head.weight, "data", -head.weight),
    "through a tied module": lambda head: nn.init.normal_(nn.ParameterList([head.weight])[0].data, std=0.05),
    "arithmetic on the copy": lambda head: [buffer.copy_(buffer * 0.5) for buffer in head.buffers()],
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_copy_follows_the_weight(device, change):
    head = fl.RefinedHead.from_linear(plain(device=device))
    address = head.packed_codes.data_ptr()
    CHANGES[change](head)
    assert_refined(head, tokens(head, 2))
    if change not in ("replaced", "cast"):
        assert head.packed_codes.data_ptr() == address


def test_the_watched_weight_is_stepped_and_saved_like_any_parameter():
    weight = fl.RefinedHead.from_linear(plain()).weight
    assert type(weight) in _foreach_supported_types
    torch.save(weight, file := io.BytesIO())
    assert type(torch.load(io.BytesIO(file.getvalue()), weights_only=True)) is nn.Parameter


@pytest.mark.simulated
@pytest.mark.parametrize("k", [72, 256, 300])
def test_a_copy_that_is_renewed_in_pieces_equals_a_new_one(device, monkeypatch, k):
    monkeypatch.setattr(ops, "_VALUES_AT_ONCE", 1)
    old, new = (plain(301, k, device=device).weight for _ in range(2))
    ops.renew(renewed := ops.copy_of(old), new)
    assert all(map(torch.equal, renewed[:2], ops.copy_of(new)[:2]))


def test_pickles_and_the_meta_device():
    head = fl.RefinedHead.from_linear(plain())
    torch.save(head, file := io.BytesIO())
    assert file.tell() < 1.1 * head.weight.nbytes
    file.seek(0)
    empty = fl.RefinedHead.from_linear(plain(device="meta"))
    assert empty(tokens(empty, 2)).shape == (2, 700)
    empty.load_state_dict(head.state_dict(), assign=True)
    x = tokens(head, 2)
    for other in (torch.load(file, weights_only=False), copy.deepcopy(head), empty):
        assert torch.equal(other(x), head(x))


def test_gradients_are_a_linear_layers():
    linear = plain().requires_grad_()
    x = tokens(linear, 2).requires_grad_()
    found = [torch.autograd.grad(f(x).sum(), (x, linear.weight)) for f in (linear, fl.RefinedHead.from_linear(linear))]
    torch.testing.assert_close(*found)


def test_autocast_and_inference_mode():
    with torch.inference_mode():
        head = fl.RefinedHead.from_linear(plain())
    x = tokens(head, 2)
    with torch.autocast("cpu", BF16):
        logits = head(x.float())
    assert_refined(head, x, logits)


def test_one_compiled_graph_serves_every_batch(device):
    head = fl.RefinedHead.from_linear(plain(bias=True, device=device))
    compiled = torch.compile(
        head, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    assert torch.equal(compiled(x := tokens(head, 3)), head(x))
    head.load_state_dict(plain(bias=True).state_dict())
    with torch.compiler.set_stance("fail_on_recompile"):
        for m in (5, 90):
            assert torch.equal(compiled(x := tokens(head, m)), head(x))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize(
    "write",
    [
        lambda head, values: head.weight.copy_(values),
        lambda head, values: head.weight.data.copy_(values),
        lambda head, values: setattr(head.weight, "data", values),
        lambda head, values: setattr(head, "weight", nn.Parameter(values, requires_grad=False)),
    ],
)
def test_compiled_code_follows_the_weight(device, backend, write):
    head, other = fl.RefinedHead.from_linear(plain(device=device)), plain(device=device)
    compiled, x = torch.compile(nn.Sequential(head), fullgraph=True, backend=backend), tokens(head, 3)
    before, expected = compiled(x), fl.RefinedHead.from_linear(other)(x)
    write(head, other.weight.detach().clone())
    assert torch.equal(compiled(x), expected)
    assert not torch.equal(before, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 24, 192])  # from 199 tokens on, the plain head serves this shape
def test_a_real_size_in_a_cuda_graph(m):
    head = fl.RefinedHead.from_linear(plain(151_936, 2048, device="cuda"))
    x = tokens(head, m)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = head(x)
    x.normal_()
    graph.replay()
    assert torch.equal(logits, head(x))
    assert_refined(head, x[-8:], logits[-8:])


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: fl.RefinedHead.from_linear(nn.Embedding(4, 4)), "pass an nn.Linear"),
        (lambda: fl.RefinedHead.from_linear(fl.BlockFP8Linear.from_linear(plain())), "already quantized"),
        (lambda: fl.RefinedHead(nn.Parameter(torch.full((4, 4), torch.nan))), "NaN or infinite"),
        (lambda: fl.RefinedHead.from_linear(plain(), path="fast"), "unknown path"),
        (lambda: fl.RefinedHead.from_linear(plain())(torch.ones(2, 256)), "the same type"),
        (lambda: fl.RefinedHead.from_linear(plain())(torch.ones(2, 255, dtype=BF16)), "must be 256"),
    ],
)
def test_bad_input(make, complaint):
    with pytest.raises(fl.Error, match=complaint):
        make()


@pytest.fixture
def checked_on(monkeypatch):
    """Makes a head on the simulator, with the check of the head and without that of the path."""

    def make(path, linear):
        Simulator(monkeypatch, CHIPS[path])
        with monkeypatch.context() as patch:
            patch.setattr(ops, "self_check", type("On", (), {"is_on": lambda: True}))
            return fl.RefinedHead.from_linear(linear, path=path)

    return make


@needs_simulator
@pytest.mark.parametrize("path", ["hopper", "weight-only"])
def test_right_kernels_pass_the_check(checked_on, monkeypatch, path):
    monkeypatch.setattr(ops, "_FEWEST_REFINED", 40)  # which reaches the kernels for a scale a token
    linear = plain(330, bias=True)
    linear.bias[7] = -torch.inf  # as a model bans a token
    assert checked_on(path, linear).packed_codes is not None


@needs_simulator
@pytest.mark.parametrize("fault", ["gemm", "nothing is redone", "other ids are redone"])
def test_a_wrong_kernel_leaves_the_plain_head(checked_on, monkeypatch, fault):
    linear, call = KernelGemm.linear, kernel.Refiner.__call__
    if fault == "gemm":
        monkeypatch.setattr(KernelGemm, "linear", lambda *given: (linear(*given), given[-1][-1, -1].mul_(1.01)))
    else:
        share = 0 if fault == "nothing is redone" else 200
        monkeypatch.setattr(kernel.Refiner, "__call__", lambda *given: call(*given[:-1], share))
    with pytest.warns(fl.SlowPathWarning, match="wrong result in its self-check"):
        head = checked_on("hopper", plain(330, bias=True))
    x = tokens(head, 2)
    torch.testing.assert_close(head(x), exact(head, x).float())
