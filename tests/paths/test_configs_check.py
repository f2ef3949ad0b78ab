"""When a weight is packed, every config that could serve it proves itself, and races BF16."""

import time
import warnings
from dataclasses import replace

import pytest
import torch

import fp8linear as fl
from fp8linear import ops
from fp8linear.kernels.problem import Layout, Signature
from fp8linear.paths import PATHS, self_check
from fp8linear.paths.reference import ReferencePath, _ReferenceGemm
from fp8linear.paths.self_check import problems, trial
from fp8linear.paths.self_check.problems import ExactLayer, Shape
from fp8linear.paths.self_check.trial import ConfigsTrial, Trial
from fp8linear.quant.blocks import block_name
from fp8linear.quant.schemes import CHANNEL, FP8_BLOCK, MXFP8, SCHEMES

from ..support import chips, twins
from ..support.simulator import CHIPS, Simulator, needs_simulator
from .conftest import SMALL, SMALL_CONFIGS

CPU, BF16 = torch.device("cpu"), torch.bfloat16
RACE = ConfigsTrial._race
KINDS = [(scheme, block) for scheme in SCHEMES.values() for block in scheme.blocks] + [(FP8_BLOCK, (32, 128))]


class Faulty(ReferencePath):
    """It fuses, and has the configs "narrow" and "wide". `flaw` sees each call, and says whether to spoil it."""

    def __init__(self, name, flaw=lambda gemm, m: False):
        self.name, self.flaw = name, flaw

    def fuses(self, layout):
        return True

    def bind(self, layout, signature, device):
        return FaultyGemm(self, layout, signature)


class FaultyGemm(_ReferenceGemm):
    config, calls = "narrow", 0

    def variants(self, m):
        wide = replace(self)
        wide.config = "wide"
        return {"narrow": self, "wide": wide}

    def linear_quantized(self, x, codes, scales, bias, out):
        super().linear_quantized(x, codes, scales, bias, out)
        self.calls += 1
        if callable(self.path.flaw) and self.path.flaw(self, len(out)):
            out[-1, -1] += 16

    def linear_fused(self, x, norm, codes, scales, bias, out):
        if norm:
            total = torch.add(x, norm.residual, out=norm.sum).float()
            x = torch.rms_norm(total, total.shape[1:], norm.gains.float() + norm.gain_offset, norm.epsilon)
        else:
            x = fl.Activation()(*x.float().chunk(2, 1))
        self.linear(x, codes, scales, bias, out)

    @property
    def with_swiglu(self):
        return self if self.config == "wide" else None

    def swiglu(self, x, norm, codes, scales, bias):
        out = x.new_empty((len(x), self.layout.n))
        self.linear_fused(x, norm, codes, scales, bias, out) if norm else self.linear(x, codes, scales, bias, out)
        halves = out.float().chunk(2, 1)
        values = fl.Activation()(*(reversed(halves) if self.path.flaw == "halves" else halves))
        return fl.quantize(values, self.layout.scheme.activations, block=(1, 128))


def weight(block=None):
    return fl.quantize(torch.ones(256, 256), "fp8-block", block=block)


@pytest.mark.parametrize(
    ("flaw", "block", "words"),
    [
        (lambda gemm, m: gemm.config == "wide", None, "128×128 .*M=3, N=136, K=1192 in wide"),
        (lambda gemm, m: gemm.config == "wide" and gemm.signature.fused == "norm", None, "after a norm"),
        (lambda gemm, m: gemm.signature.fused == "gate", None, "after a gate"),
        (lambda gemm, m: gemm.config == "wide" and gemm.calls == 1, None, "only now and then, for M=3"),
        ("halves", None, "SwiGLU of M=40, N=256"),
        (lambda gemm, m: gemm.signature.per_token, "channel", "channel .*M=70 as codes"),
        (lambda gemm, m: gemm.layout.token_block(m) == CHANNEL, "channel", "M=70, N"),
    ],
)
def test_a_flaw_in_any_config_or_use_sends_the_layer_to_the_next_path(offer, monkeypatch, flaw, block, words):
    offer(Faulty("first", flaw), Faulty("next"))
    with pytest.warns(fl.SlowPathWarning, match=f"'next'.*wrong result.*{words}"):
        assert ops.pack(weight(block)).layout.path == "next"
    with pytest.raises(fl.Error, match=r"'first' was forced.*doctor --full --recheck"):
        ops.pack(weight(block), path="first")
    chips.forbid_falling_back(monkeypatch)
    with warnings.catch_warnings(action="ignore"), pytest.raises(pytest.fail.Exception, match="fell back"):
        ops.pack(weight(block))


