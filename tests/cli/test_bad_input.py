"""Bad input gets one line that names the culprit, a non-zero status, and leaves nothing behind."""

import json
import os
import re

import huggingface_hub
import pytest
import torch

from fp8linear.checkpoint.folder.files import CONFIG_LIMIT, INDEX

from ..checkpoint.models import read_config, read_tensors, same_bits, write_checkpoint

SHARD = "model-00002-of-00002.safetensors"
UP = "model.layers.1.mlp.up_proj"
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def refused(outcome, pattern):
    lines = outcome.err.splitlines()
    assert (outcome.status, len(lines)) == (1, 1), outcome
    assert re.match(f"error: .*{pattern}.*; .+", lines[0]), lines[0]


def _pickle_only(folder):
    for path in folder.glob("model*"):
        path.unlink()
    torch.save({"weight": torch.ones(1)}, folder / "pytorch_model.bin")


def _index(shard):
    return lambda folder: (folder / INDEX).write_text(json.dumps({"weight_map": {"absent.weight": shard}}))


def _config(content):
    return lambda folder: (folder / "config.json").write_bytes(content)


def _pipe(name):
    def spoil(folder):
        (folder / name).unlink()
        os.mkfifo(folder / name)

    return spoil


def _omit_a_shard(folder):
    places = json.loads((folder / INDEX).read_text())["weight_map"]
    (folder / INDEX).write_text(json.dumps({"weight_map": {k: v for k, v in places.items() if v != SHARD}}))


def _misplace(folder):
    places = json.loads((folder / INDEX).read_text())["weight_map"]
    (folder / INDEX).write_text(json.dumps({"weight_map": places | {"absent.weight": SHARD}}))


def _spoil_metadata(folder):
    (folder / SHARD).write_bytes((folder / SHARD).read_bytes().replace(b'"format":"pt"', b'"format":1234'))


