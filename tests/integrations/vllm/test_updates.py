"""Whole models through a load and a series of good and bad updates, in cases drawn at random.

The truth is what stock vLLM holds after loading a 16-bit twin with exactly the stored codes times their scales.
"""

import dataclasses
import json
import random
import re
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from unittest import mock

import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from vllm.config import set_current_vllm_config
from vllm.distributed import get_pp_group, get_tp_group, parallel_state
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.model_loader import DefaultModelLoader, get_model
from vllm.model_executor.model_loader.reload import finish_reload, load_planned, plan_loads, start_reload

import fp8linear as fl
from fp8linear.paths.reference import ReferencePath
from fp8linear.quant import reference
from fp8linear.quant.schemes import CHANNEL, get_scheme

from ..engines import checkpoints
from ..engines.checkpoints import FP8, MX, ROTATED, by_rows
from . import whole
from .harness import engine_config
from .pieces import as_rank

pytestmark = pytest.mark.usefixtures("experts_workspace")

_SIZES = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 64, "vocab_size": 64, "attention_bias": True}
MODELS = {  # over 2 ranks, shards cut blocks along N and along K
    "dense": checkpoints.CUT_QWEN3 | _SIZES | {"num_attention_heads": 6},
    "experts": checkpoints.CUT_QWEN3_MOE | _SIZES | {"mlp_only_layers": []},
}
_ASYMMETRIC = by_rows(kind="int")
_ASYMMETRIC["config_groups"]["group_0"]["input_activations"] |= {
    "strategy": "tensor",
    "dynamic": False,
    "symmetric": False,
}
_STATIC = {"input_scale": torch.tensor([0.25])}
FORMATS = {  # the config, the scheme, the block, the scales' name, and what else each layer stores
    "16 bits": (None, None, None, None, {}),
    "fp8": (FP8, "fp8-block", None, "weight_scale_inv", {}),
    "static": ({"quant_method": "fp8", "activation_scheme": "static"}, "fp8-block", "tensor", "weight_scale", _STATIC),
    "asymmetric": (
        _ASYMMETRIC,
        "int8-block",
        "channel",
        "weight_scale",
        _STATIC | {"input_zero_point": torch.tensor([-3], dtype=torch.int8)},
    ),
    "mxfp8": (MX, "mxfp8", None, "weight_scale", {}),
    "rotated": (ROTATED | {"version": 3, "block": [1, 128]}, "int8-rotated", None, "weight_scale_rotated", {}),
}
FAULTS = ("another type", "a piece missing", "a wrong shape", "not finite", "an unknown name", "no start")
PIECE = r"k_proj\.weight|experts\.[03]\.up_proj\.weight"  # every rank needs one of these


@pytest.fixture(scope="module")
def version(tmp_path_factory):
    """A folder with only the config, the stored tensors, and the same two of the twin."""

    @cache
    def plain(model, seed):
        return checkpoints.read(checkpoints.random_model(tmp_path_factory.mktemp("plain"), MODELS[model], seed))

    def folder_with(config):
        folder = tmp_path_factory.mktemp("config")
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    @cache
    def version(model, form, seed):
        (config, tensors), (dialect, scheme, block, scale_name, beside) = plain(model, seed), FORMATS[form]
        stored, twin = dict(tensors), dict(tensors)
        for name in filter(checkpoints.is_projection, tensors if dialect else ()):
            weight = reference.quantize(tensors[name], get_scheme(scheme), _cover(block, scheme, tensors[name]))
            scales = weight.scales.reshape(()) if block == "tensor" else weight.scales
            own = {"weight": weight.codes[..., None] if weight.rotated else weight.codes, scale_name: scales} | beside
            stored |= {name.removesuffix("weight") + leaf: tensor for leaf, tensor in own.items()}
            twin[name] = weight.dequantize(torch.bfloat16)
        left = ["lm_head", *(name.removesuffix(".weight") for name in tensors if ".gate." in name)]
        ignore = {"ignore" if "config_groups" in (dialect or {}) else "ignored_layers": left}
        return (
            folder_with(config | ({"quantization_config": dialect | ignore} if dialect else {})),
            stored,
            folder_with(config),
            twin,
        )

    return version


def _cover(block, scheme, matrix):
    return {"tensor": tuple(matrix.shape), "channel": CHANNEL, None: get_scheme(scheme).block}[block]


