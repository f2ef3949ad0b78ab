"""Layers behave as modules: moving, saving, copying, compiling and training."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import fp8linear as fl

from ..support.oracle import assert_same, held, ones_layer, uneven


def make(device, n=192, k=320, dtype=torch.bfloat16):
    return fl.BlockFP8Linear.from_linear(nn.Linear(k, n, device=device, dtype=dtype).requires_grad_(False))


def test_the_state_dict_has_the_checkpoints_layout(device):
    weight = fl.quantize(uneven(192, 320, device), "fp8-block")
    layer, other = fl.BlockFP8Linear(weight, torch.randn(192, device=device).bfloat16()), make(device)
    state = layer.state_dict()
    assert list(state) == ["weight", "weight_scale_inv", "bias"]
    assert_same(fl.Quantized(state["weight"].squeeze(2), state["weight_scale_inv"], layer.layout.block), held(weight))
    address, x = other.packed_codes.data_ptr(), uneven(5, 320, device)
    other.load_state_dict({key: value.cpu() for key, value in state.items()})
    assert torch.equal(other(x), layer(x))
    assert other.packed_codes.data_ptr() == address


def test_a_bad_state_dict_changes_nothing():
    layer = make("cpu")
    before = layer.dequantize()
    with pytest.raises(fl.Error, match="lacks weight_scale_inv"):
        layer.load_state_dict(nn.Linear(320, 192).state_dict())
    with pytest.raises(fl.Error, match=r"stored weight is \(64, 320\)"):
        layer.load_state_dict(make("cpu", n=64).state_dict())
    assert torch.equal(layer.dequantize(), before)


def test_loading_into_a_meta_layer(device, path):
    weight = fl.quantize(uneven(192, 320, device), "fp8-block")
    source = fl.BlockFP8Linear(weight, torch.ones(192, device=device).bfloat16(), path="reference")
    for empty, assign in [(make("cpu").to("meta"), True), (make("cpu").to("meta").to_empty(device=device), False)]:
        empty.load_state_dict(source.state_dict(), assign=assign)
        assert empty.path == path
        assert_same(empty.quantized(), held(weight))
    with pytest.raises(fl.Error, match=r"meta device.*assign=True"):
        make("cpu").to("meta").load_state_dict(source.state_dict())


def test_moves_and_casts_keep_codes_and_scales(device, path):
    layer = make("cpu", dtype=torch.float32)
    stored = held(layer.quantized().to(device))
    assert layer.to(device, torch.bfloat16).path == path
    assert layer.bias.dtype == layer.weight.dtype == torch.bfloat16
    assert_same(layer.half().type(torch.float32).quantized(), stored)
    assert layer.cpu().path == (path if device == "cpu" else "reference")  # the simulator's GPU is the CPU
    assert_same(layer.quantized(), stored)


def test_a_layer_that_prefers_weight_only_can_be_on_any_device(device):
    layer = fl.BlockFP8Linear.from_linear(nn.Linear(8, 8, device=device), path="prefer-weight-only")
    on_kernels = fl.select_path("fp8-block", device=device).name != "reference"
    assert layer.path == ("weight-only" if on_kernels else "reference-weight-only")
    assert layer.to("meta").path == "reference"


def test_copies_and_pickles(device, path):
    layer, x, file = make(device), uneven(5, 320, device), io.BytesIO()
    twin = copy.deepcopy(layer)
    assert torch.equal(twin(x), layer(x))
    assert twin.packed_codes.data_ptr() != layer.packed_codes.data_ptr()
    torch.save(layer, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)
    assert loaded.path == (path if device == "cpu" else "reference")
    assert_same(loaded.quantized(), layer.quantized())


def test_one_compiled_graph_serves_every_batch(device):
    layer = make(device)
    compiled = torch.compile(
        layer, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    compiled(uneven(8, 320, device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for m in (3, 5, 127, 129):
            x = uneven(m, 320, device)
            assert torch.equal(compiled(x), layer(x))


def test_operators_pass_torchs_checks(device):
    layer, x = make(device), uneven(5, 320, device).requires_grad_()
    packed = (layer.packed_codes, layer.packed_scales, layer.bias, layer.layout.key)
    results = torch.library.opcheck(torch.ops.fp8linear.linear.default, (x, *packed))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("compiled", [False, True])
def test_the_input_gradient_beside_a_residual(device, compiled):
    layer = ones_layer(torch.full((2, 1), 0.5), 256, 128, device, bias=nn.Parameter(torch.zeros(256, device=device)))
    x = torch.ones(3, 128, device=device, requires_grad=True)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    (run(x).sum() + x.sum()).backward()
    torch.testing.assert_close(x.grad, torch.full_like(x, 128 + 1), rtol=1e-5, atol=0)
    assert (layer.bias.grad == 3).all()


def test_autocast_chooses_the_type(device):
    layer, x = make(device, dtype=torch.float32), uneven(4, 320, device)
    with torch.autocast(device, torch.bfloat16):
        y = layer(x.float())
    assert torch.equal(y, layer(x))


def test_a_plain_layer_refuses_the_state_dict_and_a_quantized_one_takes_both_shapes():
    layer, plain = make("cpu"), nn.Linear(320, 192)
    state, before = layer.state_dict(), plain.weight.clone()
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        plain.load_state_dict(state, strict=False)
    assert torch.equal(plain.weight, before)
    for codes in (state["weight"], state["weight"].squeeze(2)):
        other = make("cpu")
        other.load_state_dict(state | {"weight": codes})
        for each in (other, fl.BlockFP8Linear.from_quantized(codes, state["weight_scale_inv"])):
            assert_same(each.quantized(), layer.quantized())


@pytest.mark.parametrize("scheme", ["fp8-block", "int8-block", "mxfp8"])
def test_a_model_is_pickled_together_with_its_tensors(scheme):
    model, file = fl.quantize_model(nn.Sequential(nn.Linear(160, 8)), scheme), io.BytesIO()
    weight = model[0].quantized()
    torch.save((model, model.state_dict(), weight, weight.codes, model[0].weight), file)
    again, state, same, _, values = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    again.load_state_dict(state)
    for each in (again[0].quantized(), same, pickle.loads(pickle.dumps(weight))):
        assert_same(each, weight)
    assert type(values) is torch.Tensor
    assert torch.equal(values, weight.dequantize())


VIEWS = [
    lambda weight: weight,
    lambda weight: weight.data[:5],
    lambda weight: weight[0],
    lambda weight: weight.T[3:].detach(),
    lambda weight: weight.reshape(-1),
    lambda weight: weight.chunk(2)[1].contiguous(),
    lambda weight: next(iter(weight)),
]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("view", VIEWS)
def test_the_weight_and_its_views_can_be_read_and_not_written(view, mode):
    layer = make("cpu", dtype=torch.float32)
    expected = view(layer.dequantize())
    for weight in (layer.weight, mode()(lambda: layer.weight)()):
        with mode():
            part = view(weight)
            assert torch.equal(part, expected)
            assert part.tolist() == part.numpy().tolist() == expected.tolist()
            for write in (
                torch.Tensor.zero_,
                lambda part: part.data.add_(1),
                lambda part: setattr(part, "data", expected),
                lambda part: part.__setitem__(0, 1),
                lambda part: torch.neg(expected, out=part),
            ):
                with pytest.raises(fl.Error, match=r"read-only.*convert BASE DEST --adapter DIR"):
                    write(part)
            assert not part.half().zero_().any()  # a copy is the caller's own


@pytest.mark.parametrize("how", ["compile", "export", "strict export"])
@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.mul_(2),
        lambda layer: layer.weight.data.T[1:].zero_(),
        lambda layer: torch.add(layer.weight, 1, out=layer.weight),
    ],
)
def test_compiled_and_exported_code_cannot_write_the_weight_either(write, how):
    class Writer(nn.Sequential):
        def forward(self, x):
            write(self[0])
            return self[0](x)

    model = fl.quantize_model(Writer(nn.Linear(16, 8)))
    run = {
        "compile": torch.compile(model, backend="eager", fullgraph=True),
        "export": lambda x: torch.export.export(model, (x,), strict=False),
        "strict export": lambda x: torch.export.export(model, (x,), strict=True),
    }[how]
    with pytest.raises(fl.Error if how == "export" else RuntimeError, match="a quantized weight is read-only"):
        run(torch.ones(2, 16))


def test_compiled_and_exported_code_can_read_the_weight():
    class Reader(nn.Sequential):
        def forward(self, x):
            weight = self[0].weight
            return self[0](x.to(weight.dtype)) + x @ weight.T + weight.clone().mul_(2)[:, 0]

    model, x = fl.quantize_model(Reader(nn.Linear(16, 8))), torch.randn(3, 16)
    assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))
    for strict in (False, True):
        torch.export.save(torch.export.export(model, (x,), strict=strict), file := io.BytesIO())
        assert torch.equal(torch.export.load(io.BytesIO(file.getvalue())).module()(x), model(x))


def test_the_weight_cannot_be_replaced():
    layer = make("cpu")
    for write in (
        lambda: setattr(layer, "weight", torch.ones(192, 320)),
        lambda: setattr(layer, "weight", nn.Parameter(torch.ones(192, 320))),
        lambda: layer.register_parameter("weight", None),
        lambda: layer.register_buffer("weight", torch.ones(192, 320)),
        lambda: layer.weight.apply_(abs),
    ):
        with pytest.raises(fl.Error, match="read-only"):
            write()


@pytest.mark.parametrize("view", VIEWS[:2])
def test_a_parameter_that_is_made_of_the_weight_has_values_of_its_own(view):
    layer = make("cpu", dtype=torch.float32)
    parameter, expected = nn.Parameter(view(layer.weight)), view(layer.dequantize())
    assert type(parameter) is nn.Parameter
    assigned = nn.Parameter(torch.empty(0))
    assigned.data = view(layer.weight).data
    assert torch.equal(assigned, expected)
    parameter.sum().backward()
    torch.optim.SGD([parameter], 1.0).step()
    assert torch.equal(parameter, expected - 1)
    assert torch.equal(view(layer.dequantize()), expected)


def test_bad_input_names_the_layer(device):
    model = fl.quantize_model(nn.ModuleDict({"up": nn.Linear(64, 8, device=device)}))
    elsewhere = "meta" if device == "cpu" else "cpu"
    for x, cause in [
        (torch.ones(2, 65, device=device), "last dimension must be 64"),
        (torch.ones(2, 64, device=device, dtype=torch.float64), "torch.float64"),
        (torch.ones(2, 64, device=device, dtype=torch.int64), "torch.int64"),
        (torch.ones(2, 64, device=elsewhere), f"input is on {elsewhere}"),
        ([1.0], "pass a tensor"),
    ]:
        for mode in (torch.no_grad, torch.enable_grad):
            with mode(), pytest.raises(fl.Error, match=f"^up: .*{cause}"):
                model["up"](x)


def test_bad_stored_tensors_are_named():
    codes, scales = torch.ones(130, 128).to(torch.float8_e4m3fn), torch.ones(2, 1)
    for arguments, cause in [
        ((codes.float(), scales), "needs torch.float8_e4m3fn"),
        ((codes, torch.ones(3, 1)), r"needs \(2, 1\) for 128×128"),
        ((codes, scales * float("inf")), "scale is NaN or infinite"),
        ((torch.full((130, 128), 0xFF, dtype=torch.uint8).view(codes.dtype), scales), "code is NaN"),
        ((codes, scales, torch.ones(3)), "pass 130 values"),
    ]:
        with pytest.raises(fl.Error, match=f"^BlockFP8Linear: .*{cause}"):
            fl.BlockFP8Linear.from_quantized(*arguments)


def test_loading_a_state_dict_leaves_the_tensors_that_the_layer_was_made_from(device):
    weight, bias = fl.quantize(torch.randn(128, 128, device=device), "int8-block"), torch.randn(128, device=device)
    given = [weight.codes, weight.scales, bias]
    before = [tensor.clone() for tensor in given]
    layer, other = fl.BlockInt8Linear.from_quantized(*given), nn.Linear(128, 128, device=device)
    layer.load_state_dict(fl.BlockInt8Linear.from_linear(other).state_dict())
    assert torch.equal(layer.bias, other.bias)
    assert all(map(torch.equal, given, before))


def test_autograd_sees_a_write_to_out(device):
    x, y = torch.randn(4, 8, device=device, requires_grad=True), torch.ones(4, 8, device=device)
    loss, weight = (x * y).sum(), fl.quantize(torch.randn(8, 8, device=device), "fp8-block")
    fl.matmul(x.detach(), weight, out=y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert torch.equal(fl.matmul(x.detach(), weight, out=torch.empty_like(y)), y)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors", "ignore:Sparse CSR")
def test_sparse_and_nested_input_is_named(device):
    layer, x = fl.BlockFP8Linear.from_linear(nn.Linear(8, 8, device=device), name="up"), torch.eye(8, device=device)
    for odd in (x.to_sparse(), x.to_sparse_csr(), torch.nested.nested_tensor([x, x[:3]])):
        with pytest.raises(fl.Error, match=r"^up: the input .*(to_dense|to_padded_tensor)"):
            layer(odd)
        with pytest.raises(fl.Error, match=r"to_dense|to_padded_tensor"):
            fl.quantize(odd, "fp8-block")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda kind: kind(8, 8), "the weight is a int; .*from_linear"),
        (lambda kind: kind.from_linear(None), "NoneType is not a plain linear layer"),
        (lambda kind: kind.from_linear(nn.LazyLinear(8)), "run the model once"),
        (lambda kind: kind.from_linear(nn.Linear(8, 8), path=[]), "unknown path"),
        (lambda kind: kind.from_linear(nn.Linear(8, 8), batch_invariant="no"), "True or False"),
        (lambda kind: kind.from_linear(nn.Linear(8, 8), batch_invariant=torch.ones(2)), "True or False"),
    ],
)
def test_a_bad_argument_to_a_constructor_is_named(make, message):
    with pytest.raises(fl.Error, match=f"^BlockFP8Linear: .*{message}"):
        make(fl.BlockFP8Linear)
