"""Classes that keep their released module names still look whole to the tools that follow `__module__`."""

import inspect
import pickle
import typing
from importlib import import_module

import pytest

from fp8linear._moved import PICKLED_CLASSES


@pytest.mark.parametrize(("old", "name"), [(old, name) for old, names in PICKLED_CLASSES.items() for name in names])
def test_a_class_can_be_found_by_its_old_name(old, name):
    cls = getattr(import_module(f"fp8linear.{old}"), name)
    assert f"fp8linear.{old}".encode() in pickle.dumps(cls)
    assert f"class {name}" in inspect.getsource(cls)
    assert isinstance(typing.get_type_hints(cls), dict)