DAMAGE = {
    "metadata": (_spoil_metadata, f"{SHARD}: .*header"),
    "index omits a shard": (_omit_a_shard, f"{INDEX}: it omits {SHARD}"),
    "shard a pipe": (_pipe(SHARD), f"{SHARD}: .*not a regular file"),
    "index a pipe": (_pipe(INDEX), f"{INDEX}: .*not a regular file"),
    "config a pipe": (_pipe("config.json"), "config.json: .*not a regular file"),
    "config of too many values": (_config(b'{"a": [' + b"1," * 500_000 + b"1]}"), "config.json: .*500,000 values"),
    "config 33 deep": (_config(b'{"a":' + b"[" * 32 + b"]" * 32 + b"}"), "config.json: .*32 levels"),
    "weights named outside": (
        _config(b'{"model_type": "llama", "transformers_weights": "../a.safetensors"}'),
        "transformers_weights: it points outside",
    ),
    "missing shard": (lambda folder: (folder / SHARD).unlink(), f"{SHARD}: the file is missing"),
    "truncated shard": (lambda folder: os.truncate(folder / SHARD, 5000), f"{SHARD}: truncated"),
    "empty shard": (lambda folder: os.truncate(folder / SHARD, 0), f"{SHARD}: truncated"),
    "web page": (lambda folder: (folder / SHARD).write_text("<html>403</html>"), f"{SHARD}: this is not a safetensors"),
    "LFS pointer": (lambda folder: (folder / SHARD).write_text(LFS), f"{SHARD}: this is a Git LFS pointer"),
    "pickle": (_pickle_only, "pytorch_model.bin: these weights are a pickle"),
    "no index": (lambda folder: (folder / INDEX).unlink(), f"{INDEX}: the file is missing"),
    "index upwards": (_index(f"../model/{SHARD}"), f"{INDEX}: it points outside"),
    "index absolute": (_index(f"/{SHARD}"), f"{INDEX}: it points outside"),
    "index of numbers": (_index(3), f"{INDEX}: weight_map"),
    "index misplaces": (_misplace, f"{SHARD}: the index places absent.weight here"),
    "no config": (lambda folder: (folder / "config.json").unlink(), "config.json: the file is missing"),
    "broken config": (_config(b'{"model_type": "llama",}'), "config.json: not valid JSON.*line 1"),
    "config a list": (_config(b"[]"), "config.json: holds a list"),
    "config nested deeply": (_config(b"[" * 100_000), "config.json: .*32 levels"),
    "config too large": (
        lambda folder: os.truncate(folder / "config.json", CONFIG_LIMIT.bytes + 1),
        "config.json: .*limit",
    ),
    "AWQ": (_config(b'{"quantization_config": {"quant_method": "awq"}}'), "config.json: .*'awq'"),
    "no 8-bit weight": (_config(b'{"quantization_config": {"quant_method": "fp8"}}'), "config.json: it says fp8"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_folder(run, model, tmp_path, damage):
    spoil, pattern = DAMAGE[damage]
    spoil(model)
    refused(run("convert", model, tmp_path / "out"), pattern)
    refused(run("inspect", model), pattern)
    refused(run("generate", model, "--prompt", "w5"), pattern)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({f"{UP}.weight_scale_inv": None}, f"{UP}.weight_scale_inv, are missing"),
        ({f"{UP}.weight_scale_inv": torch.ones(1, 2)}, rf"{UP}.weight_scale_inv: the scales have shape \(1, 2\)"),
        ({f"{UP}.weight_scale_inv": torch.ones(2, 1).long()}, f"{UP}.weight_scale_inv: .*int64"),
        ({f"{UP}.weight_scale_inv": torch.full((2, 1), torch.nan)}, f"{UP}.weight: a weight scale is NaN"),
        ({f"{UP}.weight": torch.ones(256, 128)}, f"{UP}.weight: it has scales but"),
        ({f"{UP}.weight": torch.ones(256, 128, dtype=torch.int8)}, f"{UP}.weight.*stored as torch.int8"),
        ({f"{UP}.weight_scale_inv": None, f"{UP}.scale": torch.ones(2, 1)}, "DeepSeek-V4"),
    ],
)
def test_a_damaged_8_bit_weight(run, model, tmp_path, changes, pattern):
    run("convert", model, tmp_path / "fp8")
    tensors = {name: t for name, t in (read_tensors(tmp_path / "fp8") | changes).items() if t is not None}
    source = write_checkpoint(tmp_path / "bad", tensors, config=read_config(tmp_path / "fp8"))
    refused(run("convert", source, tmp_path / "out", "--scheme", "bf16"), pattern)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite(run, tmp_path, value):
    weight = torch.ones(300, 128)
    weight[299, 5] = value
    source = write_checkpoint(tmp_path / "in", {f"{UP}.weight": weight})
    refused(run("convert", source, tmp_path / "out"), f"{UP}.weight: the weight holds NaN or infinite")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_bad_arguments(run, model, tmp_path):
    out = tmp_path / "out"
    refused(run("convert", tmp_path / "modle", out), "modle: no such folder")
    refused(run("convert", model / SHARD, out), "this is a file")
    refused(run("convert", model, out, "--ignore", "up_pro"), "'up_pro' matches no tensor")
    refused(run("convert", model, out, "--ignore", "layers"), "no linear layer is left")
    refused(run("convert", model, out, "--scheme", "fp4"), "unknown scheme 'fp4'")
    refused(run("convert", model, out, "--scheme", "bf16"), "not quantized")
    refused(run("convert", model, out, "--device", "tpu"), "unknown device")
    refused(run("convert", model, out, "--workers", "0"), "the number of workers is 0")
    refused(run("generate", model, "--prompt", " ", "--scheme", "mxfp8"), "the prompt is empty")
    refused(run("generate", model, "--prompt", "w5 " * 64, "--scheme", "mxfp8"), "64 tokens")
    refused(run("compare", model, model, "--text", tmp_path / "absent.txt"), "absent.txt")
    refused(run("compare", model, model, "--text", model / SHARD), "not UTF-8")
    assert not out.exists()
    out.write_text("mine")
    refused(run("convert", model, out, "--force"), "out: this is a file")
    refused(run("convert", model, out / "inner"), "cannot be written")
    for file in model.glob("tokenizer*"):
        file.unlink()
    refused(run("generate", model, "--prompt", "w5"), "no tokenizer")


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (["~nouser/x"], "no such user"),
        (["x" * 300], "too long"),
        ([".", "--revision", "v2"], "only to a Hub id"),
        ([".", "--subfolder", "absent"], "absent: no such folder"),
    ],
    ids=["home", "long", "revision", "subfolder"],
)
def test_a_source_that_cannot_exist(run, tmp_path, arguments, pattern):
    refused(run("inspect", *arguments), pattern)
    refused(run("convert", *arguments, tmp_path / "out"), pattern)