def test_each_kind_of_scales_is_checked_once_and_fails_alone(offer, monkeypatch):
    offer(Faulty("first", lambda gemm, m: gemm.layout.run == 32), Faulty("next"))
    tried, run = [], ConfigsTrial.run
    monkeypatch.setattr(ConfigsTrial, "run", lambda self: tried.append((self.path.name, self.block)) or run(self))
    for block in (None, "channel", None):
        assert ops.pack(weight(block)).layout.path == "first"
        self_check._verdicts.clear()  # as in another process
    with pytest.warns(fl.SlowPathWarning, match="32×128 scales"):
        assert ops.pack(weight().rows(32, 256)).layout.path == "next"
    assert tried == [("first", (128, 128)), ("first", CHANNEL), ("first", (32, 128)), ("next", (32, 128))]
    assert fl.select_path("fp8-block", block=(8, 128)).checks[0].block == "1×128"
    with pytest.raises(fl.Error, match=r"mxfp8 has no block 'channel'; choose one of \(1, 32\)"):
        fl.select_path("mxfp8", block="channel")


@pytest.mark.parametrize("seconds", [0, 0.1])
def test_a_path_that_loses_to_bf16_serves_and_says_so(offer, monkeypatch, seconds):
    offer(Faulty("first"))
    monkeypatch.setattr(ConfigsTrial, "_race", RACE)
    monkeypatch.setattr(torch, "mm", lambda *_, out: time.sleep(0.1 - seconds) or out)
    monkeypatch.setattr(PATHS["first"], "flaw", lambda gemm, m: m == trial.RACE.m and time.sleep(seconds))
    for _ in range(2):
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert ops.pack(weight()).layout.path == "first"
        assert ["is slower than BF16" in str(each.message) for each in caught] == [True] * bool(seconds)
        self_check._verdicts.clear()
    monkeypatch.setenv("FP8LINEAR_SELF_CHECK", "untimed")
    assert "BF16" not in fl.select_path("fp8-block", block=(128, 128)).checks[0].detail


def test_the_timed_result_is_compared(monkeypatch):
    monkeypatch.setattr(trial, "_CALLS", 1)
    path, race = Faulty("first", lambda gemm, m: gemm.calls == 2), Shape(16, 64, 256)
    for check in (
        Trial(path, FP8_BLOCK, CPU, Faulty("next"), SMALL, race),
        ConfigsTrial(path, MXFP8, CPU, (1, 32), (), race),
    ):
        verdict = check.run()
        assert (verdict.outcome, "in the timed run" in verdict.detail) == ("wrong", True)


def test_a_wrong_residual_sum_is_noticed():
    problem = ExactLayer(Faulty("first"), FP8_BLOCK, CHANNEL, 8, 256, CPU).problem(3, "norm")
    gemm, fused = problem.bind(), FaultyGemm.linear_fused
    gemm.linear_fused = lambda x, norm, *others: fused(gemm, x, norm._replace(sum=norm.sum.clone()), *others)
    assert "the residual sum" in problem.mistake_of(gemm)


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_the_norms_last_bits_do_not_change_the_answer(monkeypatch, scheme):
    """A GPU's reciprocal square root is approximate, and MXFP8's scales do not absorb the difference."""
    rsqrt, path = torch.Tensor.rsqrt, Faulty("first")
    monkeypatch.setattr(path, "token_scheme", lambda scheme: scheme)
    for k in {shape.k for shape in trial.CONFIG_SHAPES}:
        layer = ExactLayer(path, scheme, scheme.blocks[-1], 24, k, CPU)
        for m in {min(shape.m, problems._DISTINCT_TOKENS) for shape in trial.CONFIG_SHAPES if shape.k == k}:
            answers = []
            for factor in (1 - 2**-18, 1 + 2**-18):
                monkeypatch.setattr(torch.Tensor, "rsqrt", lambda x, factor=factor: rsqrt(x) * factor)
                answers.append(layer.problem(m, "norm"))
            assert answers[0].mistake_in((answers[1].low + answers[1].high) / 2) is None