@contextmanager
def as_one_of_two(kind, rank):
    """Whole models are built as that rank builds them. They must not communicate."""
    place = {"tensor": {"tp_rank": rank, "tp_size": 2}, "expert": {"ep_rank": rank, "ep_size": 2, "use_ep": True}}
    experts = dataclasses.replace(FusedMoEParallelConfig.make_no_parallel(), **place.get(kind, {}))
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(FusedMoEParallelConfig, "make", return_value=experts))
        stack.enter_context(mock.patch.object(parallel_state, "_EP", get_tp_group()))
        if kind in place:
            stack.enter_context(as_rank(rank, 2, everywhere=True))
        elif kind == "pipeline":
            stage = {"world_size": 2, "ranks": [0, 1], "rank": rank, "rank_in_group": rank}
            stack.enter_context(mock.patch.multiple(get_pp_group(), **stage))
        yield


def in_order(tensors, seed):
    """With one tensor that no rank needs. A seed of 0 leaves them sorted, as in a file."""
    pairs = sorted((tensors | {"model.layers.1.self_attn.rotary_emb.inv_freq": torch.ones(32)}).items())
    if seed:
        random.Random(seed).shuffle(pairs)
    return [(name, tensor.clone()) for name, tensor in pairs]


def reading(pairs):
    return mock.patch.object(DefaultModelLoader, "get_all_weights", return_value=pairs)


def damaged(tensors, fault, only_scales):
    tensors, pieces = dict(tensors), [name for name in tensors if re.search(PIECE, name)]
    scales = [name for name in pieces if "scale" in name]
    for name in scales if fault == "not finite" or only_scales else [each for each in pieces if each not in scales]:
        if fault == "a piece missing":
            del tensors[name]
        elif fault == "another type":
            tensors[name] = tensors[name].to(torch.bfloat16 if tensors[name].itemsize == 1 else torch.float8_e4m3fn)
        elif fault == "a wrong shape":
            tensors[name] = torch.cat([tensors[name]] * 2)
        elif fault == "not finite":
            tensors[name] = torch.full_like(tensors[name], 255 if tensors[name].itemsize == 1 else torch.nan)
    if fault == "not finite" and not scales:
        tensors |= {name: tensors[name] * torch.nan for name in pieces}
    return tensors | ({"model.surplus.weight": torch.ones(2)} if fault == "an unknown name" else {})


class Trainer:
    """Sends updates as vLLM's weight transfers do. A planned one calls the loaders only when it makes its plan."""

    def __init__(self, folder, tensors, mode, order=0, load_format="auto"):
        self.engine, self.is_planned, self.plan = (
            engine_config(folder, load_format=load_format),
            mode == "planned",
            None,
        )
        self.declared = [ParamMeta(name, each.dtype, tuple(each.shape)) for name, each in in_order(tensors, 0)]
        with whole.no_kernels(), set_current_vllm_config(self.engine), reading(in_order(tensors, order)):
            self.model = get_model(vllm_config=self.engine)

    def send(self, pairs, chunk=1000, starts=True, by_plan=True):
        with set_current_vllm_config(self.engine), torch.no_grad():
            if starts:
                start_reload(self.model)
            if starts and self.is_planned and by_plan:
                self.plan = self.plan or plan_loads(self.model, self.declared)
                load_planned(self.model, self.plan, pairs)
            else:
                for first in range(0, len(pairs), chunk):
                    self.model.load_weights(pairs[first : first + chunk])
            self.finish()

    def finish(self):
        with set_current_vllm_config(self.engine):
            finish_reload(self.model, self.engine.model_config, torch.device("cpu"))

    def addresses(self):
        return [parameter.data_ptr() for parameter in self.model.parameters()]

    def assert_stopped(self):
        with pytest.raises(fl.Error, match=r"send a whole"):
            self.model.compute_logits(torch.ones(1, 128).bfloat16())


def assert_like_stock(model, folder, twin, tolerance):
    model.fp8linear_roster.check()
    with reading(in_order(twin, 0)):
        expected = whole.load(folder, flag=None)
    found = whole.weights_of(model)
    assert whole.differences(found, expected, tolerance) == []
    assert len(found.ours) in (4, 8)  # of one pipeline stage, or of the whole model


UPDATES = st.tuples(
    st.sampled_from([None, None, None, *FAULTS]), st.integers(0, 9), st.sampled_from([1, 7, 1000]), st.booleans()
)


