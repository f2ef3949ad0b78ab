"""What the Blackwell kernels believe of the hardware, against what CUTLASS does."""

import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from fp8linear.kernels import mx_quantizer

ROOT = Path(__file__).parents[2]
CUTLASS = Path(sys.prefix, "cutlass/cutlass_library/source/include")

pytestmark = pytest.mark.skipif(not CUTLASS.is_dir(), reason="needs CUTLASS's headers, which `make test` fetches")


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folders = [Path(folder, "cu13/include") for folder in find_spec("nvidia").submodule_search_locations]
    cuda = next((folder for folder in folders if (folder / "cccl").is_dir()), None)
    if not (cuda and shutil.which("g++")):
        pytest.skip("needs g++, and the CUDA headers that come with vLLM")
    program = tmp_path_factory.mktemp("cutlass") / "oracle"
    includes = [f"-I{folder}" for folder in (CUTLASS, cuda, cuda / "cccl", ROOT / "csrc", ROOT / "tests/support/twins")]
    subprocess.run(
        ["g++", "-std=c++20", "-w", *includes, ROOT / "tests/kernels/cutlass_oracle.cpp", "-o", program], check=True
    )
    return subprocess.check_output([program], text=True).splitlines()


def test_descriptors_swizzles_and_fragments(report):
    assert [line for line in report if "differs" in line][:10] == []


def test_the_swizzled_order_of_scales(report):
    scales = torch.arange(1, 300 * 20 + 1).view(300, 20)
    places = torch.tensor([int(place) for place in report[-1].split()])
    assert torch.equal(mx_quantizer.swizzle(scales)[places], scales.flatten())


@pytest.mark.parametrize(("header", "count"), [("tcgen05.cuh", 10), ("mma_scaled.cuh", 1)])
def test_instructions_are_spelt_as_cutlass_spells_them(header, count):
    """ptxas accepts many variants that would do something else. CUTLASS has no fences."""
    ours = re.findall(r"\b(?:tcgen05\.(?!cuh|fence)|mma\.sync)[\w.:]+", (ROOT / "csrc/ptx" / header).read_text())
    theirs = "".join(
        file.read_text() for part in ("cute", "cutlass") for file in (CUTLASS / part / "arch").glob("*.h*")
    )
    assert len(ours) == count
    assert [name for name in ours if not re.search(re.escape(name) + r"[^\w.:]", theirs)] == []
