"""The names that the released docs list as public."""

import subprocess
import sys

EXPORTED = """Activation BlockFP8Linear BlockInt8Linear Error MXFP8Linear QuantExperts QuantLinear Quantized
    RotatedInt8Linear Selection SlowPathWarning Swizzled UnquantizedWarning __version__ concatenate dequantize_model
    load_model load_weights matmul quantize quantize_model quantize_mxfp8 save_model select_path"""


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
