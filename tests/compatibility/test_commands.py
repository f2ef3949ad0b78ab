"""Every released command and flag, and the keys of their JSON."""

import json

import pytest
import torch

import fp8linear as fl
from fp8linear.cli import main

from .common import CLASSES, STORED, digests, layers_of, read_tensors

FP8 = STORED / "checkpoints/fp8-block"
BENCH = ["--shape", "256x256", "--shape", "128x384", "--tokens", "1,16", "--scheme", "int8-block", "--block", "1x128"]
BENCH += ["--path", "auto", "--no-rivals", "--json"]


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert ending.value.code == status, err
        return err if status else out

    return run


def assert_keys(report, keys):
    assert set(keys.split()) <= set(report)


def test_version(run):
    assert run("--version") == f"fp8linear {fl.__version__}\n"


@pytest.mark.parametrize("scheme", CLASSES)
def test_convert_without_a_search_gives_the_bits_of_quantize_model(run, source, tmp_path, scheme):
    run("convert", source, tmp_path / "out", "--scheme", scheme, "--no-search", "--device", "cpu")
    fl.save_model(fl.load_model(source, scheme=scheme, device="cpu"), tmp_path / "saved")
    assert digests(read_tensors(tmp_path / "out")) == digests(read_tensors(tmp_path / "saved"))


def test_convert_leaves_layers_out_and_replaces_a_model(run, source, tmp_path):
    dest = tmp_path / "out"
    run("convert", source, dest, "--ignore", "o_proj", "--ignore", "self_attn", "--search", "--device", "auto")
    assert len(layers_of(fl.load_model(dest, device="cpu"))) == 3
    run("convert", source, dest, status=1)
    run("convert", source, dest, "--force", "--scheme", "mxfp8", "--aligned-only")
    assert len(layers_of(fl.load_model(dest, device="cpu"))) == 7  # every K is a multiple of 32


def test_convert_dequantizes(run, tmp_path):
    run("convert", FP8, tmp_path / "out", "--scheme", "bf16")
    tensors = read_tensors(tmp_path / "out")
    for name, layer in layers_of(fl.load_model(FP8, device="cpu")).items():
        assert torch.equal(tensors[f"{name}.weight"], layer.dequantize().bfloat16())


def test_inspect(run):
    assert "fp8-block" in run("inspect", FP8)
    report = json.loads(run("inspect", FP8, "--json"))
    assert (report["scheme"], report["faults"], report["paths"]["Hopper"]) == ("fp8-block", [], "hopper")
    assert_keys(report, "model model_type dialect encodings shards tensors parameters bytes quantized_bytes")
    assert_keys(report, "bytes_by_dtype unquantized_linear_layers ragged_layers")


def test_compare(run, source, tmp_path):
    run("convert", source, tmp_path / "out")
    (tmp_path / "text").write_text(" ".join(f"w{number}" for number in range(32)))
    arguments = ["compare", source, tmp_path / "out", "--text", tmp_path / "text"]
    assert "KL" in run(*arguments)
    report = json.loads(run(*arguments, "--json", "--device", "cpu"))
    assert (report["tokens"], report["path"]) == (31, "reference")
    assert 0 < report["kl"] < 0.05
    assert_keys(report, "top1_agreement original_perplexity quantized_perplexity")


def test_generate(run, source):
    options = ["--prompt", "w4 w5", "--scheme", "int8-rotated", "--max-new-tokens", 3, "--device", "cpu"]
    assert 1 <= len(run("generate", source, *options).split()) <= 3


def test_doctor_and_the_cache_folder(run, monkeypatch, tmp_path):
    monkeypatch.setenv("FP8LINEAR_SELF_CHECK", "off")
    monkeypatch.delenv("FP8LINEAR_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert str(tmp_path / "fp8linear") in run("doctor")
    monkeypatch.setenv("FP8LINEAR_CACHE_DIR", str(tmp_path / "own"))
    report = json.loads(run("doctor", "--json", "--recheck"))
    assert (report["cache"], report["versions"]["fp8linear"]) == (str(tmp_path / "own"), fl.__version__)
    assert_keys(report["devices"][0], "name description paths faults")
    assert_keys(report["devices"][0]["paths"]["fp8-block"], "name target reason forced checks")


def test_bench_takes_its_flags_and_then_asks_for_a_gpu(run, monkeypatch, source, tmp_path):
    """An unknown flag would give the status 2."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for flags in (
        [],
        BENCH,
        ["--model", source, "--rivals", "--plot", tmp_path / "a.png"],
        ["--quantization", "--json"],
    ):
        assert "GPU" in run("bench", *flags, status=1)


@pytest.mark.gpu
def test_bench(run, source, tmp_path):
    report = json.loads(run("bench", *BENCH, "--model", source, "--plot", tmp_path / "speed.png"))
    assert (report["scheme"], report["block"], report["rivals"]) == ("int8-block", [1, 128], [])
    assert_keys(report, "device versions path peak_gbps peak_tflops")
    assert [(case["n"], case["k"], case["m"]) for case in report["cases"][:2]] == [(256, 256, 1), (256, 256, 16)]
    assert_keys(report["cases"][0], "microseconds error tflops gbps others refusals")
    assert (tmp_path / "speed.png").stat().st_size
