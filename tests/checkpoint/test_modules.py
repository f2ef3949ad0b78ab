"""`save_model` and `load_weights` on modules that belong to no library."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from torch import nn

import fp8linear as fl
from fp8linear.checkpoint.convert import convert

from .models import build, layers, outputs, read_config, read_tensors, same_bits, write_checkpoint


class Network(nn.Module):
    """With a tied weight, a shared layer, a layer in FP32, and buffers of each kind."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(20, 64), nn.BatchNorm1d(64)
        self.up, self.down, self.wide = nn.Linear(64, 200), nn.Linear(200, 64, bias=False), nn.Linear(64, 64, False)
        self.again = self.up
        self.attention = nn.MultiheadAttention(64, 2)
        self.lm_head = nn.Linear(64, 20, bias=False)
        self.lm_head.weight = self.embed.weight
        self.register_buffer("gain", 1 + torch.arange(64) / 64, persistent=False)

    def forward(self, tokens):
        x = self.norm(self.embed(tokens)) * self.gain
        x = self.down(self.up(x) * self.again(x).sigmoid())
        x = self.wide(x.to(self.wide.weight.dtype)).to(x.dtype)
        return self.lm_head(self.attention(x, x, x)[0])


def skeleton():
    with torch.device("meta"):
        return Network().eval()


def run(model):
    return model(torch.arange(10, device=model.gain.device))


def quantized(*schemes):
    model = Network().bfloat16().eval()
    for layer in (model.up, model.down, model.wide):  # rows with equal scales would load with one for their block
        nn.init.normal_(layer.weight, std=0.1)
    model.wide.float()
    model.norm.running_mean.normal_()
    fl.quantize_model(model, schemes[0], ignore="down")
    return fl.quantize_model(model, schemes[-1])


@pytest.mark.parametrize("schemes", [["fp8-block"], ["mxfp8"], ["int8-block", "fp8-block"], ["mxfp8", "int8-rotated"]])
def test_a_module_round_trips_onto_a_skeleton(device, tmp_path, schemes):
    model = quantized(*schemes).to(device)
    fl.save_model(model, tmp_path)
    empty = skeleton()
    assert fl.load_weights(empty, tmp_path, device=device) is empty
    assert same_bits(empty.state_dict(), model.state_dict())
    assert torch.equal(run(empty), run(model))
    assert (empty.wide.dtype, empty.down.dtype, empty.down.path) == (torch.float32, torch.bfloat16, model.down.path)
    assert empty.lm_head.weight is empty.embed.weight
    assert empty.again is empty.up


def test_accelerates_skeleton_with_its_real_buffers_takes_the_stored_types(tmp_path):
    fl.save_model(model := quantized("fp8-block"), tmp_path)
    with pytest.importorskip("accelerate").init_empty_weights():
        empty = Network().eval()
    assert torch.equal(run(fl.load_weights(empty, tmp_path, device="cpu")), run(model))


@pytest.mark.parametrize("scheme", [None, "fp8-block", "int8-rotated"])
def test_a_module_with_weights_keeps_its_types_parameters_and_hooks(tmp_path, scheme):
    model, target, calls = quantized("fp8-block"), Network().eval(), []
    fl.save_model(model, tmp_path)
    target.down.register_forward_hook(lambda layer, *_: calls.append(type(layer)))
    if scheme:
        fl.quantize_model(target, scheme)
    parameter = target.norm.weight
    fl.load_weights(target, tmp_path, batch_invariant=True)
    assert same_bits(target.state_dict(), model.float().state_dict())
    assert (run(target).dtype, calls) == (torch.float32, [fl.BlockFP8Linear])
    assert target.norm.weight is parameter
    assert target.down.batch_invariant


def test_an_unquantized_checkpoint_gives_plain_layers(tmp_path):
    plain = Network().eval()
    write_checkpoint(tmp_path, {name: tensor.clone() for name, tensor in plain.state_dict().items()})
    target = fl.load_weights(fl.quantize_model(Network().eval()), tmp_path)
    assert not layers(target)
    assert torch.equal(run(target), run(plain))
    with pytest.raises(fl.Error, match=r"^gain: .*init_empty_weights"):
        fl.load_weights(skeleton(), tmp_path)


def test_a_single_file_converts_and_loads(tmp_path):
    plain = nn.Sequential(nn.Linear(64, 64), nn.TransformerEncoderLayer(64, 2, 128)).eval()
    save_file(plain.state_dict(), tmp_path / "net.safetensors")
    convert(tmp_path / "net.safetensors", tmp_path / "fp8", "int8-rotated", device="cpu")
    with pytest.warns(fl.UnquantizedWarning, match="self_attn.out_proj"):
        model = fl.load_weights(copy.deepcopy(plain).to("meta"), tmp_path / "fp8", device="cpu")
    x = torch.randn(5, 64)
    assert list(layers(model)) == ["0", "1.linear1", "1.linear2"]
    assert 0 < (model(x) - plain(x)).norm() < 0.02 * plain(x).norm()


