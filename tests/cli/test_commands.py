import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fp8linear as fl
from fp8linear.checkpoint.folder.shards import StoredTensor

from ..checkpoint.models import build, write_checkpoint
from ..checkpoint.test_adapter import train

ON_THE_HUB = "distilbert/distilgpt2"
CPU = ("--device", "cpu")


def test_convert_shows_progress_and_a_summary(run, model, tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # by which rich takes any stream for a terminal
    status, out, err = run("convert", model, tmp_path / "8 bit", "--ignore", "down_proj", "--ignore", "o_proj")
    assert status == 0
    assert "Converting" in err
    assert re.search(r"Copied +generation_config.json\n +tokenizer.json", out)
    for text in ("10 tensors", "embedding: model.embed_tokens", "output head: lm_head", "--ignore", "median layer"):
        assert text in out
    assert f"vllm serve '{tmp_path / '8 bit'}' --quantization fp8linear" in out


@pytest.mark.parametrize(
    "name", ["モデル\u3000v2", "a\xa0b", "a\u200cb", "it's\t\\n", os.fsdecode(b"caf\xe9")], ids=ascii
)
def test_a_shell_reads_the_serve_command_as_naming_dest(run, model, tmp_path, name):
    command = re.search(r"^Serve +vllm serve (.+) --quantization", run("convert", model, tmp_path / name).out, re.M)
    assert subprocess.check_output(["bash", "-c", f"printf %s {command[1]}"]) == os.fsencode(tmp_path / name)


def test_convert_merges_an_adapter(run, model, tmp_path):
    train(build("llama"), tmp_path / "adapter")
    out = run("convert", model, tmp_path / "out", "--adapter", tmp_path / "adapter").out
    assert re.search(r"Merged +the adapter, into 4 tensors", out)


def test_the_summary_names_only_the_layers_whose_error_stands_out_and_all_that_are_unknown(run, tmp_path):
    tensors = {f"layers.{n}.{name}.weight": torch.randn(128, 128) for n in range(4) for name in ("mlp.fc1", "eh_proj")}
    tensors["layers.2.mlp.fc1.weight"][0, 0] = 30  # INT8's step grows with the block's largest weight
    source = write_checkpoint(tmp_path / "in", tensors)
    out = run("convert", source, tmp_path / "out", "--scheme", "int8-block").out
    assert re.findall(r"% in (.+)", out) == ["the median layer", "layers.2.mlp.fc1"]
    assert "(--include quantizes it): layers.*.eh_proj\n" in out
    assert "8 tensors" in run("convert", source, tmp_path / "all", "--include", "layers.*.eh_proj").out


def test_inspect_reads_headers_only(run, model, tmp_path, monkeypatch):
    run("convert", model, tmp_path / "out", "--scheme", "mxfp8")
    monkeypatch.delattr(StoredTensor, "read_flat")
    before, after = (json.loads(run("inspect", folder, "--json").out) for folder in (model, tmp_path / "out"))
    assert (before["dialect"], before["unquantized_linear_layers"], before["shards"]) == (None, 14, 2)
    assert (after["dialect"], after["scheme"], after["faults"]) == ("compressed-tensors", "mxfp8", [])
    assert after["parameters"] == before["parameters"]
    assert after["quantized_bytes"] == 2 * (4 * 128 * 128 + 3 * 128 * 256) * 33 // 32
    assert after["paths"]["Hopper"] == fl.select_path("mxfp8", capability=(9, 0), nvrtc=(13, 0)).name
    assert "mxfp8, one scale a 1×32 block in U8: 14 weights" in run("inspect", tmp_path / "out").out


def test_inspect_lists_every_fault(run, model):
    for shard in model.glob("*.safetensors"):
        shard.write_bytes(shard.read_bytes()[:-1])
    status, out, _ = run("inspect", model, "--json")
    assert (status, len(json.loads(out)["faults"])) == (1, 2)
    assert run("inspect", model).out.count("truncated") == 2


def test_compare_agrees_with_a_direct_computation(run, model, tmp_path):
    run("convert", model, tmp_path / "out")
    ids = torch.randint(4, 96, (100,))
    (tmp_path / "text").write_text("\r\n".join(f"w{number}" for number in ids.tolist()), encoding="utf-8-sig")
    result = json.loads(run("compare", model, tmp_path / "out", "--text", tmp_path / "text", "--json", *CPU).out)

    with torch.no_grad():
        models = [fl.load_model(folder, device="cpu", dtype=torch.float32) for folder in (model, tmp_path / "out")]
        p, q = (torch.cat([m(window[None]).logits[0] for window in ids[:-1].split(64)]).log_softmax(-1) for m in models)
    assert result == {
        "tokens": 99,
        "kl": pytest.approx(float(torch.nn.functional.kl_div(q, p, reduction="batchmean", log_target=True)), rel=1e-3),
        "top1_agreement": pytest.approx(float((p.argmax(1) == q.argmax(1)).float().mean())),
        "original_perplexity": pytest.approx(float(torch.nn.functional.nll_loss(p, ids[1:]).exp()), rel=1e-4),
        "quantized_perplexity": pytest.approx(float(torch.nn.functional.nll_loss(q, ids[1:]).exp()), rel=1e-4),
        "path": "reference",
    }
    same = run("compare", model, model, *CPU).out
    assert all(text in same for text in ("the built-in text", "0.00000 nats", "100.00%"))


def test_generate_takes_either_kind_of_model_and_uses_a_chat_template(run, model, tmp_path):
    options = ("--max-new-tokens", 5, *CPU)
    run("convert", model, tmp_path / "out", "--scheme", "int8-block", *CPU)
    stored = run("generate", tmp_path / "out", "--prompt", "w10 w20 w30", *options)
    assert (stored.status, len(stored.out.split())) == (0, 5)
    assert "int8-block on cpu, path reference" in stored.err
    assert run("generate", model, "--scheme", "int8-block", "--prompt", "w10 w20 w30", *options).out == stored.out
    unframed = run("generate", tmp_path / "out", "--prompt", "w20", *options).out
    (tmp_path / "out" / "chat_template.jinja").write_text("w10 {{ messages[0].content }} w30")
    assert run("generate", tmp_path / "out", "--prompt", "w20", *options).out == stored.out != unframed
    assert "not quantized" in run("generate", model, "--prompt", "w20", *options).err


def test_a_real_model_from_the_hub_converts_and_answers(run, tmp_path):
    assert json.loads(run("inspect", ON_THE_HUB, "--json").out)["unquantized_linear_layers"] == 24
    assert run("convert", ON_THE_HUB, tmp_path / "out").status == 0
    reply = run("generate", tmp_path / "out", "--prompt", "The President of the United", "--max-new-tokens", 1)
    assert "States" in reply.out
    assert "fp8-block" in reply.err


def test_the_example_runs(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["convert_and_load.py", str(model), str(tmp_path / "out")])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "convert_and_load.py"), run_name="__main__")
    assert "BlockFP8Linear" in capsys.readouterr().out
