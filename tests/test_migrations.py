"""The names and the version that pickles hold. tests/compatibility opens the pickles of released commits."""

import inspect
import pickle
import typing
from importlib import import_module

import pytest
import torch

import fp8linear as fl
from fp8linear import migrations

from .compatibility.common import qwen_moe


@pytest.mark.parametrize(
    ("old", "name"), [(old, name) for old, (_, names) in migrations.PICKLED_MODULES.items() for name in names]
)
def test_a_class_can_be_found_by_its_pickled_name(old, name):
    cls = getattr(import_module(f"fp8linear.{old}"), name)
    assert f"fp8linear.{old}".encode() in pickle.dumps(cls)
    assert f"class {name}" in inspect.getsource(cls)
    assert isinstance(typing.get_type_hints(cls), dict)


@pytest.mark.parametrize(
    "make",
    [
        lambda: fl.quantize(torch.ones(2, 2), "fp8-block"),
        lambda: fl.quantize_mxfp8(torch.ones(2, 2), swizzled=True)[0],
        lambda: fl.BlockInt8Linear.from_linear(torch.nn.Linear(2, 2)),
        lambda: fl.quantize_model(qwen_moe()).model.layers[0].mlp.experts,
    ],
    ids=["tensor", "swizzled", "layer", "experts"],
)
def test_a_pickle_of_a_later_version_is_refused(make, monkeypatch):
    value = make()
    assert type(pickle.loads(pickle.dumps(value))) is type(value)
    with monkeypatch.context() as later:
        later.setattr(migrations, "VERSION", migrations.VERSION + 1)
        data = pickle.dumps(value)
    with pytest.raises(fl.Error, match="upgrade fp8linear"):
        pickle.loads(data)
