"""The names that the released docs list as public."""

import inspect
import pkgutil
import subprocess
import sys

import pytest

EXPORTED = """Activation BlockFP8Linear BlockInt8Linear Error MXFP8Linear QuantExperts QuantLinear Quantized
    RotatedInt8Linear Selection SlowPathWarning Swizzled UnquantizedWarning __version__ concatenate dequantize_model
    load_model load_weights matmul quantize quantize_model quantize_mxfp8 save_model select_path"""

_CHOICE, _RUN = "ignore include block", "path batch_invariant"
CALLS = {  # the arguments that may be given by position, in order, and then those that are given by name
    "quantize_model": ("model scheme", f"{_CHOICE} {_RUN}"),
    "dequantize_model": ("model", ""),
    "load_model": ("source", f"device device_map dtype scheme revision subfolder {_CHOICE} {_RUN}"),
    "save_model": ("model folder", ""),
    "load_weights": ("module source", f"device {_RUN}"),
    "Fp8LinearConfig": ("scheme", f"{_CHOICE} {_RUN}"),
    "integrations.transformers.Fp8LinearConfig": ("scheme", ""),
    "BlockFP8Linear": ("weight bias", _RUN),
    "BlockFP8Linear.from_linear": ("linear", f"block {_RUN}"),
    "BlockFP8Linear.from_quantized": ("codes scales bias", "path dtype offset"),
    "QuantExperts.from_quantized": (
        "gate_up gate_up_scales down down_scales",
        f"scheme activation gate_up_bias down_bias interleaved joint_blocks top_k dtype {_RUN}",
    ),
    "Activation": ("function limit alpha beta", ""),
    "quantize": ("x scheme", "block offset"),
    "quantize_mxfp8": ("x", "rows columns rounding swizzled"),
    "matmul": ("a b", f"bias out accumulate out_dtype {_RUN}"),
    "concatenate": ("parts", ""),
    "Quantized": ("codes scales block offset rotated margins", ""),
    "Quantized.rows": ("self start stop", ""),
    "Quantized.columns": ("self start stop", ""),
    "select_path": ("scheme", "capability nvrtc device path"),
    "Selection": ("name target reason", "checks"),
    "ops.prepare": ("layout device dtype", ""),
    "checkpoint.convert.convert": (
        "source dest scheme",
        f"aligned_only force search device workers revision subfolder {_CHOICE}",
    ),
    "checkpoint.convert.Conversion": ("dest scheme", "device source_bytes dest_bytes errors warnings block"),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_takes_the_arguments_that_it_did(name):
    positional, named = map(str.split, CALLS[name])
    signature = inspect.signature(pkgutil.resolve_name(f"fp8linear.{name}"))
    assert list(signature.bind_partial(*positional).arguments) == positional
    assert set(named) <= set(signature.parameters)


def test_the_package_exports_what_it_did():
    scope = {}
    exec("from fp8linear import *", scope)
    assert set(EXPORTED.split()) <= set(scope)


def test_a_bare_import_is_light_and_gives_the_operators():
    program = """
import sys, torch, fp8linear
assert not torch.cuda.is_initialized() and not {"vllm", "transformers"} & set(sys.modules)
fp8linear.ops.pack, fp8linear.ops.unpack, fp8linear.ops.prepare, fp8linear.ops.fused.can_fuse_mlp
fp8linear.fusion.can_fuse
for name in "linear linear_quantized gate_linear norm_linear mlp norm_mlp experts expert_linear".split():
    getattr(torch.ops.fp8linear, name)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
