"""An installed copy works outside the checkout, with its CUDA sources inside it."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from .support.sass import needs_compiler

ROOT = Path(__file__).parents[1]
UV = [sys.executable, "-m", "uv", "--quiet"]
CHECK = """
import sys, torch, fp8linear as fl
from fp8linear.cuda import compiler
from fp8linear.paths import Layout, Signature
from fp8linear.kernels.sm90.configs import CONFIGS
from fp8linear.kernels.sm90.kernel import kernel_of
assert fl.__file__.startswith(sys.argv[1]), fl.__file__
layout = Layout("hopper", fl.BlockFP8Linear.scheme, 256, 256, (128, 128))
kernel = kernel_of(CONFIGS[0], layout, Signature(torch.bfloat16, torch.bfloat16), 0)
assert compiler.build(kernel.source).startswith(b"\\x7fELF")
assert compiler.compiled
"""


def wheel(folder):
    subprocess.run([*UV, "build", "--out-dir", folder, ROOT], check=True)  # by way of the source archive
    return next(folder.glob("fp8linear-*-py3-none-any.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return f"git+{ROOT.as_uri()}"


@needs_compiler
@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_compiles_its_kernels(tmp_path, source):
    pytest.importorskip("uv")
    site = tmp_path / "site"
    install = ["pip", "install", "--python", sys.executable, "--no-deps", "--target", site, source(tmp_path / "dist")]
    subprocess.run([*UV, *install], check=True)
    environment = os.environ | {"PYTHONPATH": str(site), "FP8LINEAR_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", CHECK, site], cwd=tmp_path, env=environment, check=True)
    usage = subprocess.check_output([site / "bin/fp8linear", "--help"], cwd=tmp_path, env=environment, text=True)
    assert "generate" in usage


def test_the_steps_of_the_dockerfile(tmp_path):
    """In an environment that has all of this one's packages but ours, and with no index to download from."""
    pytest.importorskip("uv")
    image, packages = tmp_path / "image", Path(sysconfig.get_path("purelib"))
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", image], check=True)
    for package in packages.iterdir():
        if "fp8linear" not in package.name:
            (image / packages.relative_to(sys.prefix) / package.name).symlink_to(package)
    if not (packages / "pip").exists():
        subprocess.run([image / "bin/python", "-m", "ensurepip"], check=True)
    wheel(tmp_path)
    script = ""
    for step, rest in re.findall(r"(?m)^([A-Z]+) (.*)", (ROOT / "examples/Dockerfile").read_text()):
        rest = rest.replace("/opt/", f"{image}/opt/")
        forms = {"FROM": "", "COPY": f"mkdir -p {rest.split()[-1]}; cp {rest}", "ENV": f"export {rest}", "RUN": rest}
        script += f"{forms[step]} || exit\n" * bool(forms[step])
    environment = os.environ | {"PATH": f"{image}/bin:{os.defpath}", "PYTHONPATH": "", "PIP_NO_INDEX": "1"}
    output = subprocess.check_output(["sh", "-c", script], cwd=tmp_path, env=environment, text=True)
    assert f"- Kernel cache: {image}/opt/fp8linear/cache" in output
    assert "vllm.general_plugins" in next(image.glob("lib/*/*/fp8linear-*/entry_points.txt")).read_text()