@pytest.mark.parametrize("schemes", [["int8-block", "fp8-block"], ["mxfp8", "int8-rotated"]])
def test_a_state_dict_that_safetensors_saved_loads_without_a_config(tmp_path, schemes):
    model, target = quantized(*schemes), Network().bfloat16().eval()
    save_model(model, str(tmp_path / "model.safetensors"))
    target.wide.float()
    assert torch.equal(run(fl.load_weights(target, tmp_path / "model.safetensors")), run(model))
    save_file({"up.weight": model.up.quantized().codes.contiguous()}, tmp_path / "codes.safetensors")
    with pytest.raises(fl.Error, match="no config has a quantization_config"):
        fl.load_weights(target, tmp_path / "codes.safetensors")


@pytest.mark.parametrize("family", ["gpt-oss", "gpt2"])
def test_experts_and_transposed_layers_round_trip_inside_another_module(tmp_path, family):
    model = fl.quantize_model(nn.ModuleDict({"text": build(family)}))
    fl.save_model(model, tmp_path)
    for target in (nn.ModuleDict({"text": build(family)}).to("meta"), copy.deepcopy(model).to("meta")):
        assert torch.equal(outputs(fl.load_weights(target, tmp_path, device="cpu")["text"]), outputs(model["text"]))


def test_a_lone_layer_is_returned_as_a_new_one(tmp_path):
    layer, x = fl.MXFP8Linear.from_linear(nn.Linear(40, 8)), torch.randn(2, 40)
    fl.save_model(layer, tmp_path)
    assert torch.equal(fl.load_weights(nn.Linear(40, 8, device="meta"), tmp_path, device="cpu")(x), layer(x))


def _spoil(folder, **changes):
    tensors = {name: tensor.clone() for name, tensor in (read_tensors(folder) | changes).items() if tensor is not None}
    write_checkpoint(folder, tensors, config=read_config(folder))


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"norm.bias": None}, {}, "^norm.bias: the module needs this tensor"),
        ({"extra": torch.ones(1)}, {}, "^extra: .*no place for it"),
        ({"norm.bias": torch.ones(3)}, {}, r"^norm.bias: stored with shape \(3,\)"),
        (
            {"wide.weight": torch.ones(64, 60).to(torch.float8_e4m3fn)},
            {},
            r"^wide.weight: stored with shape \(64, 60\)",
        ),
        ({"wide.weight_scale_inv": torch.full((1, 1), torch.nan)}, {}, "^wide.weight: a weight scale is NaN"),
        ({}, {"path": "hopper"}, "not on an NVIDIA GPU"),
        ({}, {"device": "gpu"}, "unknown device"),
        ({}, {"dtype": torch.float16}, "does not take `dtype`"),
    ],
)
def test_a_failure_to_load_changes_nothing(tmp_path, changes, options, message):
    fl.save_model(quantized("fp8-block"), tmp_path)
    _spoil(tmp_path, **changes)
    target = Network()
    before = copy.deepcopy(target.state_dict())
    with pytest.raises(fl.Error, match=message):
        fl.load_weights(target, tmp_path, **options)
    assert same_bits(target.state_dict(), before)


@pytest.mark.parametrize(("scheme", "block"), [("fp8-block", None), ("mxfp8", None), ("int8-block", "channel")])
@pytest.mark.parametrize("writer", ["save_model", "convert"])
def test_a_plain_module_refuses_our_files_even_without_strict(tmp_path, writer, scheme, block):
    def network():
        return nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 1))

    if writer == "save_model":
        fl.save_model(fl.quantize_model(network(), scheme, block=block), tmp_path / "out")
    else:
        save_file(network().state_dict(), tmp_path / "plain.safetensors")
        convert(tmp_path / "plain.safetensors", tmp_path / "out", scheme, block=block, device="cpu")
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        network().load_state_dict(load_file(tmp_path / "out/model.safetensors"), strict=False)
    assert {layer.scheme.name for layer in fl.load_weights(network(), tmp_path / "out")} == {scheme}


@pytest.mark.parametrize("scheme", ["fp8-block", "int8-block", "int8-rotated", "mxfp8"])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_weight_only_model_rounds_no_input_on_a_cpu_even_after_saving(tmp_path, scheme, batch_invariant):
    model = fl.quantize_model(build("qwen2-moe-ragged").float(), scheme, path="prefer-weight-only")
    fl.save_model(model, tmp_path)
    loaded = fl.load_model(tmp_path, device="cpu", dtype=torch.float32, batch_invariant=batch_invariant)
    torch.testing.assert_close(outputs(loaded), outputs(fl.dequantize_model(model)), atol=1e-4, rtol=1e-4)