@settings(max_examples=25, phases=[Phase.explicit, Phase.generate])  # shrinking would take minutes
@given(
    form=st.sampled_from(list(FORMATS)),
    model=st.sampled_from(list(MODELS)),
    parallel=st.tuples(st.sampled_from(["none", "tensor", "expert", "pipeline"]), st.integers(0, 1)),
    order=st.integers(0, 9),
    mode=st.sampled_from(["layerwise", "direct", "planned"]),
    updates=st.lists(UPDATES, min_size=1, max_size=3),
)
@example(
    "16 bits", "experts", ("expert", 0), 0, "layerwise", [(None, 0, 1, False)]
)  # the other rank's experts come last
@example("asymmetric", "experts", ("none", 0), 0, "planned", [(None, 0, 1, False)])
@example("fp8", "dense", ("none", 0), 0, "layerwise", [("another type", 0, 1000, False)])
@example("fp8", "dense", ("tensor", 1), 0, "planned", [(None, 0, 1, False), ("a piece missing", 0, 1, True)])
def test_a_model_holds_what_stock_would_or_refuses_to_compute(version, form, model, parallel, order, mode, updates):
    """An update is its fault, the seed of its order, the tensors in a call, and whether it is finished if it fails."""
    mode = "layerwise" if form == "16 bits" else mode  # vLLM reloads nothing else that is quantized on load
    tolerance = 0.06 if form == "16 bits" else 2**-8  # FP8's rounding, or the twin's
    with as_one_of_two(*parallel), pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_RELOAD_MODE", mode.replace("planned", "direct"))
        folder, tensors, *twin = version(model, form, 0)
        trainer = Trainer(folder, tensors, mode, order)
        addresses = trainer.addresses()
        assert_like_stock(trainer.model, *twin, tolerance)
        for step, (fault, order, chunk, is_finished) in enumerate([*updates, (None, 0, 1000, False)], 1):
            _, tensors, *twin = version(model, form, step % 3)
            if fault is None or (fault == "no start" and trainer.model.fp8linear_roster.refused):  # may be open still
                trainer.send(in_order(tensors, order), chunk)
                assert_like_stock(trainer.model, *twin, tolerance)
                assert trainer.addresses() == addresses
                continue
            by_plan = fault in ("a piece missing", "not finite")  # a plan fixes the names, types and shapes
            pairs = in_order(damaged(tensors, fault, mode == "planned" and by_plan), order)
            with pytest.raises((fl.Error, ValueError, KeyError, RuntimeError)):
                trainer.send(pairs, chunk, starts=fault != "no start", by_plan=by_plan)
            if is_finished:
                with suppress(fl.Error, RuntimeError):
                    trainer.finish()
            trainer.assert_stopped()


@pytest.fixture
def _packing_that_moves_codes(monkeypatch):
    """As on a GPU. The reference path's packed bytes are the stored ones, which hides what an update leaves of them."""
    pack, unpack = ReferencePath.pack, ReferencePath.unpack
    monkeypatch.setattr(
        ReferencePath, "pack", lambda *given: (lambda codes, scales: (codes.flip(1), scales))(*pack(*given))
    )
    monkeypatch.setattr(
        ReferencePath, "unpack", lambda path, layout, codes, scales: unpack(path, layout, codes.flip(1), scales)
    )


@pytest.mark.usefixtures("_packing_that_moves_codes")
def test_a_planned_update_that_leaves_packed_bytes_in_one_part_is_refused(version, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    folder, tensors, *twin = version("dense", "fp8", 0)
    trainer = Trainer(folder, tensors, "planned")
    for _ in range(2):  # the same values again are no sign of a missing part
        trainer.send(in_order(tensors, 0))
    with pytest.raises(fl.Error, match=r"k_proj.weight never reached"):
        trainer.send(in_order(damaged(tensors, "a piece missing", only_scales=False), 0))
    trainer.assert_stopped()
    trainer.send(in_order(tensors, 0))
    assert_like_stock(trainer.model, *twin, 2**-8)


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_a_start_from_random_values_takes_updates_as_they_are_stored(version, monkeypatch, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    folder, tensors, *twin = version("experts", "rotated", 0)
    trainer = Trainer(folder, tensors, mode, load_format="dummy")
    trainer.send(in_order(tensors, 1))
    assert_like_stock(trainer.model, *twin, 2**-8)


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_a_layer_that_turned_out_to_hold_16_bits_is_updated_in_16_bits(version, monkeypatch, mode):
    def partly_plain(seed):
        folder, tensors, _, twin = version("dense", "fp8", seed)
        kept = {name: tensor for name, tensor in tensors.items() if "o_proj.weight" not in name}
        return folder, kept | {name: tensor for name, tensor in twin.items() if "o_proj" in name}

    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    trainer, (_, second), name = (
        Trainer(*partly_plain(0), mode),
        partly_plain(1),
        "model.layers.0.self_attn.o_proj.weight",
    )
    trainer.send(in_order(second, 0))
    assert torch.equal(trainer.model.get_parameter(name), second[name])
    with pytest.raises(fl.Error, match="an update must be stored as the checkpoint that the engine started from"):
        trainer.send(in_order(version("dense", "fp8", 1)[1], 0))
