"""Tools that cast, offload or shard a module's tensors one by one neither corrupt ours nor skip them in silence."""

import copy

import accelerate
import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, fully_shard
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_ema_multi_avg_fn

import fp8linear as fl

from ..compatibility.common import CLASSES, TOKENS, digests, gpt_oss
from .test_other_libraries import denoise, flux  # noqa: F401


def resident(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()) if not tensor.is_meta)


def weights_of(model):
    return digests({key: value for key, value in model.state_dict().items() if "bias" not in key})


def network(scheme="fp8-block"):
    return fl.quantize_model(nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 256, bias=False)).bfloat16(), scheme)


@pytest.fixture
def one_rank():
    is_ours = not distributed.is_initialized()
    if is_ours:
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    if is_ours:
        distributed.destroy_process_group()


@pytest.mark.parametrize("options", [{}, {"offload_buffers": True}, {"preload_module_classes": ["GptOssDecoderLayer"]}])
@torch.no_grad()
def test_accelerate_offloads_layers_and_experts_and_brings_them_back(device, options):
    """The model starts on the CPU, so on a GPU it must also be packed anew."""
    model = fl.quantize_model(gpt_oss(), "int8-rotated")
    expected = copy.deepcopy(model).to(device)(TOKENS.to(device)).logits.cpu()
    state, before = digests(model.state_dict()), resident(model)
    accelerate.cpu_offload(model, torch.device(device), **options)
    for _ in range(2):
        assert resident(model) < 0.01 * before
        assert torch.equal(model(TOKENS).logits.cpu(), expected)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert (digests(model.state_dict()), resident(model)) == (state, before)


@pytest.mark.parametrize("how", ["by leaf", "to disk", "layerwise casting"])
def test_diffusers_offloads_and_casts(flux, how, tmp_path):  # noqa: F811
    model = fl.quantize_model(flux, "int8-rotated")
    if how == "layerwise casting":  # which rounds the biases, and must change nothing else
        for parameter in model.parameters():
            parameter.data = parameter.to(torch.float8_e4m3fn).bfloat16()
    expected = denoise(model)
    if how == "layerwise casting":
        model.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)
    elif how == "by leaf":
        model.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    else:
        model.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1, offload_to_disk_path=str(tmp_path))
    for _ in range(2):
        assert torch.equal(denoise(model), expected)


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("scheme", CLASSES)
def test_fsdps_mixed_precision_leaves_the_scales(scheme):
    model, x = network(scheme), torch.randn(40, 256).bfloat16()
    expected = model(x)
    policy = MixedPrecision(param_dtype=torch.bfloat16, buffer_dtype=torch.bfloat16)
    wrapped = FullyShardedDataParallel(
        model, mixed_precision=policy, device_id=torch.device("cpu"), use_orig_params=True
    )
    assert torch.equal(wrapped(x), expected)


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("version", [1, 2])
def test_fsdp_is_told_that_it_does_not_shard_the_weights(version, monkeypatch):
    mesh, size = init_device_mesh("cpu", (1,)), distributed.get_world_size
    monkeypatch.setattr(
        distributed, "get_world_size", lambda *group, **named: size(*group, **named) if group or named else 2
    )
    wrap = {
        1: lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True),
        2: lambda model: fully_shard(model, mesh=mesh),
    }[version]
    with pytest.warns(UserWarning, match="every rank holds all of the 8-bit weights"):
        wrap(network())


@pytest.mark.usefixtures("one_rank")
def test_tensor_parallelism_and_collectives_cannot_write_to_the_weight():
    model = network()
    for write in (
        lambda: parallelize_module(model, init_device_mesh("cpu", (1,)), {"1": RowwiseParallel()}),
        lambda: distributed.broadcast(model[1].weight, 0),
    ):
        with pytest.raises(fl.Error, match="read-only"):
            write()


def test_no_packed_buffer_is_floating_point_and_a_cast_of_all_buffers_is_noticed(device):
    model = fl.quantize_model(gpt_oss().to(device))
    layer, experts = model.model.layers[0].self_attn.q_proj, model.model.layers[0].mlp.experts
    for buffer in (*layer.buffers(), *experts.buffers()):
        assert not buffer.is_floating_point()
        buffer.data = buffer.half()
    x = torch.ones(1, 128, device=device)
    for use in (lambda: layer(x), lambda: experts(x, x[:, :1].long(), x[:, :1]), layer.state_dict, experts.state_dict):
        with pytest.raises(fl.Error, match=r"were cast to torch\.float16"):
            use()


@pytest.mark.parametrize("options", [{}, {"avg_fn": get_ema_avg_fn(0.9)}, {"multi_avg_fn": get_ema_multi_avg_fn(0.9)}])
def test_averaging_a_model_leaves_the_weights_whole(device, options):
    model = fl.quantize_model(gpt_oss().to(device), "int8-block")
    model = nn.ModuleList(each for each in model.modules() if isinstance(each, fl.QuantLinear | fl.QuantExperts))
    expected = weights_of(model)
    parameters_only, with_buffers = (AveragedModel(model, use_buffers=each, **options) for each in (False, True))
    for averaged in (parameters_only, parameters_only, with_buffers):
        averaged.update_parameters(model)
    with pytest.raises(fl.Error, match=r"would destroy its 8-bit weights.*use_buffers=False"):
        with_buffers.update_parameters(model)
    assert weights_of(parameters_only.module) == weights_of(with_buffers.module) == expected


@pytest.mark.parametrize(
    "update",
    [
        lambda old, new: old.data.copy_(0.9 * old.data + 0.1 * new.data),
        lambda old, new: old.view(-1).__setitem__(..., old.flatten() / 2),
        lambda old, new: torch._foreach_copy_([old], [new.float()]),
        lambda old, new: old.__iadd__(new),
        lambda old, new: old.__ifloordiv__(2),
        lambda old, new: torch.add(old, new, out=old),
        lambda old, new: old.zero_(),
    ],
)
def test_arithmetic_on_all_buffers_stops_before_it_reaches_the_weights(update):
    model = network("int8-block").half().to("cpu").share_memory()
    expected = weights_of(model)
    for dtype in (torch.uint8, torch.int32):  # as tools that sort them by type come to them
        with pytest.raises(fl.Error, match="would destroy its 8-bit weights"):
            [update(buffer, buffer.clone()) for buffer in model.buffers() if buffer.dtype == dtype]
    assert weights_of(model) == expected


@pytest.mark.parametrize("scheme", CLASSES)
def test_arithmetic_on_a_state_dict_does_not_reach_the_weights(device, scheme):
    model = network(scheme).to(device)
    expected = weights_of(model)
    for tensor in model[1].state_dict().values():
        tensor.copy_(tensor.float() * 0.9)
    assert weights_of(model) == expected