def test_sums_over_all_of_k_are_exact_on_tensor_cores_that_keep_14_bits():
    """Which the simulator does not imitate."""
    _, n, k = max(trial.CONFIG_SHAPES, key=lambda shape: shape.k)
    x = problems.exact_tokens(FP8_BLOCK, problems._DISTINCT_TOKENS, k, per_token=True)
    tokens, codes = fl.quantize(x, "fp8-block", block=CHANNEL), problems.exact_weight(FP8_BLOCK, CHANNEL, n, k).codes
    assert torch.equal(tokens.dequantize(), x.float())
    assert torch.equal(tokens.codes.float(), tokens.codes.float().round())
    steps = [a @ b.T for a, b in zip(tokens.codes.float().split(32, 1), codes.float().split(32, 1), strict=True)]
    assert torch.stack(steps).cumsum(0).abs().max() < 2**11


@needs_simulator
@pytest.mark.parametrize(
    ("name", "sms"), [("ampere", 108), ("hopper", 132), ("blackwell", 148), ("blackwell-rtx", 170)]
)
@pytest.mark.parametrize("block", [(128, 128), CHANNEL], ids=block_name)
def test_the_trial_launches_every_kernel_that_real_layers_compile(monkeypatch, name, sms, block):
    launched, path = set(), PATHS[name]
    monkeypatch.setattr(Simulator, "_launch", lambda _, kernel, *a, **k: lambda _: launched.add(kernel.source))
    Simulator(monkeypatch, CHIPS[name], sms=sms)
    monkeypatch.setattr(problems, "_DISTINCT_TOKENS", 1)
    monkeypatch.setattr(problems.Problem, "blank", lambda self: torch.empty_like(self.low))
    scheme, block = path.held(FP8_BLOCK, block)
    for problem, gemm, _ in ConfigsTrial(path, scheme, CPU, block, trial.CONFIG_SHAPES, None).runs():
        problem.call(gemm, problem.norm)
    for n, k in ((512, 7168), (4096, 4096), (24576, 1536), (19456, 2560), (7168, 256)):
        for fused in (None, "norm", "gate"):
            gemm = path.bind(Layout(name, scheme, n, k, block), Signature(BF16, BF16, fused=fused, codes_out=True), CPU)
            gated = gemm.with_swiglu.sources() if fused != "gate" and gemm.with_swiglu else []
            assert {*gemm.sources(), *gated} - launched == set()


@needs_simulator
def test_cublaslt_is_checked_on_both_its_routes(monkeypatch):
    routes = set()

    def scaled_mm(a, b, *others, out, **options):
        routes.add(out.dtype)
        return twins.scaled_mm(a, b, *others, out=out, **options)

    def blank(problem):
        """Aligned as a GPU's allocator would have it."""
        room = torch.zeros(problem.low.numel() + 128, dtype=BF16)
        return room[-room.data_ptr() % 256 // 2 :][: problem.low.numel()].view_as(problem.low)

    Simulator(monkeypatch, CHIPS["cublaslt"])
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(problems.Problem, "blank", blank)
    shapes = {Shape(3, shape.n, 296) for shape in trial.CONFIG_SHAPES if shape.n % 256}
    assert ConfigsTrial(PATHS["cublaslt"], MXFP8, CPU, MXFP8.block, tuple(shapes), None).run().passed
    assert routes == {BF16, torch.float32}


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("scheme", "block"),
    [
        pytest.param(*kind, id=f"{kind[0].name}-{block_name(kind[1])}", marks=pytest.mark.slow_to_simulate)
        for kind in KINDS
    ],
)
def test_sound_kernels_pass(request, device, scheme, block):
    """On a GPU, every config of every kind would compile for minutes, so most kinds take the sample."""
    path, place = PATHS[fl.select_path(scheme, device=device).name], torch.empty(0, device=device).device
    path = Faulty("fusing") if path.name == "reference" else path
    held = path.held(scheme, block)
    shapes = trial.CONFIG_SHAPES if device == "cuda" else SMALL_CONFIGS
    every = device == "cpu" or request.config.getoption("--thorough") or (scheme, block) == (FP8_BLOCK, CHANNEL)
    verdict = ConfigsTrial(path, held[0], place, held[1], shapes if every else trial.SAMPLE_SHAPES, None, every).run()
    assert verdict.passed, verdict.detail
