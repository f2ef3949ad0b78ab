import json
from functools import partial
from importlib import import_module

import pytest
import torch
import transformers

import fp8linear as fl
from fp8linear.bench import quantization, timing
from fp8linear.bench.cases import Case, Measurements, Timing
from fp8linear.bench.plot import save_plot
from fp8linear.bench.shapes import EXPERTS_TOKENS, TOKENS, with_drawn_counts
from fp8linear.integrations.transformers.loading import layer_shapes


def made_up_report():
    def case(m, **others):
        return Case(64, 64, m, 10.0, 0.03, m * 1.0, 900.0, {name: Timing(time, 0.03) for name, time in others.items()})

    cases = [case(1, bf16=5, a=20, b=30), case(1, bf16=20, b=80), case(16, bf16=30)]
    return Measurements("GPU", {}, "fp8-block", (128, 128), "hopper", ["a", "b"], 3000, 1500, cases)


def test_means_take_the_best_rival_of_each_case():
    assert made_up_report().mean_speedups("best") == pytest.approx({1: 4})
    assert made_up_report().mean_speedups("bf16") == pytest.approx({1: 1, 16: 3})


def test_bands_of_tokens_have_means_over_the_floor_and_over_each_rival():
    report = made_up_report()
    report.cases = [
        Case(64, 64, m, 10.0, 0.03, 1.0, 1.0, {"a": Timing(other, 0.03)}, floor=floor)
        for m, other, floor in ((16, 70, 1), (17, 10, 10), (256, 40, 2.5), (257, 30, 10), (1501, 70, 1))
    ]
    means = report.means()
    assert list(means) == ["floor", "a", "best"]
    assert [means["best"][band] for band in ("16", "17-256", "257-1500")] == pytest.approx([7, 2, 3])
    assert [means["floor"][band] for band in ("256", "129-1100")] == pytest.approx([4, 2])
    assert (report.floor(6e6, 1e9), report.floor(6e6, 3e9)) == pytest.approx((2, 4))


def test_the_plot_shows_the_means(tmp_path):
    save_plot(made_up_report(), tmp_path / "plot.svg")
    assert "4.00×" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize("usual", [TOKENS, EXPERTS_TOKENS])
def test_a_seed_draws_a_count_between_each_two_usual_ones(usual):
    draws = [with_drawn_counts(usual, seed) for seed in range(50)]
    assert all(tuple(counts[::2]) == usual and all(m & (m - 1) for m in counts[1::2]) for counts in draws)
    assert draws[0] == with_drawn_counts(usual, 0) != draws[1]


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
        (["--rival", "deepgemm", "--no-rivals"], "drop one of the two"),
        ([], "needs a CUDA GPU"),
        (["--experts"], "needs a CUDA GPU"),
        (["--experts", "--shape", "64x64"], "such as 128x8x2048x768"),
        (["--experts", "--shape", "2x3x64x64"], "a top-k no larger"),
        (["--experts", "--plot", "plot.png"], "--plot is for timing linear layers"),
        (["--quantization"], "needs a CUDA GPU"),
        (["--quantization", "--scheme", "mxfp8"], "--scheme is for timing layers"),
        (["--quantization", "--no-rivals"], "--no-rivals is for timing layers"),
    ],
)
def test_bad_input_is_one_line(run, monkeypatch, arguments, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, out, err = run("bench", *arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


@pytest.mark.gpu
def test_a_short_run(run, tmp_path):
    """FP8 costs 2.6% for each operand that it rounds."""
    least, most = (0.025, 0.03) if fl.select_path("fp8-block").name in ("ampere", "weight-only") else (0.03, 0.04)
    options = ["--shape", "2112x7168", "--tokens", "1,100", "--no-rivals"]
    status, out, _ = run("bench", *options, "--json", "--plot", str(tmp_path / "plot.png"))
    assert status == 0
    assert [(case["m"], least < case["error"] < most) for case in json.loads(out)["cases"]] == [(1, True), (100, True)]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "Geometric mean over BF16 cuBLAS" in run("bench", *options)[1]


@pytest.fixture
def timed(monkeypatch):
    """Runs small squares on the CPU. Keeps what each timed call returns, and gives the nth timing the value 2n."""
    results = []

    def microseconds(calls, x):
        results.append([call(x) for call in calls])
        return 2.0 * len(results)

    monkeypatch.setattr(timing, "microseconds", microseconds)
    monkeypatch.setattr(timing, "copies_needed", lambda *_: 2)
    monkeypatch.setattr(timing, "check_gpu", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Card")
    monkeypatch.setattr(quantization, "time_square", partial(quantization.time_square, device="cpu"))
    monkeypatch.setattr(import_module("fp8linear.cli.bench"), "SIDES", (32, 64))
    return results


def test_quantization_contenders_do_their_own_work_on_the_same_inputs(timed):
    quantization.time_square(64)
    casts, *others = timed
    assert not torch.equal(casts[0].float(), casts[1].float())
    wanted = [[(1, 32), None], [None, (32, 1)], [(1, 32), (32, 1)]]
    for results, blocks in zip(others, wanted, strict=True):
        for cast, pair in zip(casts, results, strict=True):
            assert [part and part.block for part in pair] == blocks
            for part in filter(None, pair):
                torch.testing.assert_close(part.dequantize(), cast.float(), rtol=0, atol=2**-9)


@pytest.mark.usefixtures("timed")
def test_quantization_is_printed_beside_the_cast(run):
    status, out, _ = run("bench", "--quantization")
    assert status == 0
    assert [" ".join(line.replace("|", "").split()) for line in out.splitlines() if line.startswith("| ")] == [
        "Side cast rows columns both",
        "32 2.0 (1.00×) 4.0 (2.00×) 6.0 (3.00×) 8.0 (4.00×)",
        "64 10.0 (1.00×) 12.0 (1.20×) 14.0 (1.40×) 16.0 (1.60×)",
    ]


@pytest.mark.usefixtures("timed")
def test_quantization_as_json(run):
    report = json.loads(run("bench", "--quantization", "--json").out)
    assert (report["device"], len(report["squares"])) == ("Card", 2)
    assert report["squares"][0] == {"side": 32, "microseconds": {"cast": 2, "rows": 4, "columns": 6, "both": 8}}


@pytest.mark.gpu
def test_a_run_of_quantization(run):
    status, out, _ = run("bench", "--quantization", "--json")
    assert status == 0
    times = {square["side"]: square["microseconds"] for square in json.loads(out)["squares"]}
    assert list(times) == [256, 512, 1024, 2048, 4096, 8192]
    assert all(0 < times[256][name] < times[8192][name] for name in ("cast", "rows", "columns", "both"))
