import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download

import fp8linear as fl

EXAMPLES = Path(__file__).parents[1] / "examples"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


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


@pytest.mark.parametrize("name", ["convert_and_load", "convert_and_serve", "serve_adapter"])
def test_an_example_without_its_arguments_shows_them(name, monkeypatch):
    monkeypatch.setattr(sys, "argv", [f"{name}.py"])
    with pytest.raises(SystemExit, match=f"python examples/{name}.py "):
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


def test_a_lora_trains_on_smollm2_and_loads_again(tmp_path, monkeypatch, capsys):
    peft = pytest.importorskip("peft")
    files = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
    (folder,) = {Path(hf_hub_download(SMOL, name)).parent for name in files}
    monkeypatch.setattr(sys, "argv", ["train_adapter.py", str(folder), str(tmp_path)])
    script = runpy.run_path(str(EXAMPLES / "train_adapter.py"))
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses[-1] < 0.3 * losses[0]

    model, tokens = script["model"].eval(), script["tokens"]
    with torch.no_grad():
        trained = model(input_ids=tokens).logits
        base = model.unload()
        assert sum(isinstance(module, fl.BlockFP8Linear) for module in base.modules()) == 210
        assert torch.equal(peft.PeftModel.from_pretrained(base, tmp_path)(input_ids=tokens).logits, trained)
    assert torch.equal(trained[0, 2:-1].argmax(-1), tokens[0, 3:])  # it has learnt the password


def test_a_diffusion_transformer_is_converted_and_loaded(monkeypatch, capsys):
    pytest.importorskip("diffusers")
    monkeypatch.setattr(sys, "argv", ["diffusion_transformer.py"])
    runpy.run_path(str(EXAMPLES / "diffusion_transformer.py"))
    layer, result = capsys.readouterr().out.strip().splitlines()
    assert layer.startswith("BlockFP8Linear(in_features=256")
    assert 0 < float(re.search(r"by (\S+)%", result)[1]) < 8