@pytest.mark.parametrize(
    "odd", [{"architectures": 5}, {"architectures": [[]]}, {"text_config": "x"}, {"model_type": []}]
)
def test_settings_that_a_conversion_does_not_need_are_carried_over_as_they_are(run, tmp_path, odd):
    source = write_checkpoint(tmp_path / "in", {f"{UP}.weight": torch.ones(8, 8)}, config={"model_type": "llama"} | odd)
    assert run("inspect", source).status == run("convert", source, tmp_path / "out").status == 0
    assert read_config(tmp_path / "out").items() >= odd.items()


def test_a_config_at_the_limits_converts(run, tmp_path):
    config = {"model_type": "llama", "deep": json.loads("[" * 31 + "]" * 31), "long": [0] * 499_000}
    source = write_checkpoint(tmp_path / "in", {f"{UP}.weight": torch.ones(8, 8)}, config=config)
    assert run("convert", source, tmp_path / "out").status == run("inspect", tmp_path / "out").status == 0


def test_control_characters_in_a_name_never_reach_the_terminal(run, tmp_path):
    tensors = {f"{UP}.weight": torch.ones(8, 8), "\x1b[2J.weight": torch.full((8, 8), torch.nan)}
    source = write_checkpoint(tmp_path / "in", tensors)
    converted = run("convert", source, tmp_path / "out")
    write_checkpoint(source, {name: tensor.to(torch.float8_e4m3fn) for name, tensor in tensors.items()})
    inspected = run("inspect", source)
    for text in (converted.out, converted.err, inspected.out, inspected.err):
        assert "\\x1b[2J" in text
        assert "\x1b" not in text


def test_a_name_that_is_neither_a_folder_nor_on_the_hub(run, tmp_path, monkeypatch):
    def absent(*arguments, **options):
        raise OSError("404 Client Error.\n\nRepository Not Found")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", absent)
    refused(run("convert", "models/lama", tmp_path / "out"), r"models/lama: no such folder.*\(404")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_and_linked_files_are_ordinary(run, model, tmp_path, encoding):
    run("convert", model, tmp_path / "expected")
    reply = run("generate", model, "--prompt", "w5", "--max-new-tokens", 2).out
    (snapshot := tmp_path / "snapshot").mkdir()
    for path in model.iterdir():
        (snapshot / path.name).symlink_to(f"../model/{path.name}")
    for name in ("config.json", "generation_config.json", INDEX):
        (model / name).write_text((model / name).read_text(), encoding=encoding, newline="\r\n")
    assert run("convert", snapshot, tmp_path / "out").status == 0
    assert same_bits(read_tensors(tmp_path / "out"), read_tensors(tmp_path / "expected"))
    assert read_config(tmp_path / "out") == read_config(tmp_path / "expected")
    assert not any(path.is_symlink() for path in (tmp_path / "out").iterdir())
    assert run("generate", snapshot, "--prompt", "w5", "--max-new-tokens", 2).out == reply != ""
