"""When a weight is packed, every config that could serve it proves itself."""

import warnings

import pytest
import torch

import fp8linear as fl
from fp8linear import ops
from fp8linear.kernels.layout import Layout
from fp8linear.kernels.problem import Signature
from fp8linear.paths import PATHS, self_check
from fp8linear.paths.self_check import dense, problems
from fp8linear.paths.self_check.dense import DenseProblem, ExactLayer
from fp8linear.paths.self_check.trial import SIZES, Trial
from fp8linear.quant.schemes import CHANNEL, FP8_BLOCK, MXFP8, SCHEMES, block_name

from ..support import chips, twins
from ..support.made_up import SMALL, Faulty, FaultyGemm
from ..support.simulator import CHIPS, Simulator, needs_simulator

CPU, BF16 = torch.device("cpu"), torch.bfloat16
KINDS = [(scheme, block) for scheme in SCHEMES.values() for block in scheme.blocks] + [(FP8_BLOCK, (32, 128))]


def weight(block=None):
    return fl.quantize(torch.ones(256, 256), "fp8-block", block=block)


@pytest.mark.parametrize(
    ("flaw", "block", "words"),
    [
        (lambda gemm, m: gemm.config == "wide", None, "128×128 .*M=3, N=136, K=1192 in wide"),
        (lambda gemm, m: gemm.config == "wide" and gemm.signature.fused == "norm", None, "after a norm"),
        (lambda gemm, m: gemm.signature.fused == "gate", None, "after a gate"),
        (lambda gemm, m: gemm.config == "wide" and gemm.calls == 1, None, "only now and then, for M=3"),
        (lambda gemm, m: gemm.calls == 20, None, "only now and then, for M=16 again and again"),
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
    tried, run = [], Trial.run
    monkeypatch.setattr(Trial, "run", lambda self: tried.append((self.path.name, self.block)) or run(self))
    for block in (None, "channel", None):
        assert ops.pack(weight(block)).layout.path == "first"
        self_check._verdicts.clear()  # as in another process
    with pytest.warns(fl.SlowPathWarning, match="32×128 scales"):
        assert ops.pack(weight().rows(32, 256)).layout.path == "next"
    assert tried == [
        *(("first", block) for block in (None, (128, 128), CHANNEL, (32, 128))),
        *(("next", block) for block in (None, (32, 128))),
    ]
    assert fl.select_path("fp8-block", block=(8, 128)).checks[0].block == "1×128"
    with pytest.raises(fl.Error, match=r"mxfp8 has no block 'channel'; choose one of \(1, 32\)"):
        fl.select_path("mxfp8", block="channel")


@pytest.mark.parametrize("every_config_was_checked", [False, True])
def test_choosing_a_path_again_reads_no_verdict_from_disk(offer, monkeypatch, every_config_was_checked):
    offer(Faulty("first"))
    monkeypatch.setattr("fp8linear.paths.selection.is_timed", lambda _: True)
    if every_config_was_checked:
        self_check.check(PATHS["first"], FP8_BLOCK, CPU, FP8_BLOCK.block, experts=False, every_config=True)
        self_check._verdicts.clear()  # as in another process
    ops.pack(weight())
    read = []
    monkeypatch.setattr(self_check.store, "_read", read.append)
    assert ops.pack(weight()).layout.path == "first"
    assert read == []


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
    for k in {k for _, _, k in SIZES.every_config}:
        layer = ExactLayer(path, scheme, scheme.blocks[-1], 24, k, CPU)
        for m in {min(m, dense._DISTINCT_TOKENS) for m, _, width in SIZES.every_config if width == k}:
            answers = []
            for factor in (1 - 2**-18, 1 + 2**-18):
                monkeypatch.setattr(torch.Tensor, "rsqrt", lambda x, factor=factor: rsqrt(x) * factor)
                answers.append(layer.problem(m, "norm"))
            middle = (answers[1].low + answers[1].high) / 2
            assert problems.Answer("", middle, answers[0].low, answers[0].high).mistake() is None


def test_sums_over_all_of_k_are_exact_on_tensor_cores_that_keep_14_bits():
    """Which the simulator does not imitate."""
    _, n, k = max(SIZES.every_config, key=lambda shape: shape[2])
    x = problems.exact_tokens(FP8_BLOCK, dense._DISTINCT_TOKENS, k, per_token=True)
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
    monkeypatch.setattr(dense, "_DISTINCT_TOKENS", 1)
    monkeypatch.setattr(DenseProblem, "blank", lambda self: torch.empty_like(self.low))
    scheme, block = path.held(FP8_BLOCK, block)
    for problem, gemm, _ in next(Trial(path, scheme, CPU, block).batches()):
        problem.call(gemm, problem.norm)
    for n, k in ((512, 7168), (4096, 4096), (24576, 1536), (19456, 2560), (7168, 256)):
        for fused in (None, "norm", "gate"):
            gemm = path.bind(Layout(name, scheme, n, k, block), Signature(BF16, BF16, fused=fused, codes_out=True), CPU)
            gated = gemm.with_swiglu.sources() if fused != "gate" and gemm.with_swiglu else []
            assert {*gemm.sources(), *gated} - launched == set()
            if fed := gemm.fed:
                feeding = path.bind(gemm.layout, Signature(BF16, BF16), CPU).feeding(fed)
                assert {*fed.sources(), *fed.with_swiglu.sources(), *feeding.sources()} - launched == set()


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
    monkeypatch.setattr(DenseProblem, "blank", blank)
    sizes = SMALL._replace(
        every_config=tuple({(3, n, 296) for _, n, _ in SIZES.every_config if n % 256}), under_load=()
    )
    assert Trial(PATHS["cublaslt"], MXFP8, CPU, MXFP8.block, sizes=sizes).run().passed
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
    every = device == "cpu" or request.config.getoption("--thorough") or (scheme, block) == (FP8_BLOCK, CHANNEL)
    verdict = Trial(path, held[0], place, held[1], False, every, SIZES if device == "cuda" else SMALL).run()
    assert verdict.passed, verdict.detail
