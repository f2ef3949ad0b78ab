"""`fp8linear compare` with schemes that it tries in memory."""

import json
import shlex
import shutil

import pytest
import torch
import transformers

import fp8linear as fl

from ..checkpoint.models import build, distance, read_tensors

IDS = list(range(4, 64))


@pytest.fixture
def compare(run, tmp_path):
    (tmp_path / "text").write_text(" ".join(f"w{number}" for number in IDS))
    return lambda *arguments: run("compare", *arguments, "--text", tmp_path / "text", "--device", "cpu")


def report(outcome):
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def saved_with_tokenizer(network, source, folder):
    network.save_pretrained(folder)
    for file in source.glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


def test_a_scheme_in_memory_measures_as_its_checkpoint_does(compare, run, model, tmp_path):
    options = ("--ignore", "o_proj", "--include", "lm_head")
    result = report(compare(model, "--scheme", "fp8-block", "--scheme", "int8-rotated", *options, "--json"))
    assert result["original_bytes"] == sum(tensor.nbytes for tensor in read_tensors(model).values())
    assert [row["scheme"] for row in result["schemes"]] == ["fp8-block", "int8-rotated"]
    for row in result["schemes"]:
        folder = tmp_path / row["scheme"]
        run("convert", model, folder, "--scheme", row["scheme"], "--no-search", *options)
        stored = report(compare(model, folder, "--json"))
        assert {key: row[key] for key in stored} == stored
        assert row["bytes"] == sum(tensor.nbytes for tensor in read_tensors(folder).values())


def test_by_default_one_table_has_every_scheme_and_the_command_for_the_best(compare, run, model, monkeypatch):
    monkeypatch.chdir(model.parent)
    _, table, advice = compare(model.parent, "--subfolder", model.name, "--ignore", "o_proj").out.split("\n\n")
    header, *rows = table.splitlines()
    assert header.split() == ["Scheme", "KL", "Top-1", "Size", "Path"]
    kl = {row.split("  ")[0]: float(row.split()[-5]) for row in rows}
    assert list(kl) == ["fp8-block", "int8-block", "int8-rotated", "mxfp8", "int8-rotated (channel)"]
    assert kl[advice.splitlines()[0].removeprefix("Closest").strip()] == min(kl.values())
    program, *words = shlex.split(advice.splitlines()[-1])
    assert (program, words[-4:]) == ("fp8linear", ["--ignore", "o_proj", "--subfolder", model.name])
    assert "as int8-rotated (channel)" in run(*words).out


@pytest.mark.parametrize("kind", ["encoder", "encoder-decoder"])
@torch.no_grad()
def test_other_models_are_judged_by_the_error_of_their_outputs(compare, model, tmp_path, kind):
    inputs = {"input_ids": torch.tensor([IDS])}
    if kind == "encoder":
        network = build("bert").bert.float()
        network.pooler = transformers.models.bert.modeling_bert.BertPooler(network.config)
    else:
        config = transformers.T5Config(vocab_size=96, d_model=32, d_ff=64, d_kv=16, num_heads=2, num_layers=1)
        network = transformers.T5ForConditionalGeneration(config).eval()
        inputs["decoder_input_ids"] = torch.tensor([[0, *IDS[:-1]]])
    folder = saved_with_tokenizer(network, model, tmp_path / kind)
    (row,) = report(compare(folder, "--scheme", "fp8-block", "--layers", "--json"))["schemes"]
    expected = network(**inputs)[0]
    assert row["output_error"] == pytest.approx(distance(fl.quantize_model(network)(**inputs)[0], expected), rel=0.02)
    assert ("kl" in row, "original_perplexity" in row) == (kind != "encoder", False)
    assert sum(layer["share"] for layer in row["layers"]) == pytest.approx(1)
    assert "Output error" in compare(folder, "--scheme", "mxfp8").out


def test_the_ranking_finds_a_layer_with_outliers_and_its_advice_helps(compare, run, model, tmp_path):
    network, culprit = build("llama"), "model.layers.1.mlp.down_proj"
    network.get_submodule(culprit).weight.data[:, [0, 128]] = 8  # they set INT8's step, and multiply only zeros
    network.model.layers[1].mlp.up_proj.weight.data[[0, 128]] = 0
    folder = saved_with_tokenizer(network, model, tmp_path / "outliers")
    (row,) = report(compare(folder, "--scheme", "int8-block", "--layers", "--json"))["schemes"]
    assert row["layers"][0]["name"] == culprit
    assert row["layers"][0]["share"] == pytest.approx(1 - row["with_ignore"]["kl"] / row["kl"], abs=0.05)
    assert row["with_ignore"]["kl"] < 0.2 * row["kl"]

    advice = shlex.split(compare(folder, "--scheme", "int8-block", "--layers").out.partition("Helps most:")[2])
    assert advice == ["--ignore", "layers.1.mlp.down_proj"]
    run("convert", folder, tmp_path / "out", "--scheme", "int8-block", *advice)
    assert report(compare(folder, tmp_path / "out", "--json"))["kl"] == row["with_ignore"]["kl"]


def test_options_that_contradict_each_other_are_named(compare, run, model, tmp_path):
    run("convert", model, tmp_path / "out", "--no-search")
    for arguments, message in [
        ((model, tmp_path / "out", "--scheme", "mxfp8"), "leave out either them or the second model"),
        ((model, "--quantized-subfolder", "x"), "need a second model"),
        ((tmp_path / "out",), "already quantized"),
        ((model, "--scheme", "fp4"), "unknown scheme 'fp4'"),
        ((model, "--ignore", "absent"), "matches no module"),
        ((model, model, "--layers"), "pass the original first"),
    ]:
        status, out, err = compare(*arguments)
        assert (status, out) == (1, "")
        assert message in err


def test_block_channel_reaches_compare_convert_and_generate(compare, run, model, tmp_path):
    rows = report(compare(model, "--block", "channel", "--json"))["schemes"]
    assert [row["scheme"] for row in rows] == ["fp8-block", "int8-block", "int8-rotated"]
    options = ("--scheme", "int8-rotated", "--block", "channel")
    assert "as int8-rotated (channel)" in run("convert", model, tmp_path / "out", *options).out
    stored = report(compare(model, tmp_path / "out", "--json"))
    assert {key: rows[2][key] for key in stored} == stored
    assert rows[2]["bytes"] == sum(tensor.nbytes for tensor in read_tensors(tmp_path / "out").values())
    prompt = ("--prompt", "w5 w6", "--max-new-tokens", 4, "--device", "cpu")
    reply = run("generate", model, *prompt, *options)
    assert (reply.status, reply.out) == (0, run("generate", tmp_path / "out", *prompt).out)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--block", "row"), "give channel"),
        (("--block", ""), "give channel"),
        (("--block", "1x128"), "engines do not read"),
        (("--block", "channel", "--scheme", "mxfp8"), "mxfp8 has no block 'channel'"),
        (("--block", "channel", "--scheme", "bf16"), "no meaning"),
    ],
)
def test_a_block_that_cannot_be_written_is_refused(run, model, tmp_path, options, message):
    outcome = run("convert", model, tmp_path / "out", *options)
    assert outcome.status
    assert message in outcome.err
    assert not (tmp_path / "out").exists()
