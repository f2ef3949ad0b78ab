"""Every module that was directly under `fp8linear` is still there, by each way of importing it."""

import importlib
import subprocess
import sys

import pytest

import fp8linear as fl

MODULES = {
    "api": "load_model quantize_model save_model",
    "bench": "",
    "checkpoint": "",
    "cli": "app main",
    "cuda": "",
    "diagnosis": "Diagnosis diagnose",
    "errors": "Error SlowPathWarning UnquantizedWarning about",
    "experts": "QuantExperts",
    "folding": "",
    "functional": "matmul quantize",
    "fusion": "can_fuse",
    "hooks": "",
    "integrations": "",
    "linear": "QuantLinear BlockFP8Linear BlockInt8Linear RotatedInt8Linear MXFP8Linear layer_class",
    "model": "",
    "mx": "Swizzled quantize_mxfp8",
    "names": "matches",
    "ops": "Packed pack unpack prepare",
    "paths": "Layout PATHS Selection select_path",
    "quantized": "Quantized concatenate",
    "reencoding": "",
    "reference": "matmul quantize",
    "rotation": "rotate",
    "schemes": "Scheme SCHEMES FP8_BLOCK INT8_BLOCK INT8_ROTATED MXFP8 get_scheme",
    "version": "__version__",
    "weight_view": "WeightView",
}
"""With the names in each that the docs offer or lead to, or that pickles hold."""

ON_DEMAND = {"bench", "checkpoint", "cli", "diagnosis", "fusion", "integrations"}
"""`import fp8linear` alone made attributes of all the others."""

EXPORTED = """BlockFP8Linear BlockInt8Linear Error MXFP8Linear QuantExperts QuantLinear Quantized RotatedInt8Linear
    Selection SlowPathWarning Swizzled UnquantizedWarning __version__ concatenate load_model matmul quantize
    quantize_model quantize_mxfp8 save_model select_path"""


@pytest.mark.parametrize("name", MODULES)
def test_a_module_has_its_old_name(name):
    module, scope = importlib.import_module(f"fp8linear.{name}"), {}
    exec(f"import fp8linear.{name}\nfrom fp8linear import {name} as taken\ndotted = fp8linear.{name}", scope)
    assert scope["taken"] is scope["dotted"] is module
    for member in MODULES[name].split():
        found = getattr(module, member)
        if member in fl.__all__ and name != "reference":
            assert found is getattr(fl, member)


def test_the_package_exports_what_it_did():
    scope = {}
    exec("from fp8linear import *", scope)
    assert set(EXPORTED.split()) <= set(scope)


def test_a_bare_import_is_light_and_gives_the_modules_as_attributes():
    program = f"""
import sys, torch, fp8linear
assert not torch.cuda.is_initialized() and not {{"vllm", "transformers"}} & set(sys.modules)
torch.ops.fp8linear.linear, torch.ops.fp8linear.linear_quantized
for name in {sorted(MODULES.keys() - ON_DEMAND)}:
    getattr(fp8linear, name)
from fp8linear import fusion
torch.ops.fp8linear.gate_linear, torch.ops.fp8linear.norm_linear
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
