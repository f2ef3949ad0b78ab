import json

import pytest
import torch
import transformers

from fp8linear.bench.cases import Case, Report, Timing
from fp8linear.bench.plot import save_plot
from fp8linear.integrations.transformers.loading import layer_shapes


def made_up_report():
    def case(m, **others):
        return Case(64, 64, m, 10.0, 0.03, m * 1.0, 900.0, {name: Timing(time, 0.03) for name, time in others.items()})

    cases = [case(1, bf16=5, a=20, b=30), case(1, bf16=20, b=80), case(16, bf16=30)]
    return Report("GPU", {}, "fp8-block", (128, 128), "hopper", ["a", "b"], 3000, 1500, cases)


def test_means_take_the_best_rival_of_each_case():
    assert made_up_report().mean_speedups("best") == pytest.approx({1: 4})
    assert made_up_report().mean_speedups("bf16") == pytest.approx({1: 1, 16: 3})


def test_the_plot_shows_the_means(tmp_path):
    save_plot(made_up_report(), tmp_path / "plot.svg")
    assert "4.00×" in (tmp_path / "plot.svg").read_text()


def test_a_models_shapes_come_from_its_config(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 1}
    transformers.LlamaConfig(num_hidden_layers=2, **sizes).save_pretrained(tmp_path)
    assert layer_shapes(tmp_path) == [(64, 64), (16, 64), (96, 64), (64, 96)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "4096"], "two positive numbers"),
        (["--tokens", "0"], "positive numbers with commas"),
        (["--plot", "no/such/folder/plot.png"], "folder that exists"),
        (["--scheme", "fp4"], "unknown scheme"),
        ([], "needs a CUDA GPU"),
    ],
)
def test_bad_input_is_one_line(run, monkeypatch, arguments, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, out, err = run("bench", *arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


@pytest.mark.gpu
def test_a_short_run(run, tmp_path):
    options = ["--shape", "2112x7168", "--tokens", "1,100", "--no-rivals"]
    status, out, _ = run("bench", *options, "--json", "--plot", str(tmp_path / "plot.png"))
    assert status == 0
    assert [(case["m"], 0.03 < case["error"] < 0.04) for case in json.loads(out)["cases"]] == [(1, True), (100, True)]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "Geometric mean over BF16 cuBLAS" in run("bench", *options)[1]
