"""Weight updates, through SGLang's own updater."""

from types import SimpleNamespace

import pytest
import torch

import fp8linear as fl

from ..engines import checkpoints as c
from . import models

pytestmark = pytest.mark.sglang

UP = "model.layers.1.mlp.experts.2.up_proj"


def addresses(model):
    return {name: param.data_ptr() for name, param in model.named_parameters()}


@pytest.mark.parametrize(
    ("form", "options"), [("fp8-native", {}), ("bf16", {}), ("fp8-native", {"scheme": "int8-rotated"})]
)
@pytest.mark.parametrize("model", ["ragged_llama", "deepseek_v3"])
def test_updates_in_parts_and_from_disk_equal_a_fresh_start(sglang, stored, model, form, options):
    (old, _), (new, _) = stored(model, form), stored(model, form, 1)
    served = sglang.load(old, **options)
    places, before = addresses(served), sglang.hidden_states(served)
    tensors = c.read(new)[1]
    first = {name: t for name, t in tensors.items() if any(part in name for part in ("k_proj", "up_proj", "experts.1"))}
    sglang.update(served, first)
    sglang.update(served, {name: t for name, t in tensors.items() if name not in first})
    assert torch.equal(sglang.hidden_states(served), sglang.hidden_states(sglang.load(new, **options)))
    assert served.updater.update_weights_from_disk(str(old), "auto")[0]
    assert torch.equal(sglang.hidden_states(served), before)
    assert addresses(served) == places


@pytest.mark.parametrize(
    ("form", "other"), [("fp8-native", "bf16"), ("bf16", "fp8-native"), ("fp8-native", "int8-block")]
)
def test_an_update_in_another_format_is_refused_before_anything_changes(sglang, stored, form, other):
    served = sglang.load(stored("qwen3_moe", form)[0])
    before, tensors = sglang.hidden_states(served), c.read(stored("qwen3_moe", other, 1)[0])[1]
    served.updater.begin_weight_update()
    succeeded, message = served.updater.update_weights_from_tensor(sorted(tensors.items()))  # embeddings come early
    assert (succeeded, "nothing that came with it was loaded" in message) == (False, True)
    assert served.updater.end_weight_update(run_post_load=True) is None
    succeeded, message = served.updater.update_weights_from_disk(str(stored("qwen3_moe", other, 1)[0]), "auto")
    assert (succeeded, "nothing that came with it was loaded" in message, "Rolled" in message) == (False, True, False)
    assert torch.equal(sglang.hidden_states(served), before)


@pytest.mark.parametrize("fault", ["16 bits", "no scales", "no codes", "shape"])
def test_after_a_bad_update_nothing_is_served_until_a_whole_good_one(sglang, stored, fault):
    folder, plain = stored("qwen3_moe", "fp8-native")
    served, tensors = sglang.load(folder, load_format="dummy"), c.read(folder)[1]  # so nothing is refused beforehand
    sglang.update(served, tensors)
    before, codes, scales = sglang.hidden_states(served), f"{UP}.weight", f"{UP}.weight_scale_inv"
    bad = {
        "16 bits": {codes: c.read(plain)[1][codes]},
        "no scales": {codes: tensors[codes]},
        "no codes": {scales: tensors[scales]},
        "shape": {codes: tensors[codes][:64], scales: tensors[scales]},
    }
    with pytest.raises(RuntimeError, match=r"up projection|experts\.w13"):
        sglang.update(served, bad[fault])
    with pytest.raises(RuntimeError, match="the last weight update failed"):
        sglang.update(served, {"model.norm.weight": tensors["model.norm.weight"]})
    assert "update failed" in served._weights_invalid_error  # which SGLang reads before it replays a graph
    with pytest.raises(fl.Error, match="the last weight update failed"):
        sglang.hidden_states(served)
    sglang.update(served, tensors)
    assert served._weights_invalid_error is None
    assert torch.equal(sglang.hidden_states(served), before)


def test_a_bad_update_from_disk_is_rolled_back(sglang, stored, tmp_path):
    served = sglang.load(stored("qwen3_moe", "fp8-native")[0])
    before = sglang.hidden_states(served)
    config, tensors = c.read(stored("qwen3_moe", "fp8-native", 1)[0])
    del tensors[f"{UP}.weight_scale_inv"]
    succeeded, message = served.updater.update_weights_from_disk(str(c.write(tmp_path, config, tensors)), "auto")
    assert (succeeded, "Rolled back" in message, served._weights_invalid_error) == (False, True, None)
    assert torch.equal(sglang.hidden_states(served), before)


def test_a_direct_update_is_refused_before_it_writes(sglang, stored):
    served = sglang.load(stored("qwen3", "fp8-native")[0])
    before = sglang.hidden_states(served)
    succeeded, message = served.updater.update_weights_from_tensor([("model.norm.weight", torch.zeros(256))], "direct")
    assert (succeeded, "fp8linear packs" in message) == (False, True)
    assert torch.equal(sglang.hidden_states(served), before)


def test_a_trainer_may_reuse_its_buffer_between_a_weight_and_its_scales(sglang, stored):
    (old, _), (new, _) = stored("deepseek_v3", "fp8-native"), stored("deepseek_v3", "fp8-native", 1)
    served = sglang.load(old)
    served.updater.begin_weight_update()
    for name, tensor in c.read(new)[1].items():
        buffer = tensor.clone()
        served.load_weights([(name, buffer)])
        buffer.zero_()
    assert served.updater.end_weight_update(run_post_load=False) is None
    models.assert_same_values(sglang.values(served), sglang.values(sglang.load(new)))


def test_a_write_past_the_loaders_is_noticed(sglang, stored):
    served = sglang.load(stored("qwen3", "fp8-native")[0])
    served.updater.begin_weight_update()
    served.model.layers[1].mlp.down_proj.weight.data.random_(100)
    assert "packed weight was overwritten" in served.updater.end_weight_update(run_post_load=True)
    assert "update failed" in served._weights_invalid_error


def test_packed_weights_are_not_exported(sglang, stored):
    from sglang.srt.model_executor.model_runner_components.weight_exporter import WeightExporter

    served = sglang.load(stored("qwen3", "fp8-native")[0])
    exporter = SimpleNamespace(get_model=lambda: served)
    assert "fp8linear packs" in WeightExporter._weight_export_unsupported_reason(exporter)
