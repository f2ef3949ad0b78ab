"""What `convert --block channel` writes, in families whose loaders reorder rows or rename scales."""

import pytest

from fp8linear.checkpoint.convert import convert

from .models import CPU_ONLY
from .sweep.families import FAMILIES
from .sweep.run import TOLERANCE
from .sweep.tiny import write_tiny
from .whole import differences, load

pytestmark = CPU_ONLY


@pytest.mark.parametrize("name", ["Llama4ForCausalLM", "GraniteMoeForCausalLM"])
def test_stock_vllm_and_the_plugin_load_the_same_right_weights(name, tmp_path):
    source, settings = write_tiny(tmp_path / "source", FAMILIES[name]), FAMILIES[name].settings
    folder = convert(source, tmp_path / "rows", block="channel", search=False, workers=1).dest
    stock, ours = load(folder, flag=None, **settings), load(folder, **settings)
    assert differences(stock, load(source, flag=None, **settings), TOLERANCE) == []
    assert differences(ours, stock) == []
    assert ours.ours == stock.eight_bit != set()
