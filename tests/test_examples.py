import re
import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_smollm2_is_quantized_and_answers(capsys):
    runpy.run_path(str(EXAMPLES / "quantize_model.py"))
    layer, reply = capsys.readouterr().out.strip().splitlines()
    assert layer.startswith("BlockFP8Linear(in_features=1536, out_features=576")
    assert "Paris" in reply


def test_calling_the_kernels(capsys):
    runpy.run_path(str(EXAMPLES / "call_kernels.py"))
    errors = [float(percent) for percent in re.findall(r"error (\S+)%", capsys.readouterr().out)]
    assert len(errors) == 3
    assert all(3 < error < 4 for error in errors)
