"""Paths prove themselves before they serve, and give way if they cannot."""

import ctypes
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fp8linear as fl
from fp8linear.cuda import compiler, driver
from fp8linear.paths import PATHS, self_check
from fp8linear.paths.reference import ReferencePath
from fp8linear.paths.self_check import child, dense, store, trial
from fp8linear.paths.self_check.problems import exact_tokens, exact_weight
from fp8linear.paths.self_check.trial import SIZES, Trial
from fp8linear.quant.schemes import FP8_BLOCK, SCHEMES

from ..support import twins
from ..support.chips import on_each_machine, use_path
from ..support.made_up import SMALL
from ..support.oracle import ones_layer
from ..support.simulator import CHIPS, Simulator, needs_simulator

SABOTAGE = {
    "wrong": "arguments.out[0] += 1;",
    "faulting": "*(volatile short*)8 = 0;",
    "hanging": "while (*(volatile short*)arguments.out != 0x1234) {}",
}


class Flawed(ReferencePath):
    """Multiplies rightly, and then shows its flaw: on a GPU by a kernel."""

    has_kernels = True

    def __init__(self, name, flaw=None, untried=False):
        self.name, self.flaw, self.untried = name, flaw, untried

    def bind(self, layout, signature, device):
        gemm = super().bind(layout, signature, device)
        right = gemm.linear

        def linear(x, codes, scales, bias, out):
            right(x, codes, scales, bias, out)
            self.spoil(out)

        gemm.linear = linear
        return gemm

    def spoil(self, out):
        if isinstance(self.flaw, Exception):
            raise self.flaw
        if self.flaw == "slow":
            time.sleep(0.05)
        elif self.flaw and out.is_cuda:
            text = (
                f'struct A {{ short* out; }}; extern "C" __global__ void flaw(A arguments) {{ {SABOTAGE[self.flaw]} }}'
            )
            compiler._files()["flaw.cu"] = text.encode()
            target = self.target(torch.cuda.get_device_capability(), compiler.version())
            (kernel,) = driver.load([compiler.Source.of("flaw", target, {"FLAW": self.flaw})], out.device.index)
            driver.Launch(kernel, (1, 1), 1, dependent=False)(ctypes.c_void_p(out.data_ptr()))
        elif self.flaw == "wrong":
            out.view(torch.int16)[0, 0] += 1
        elif self.flaw == "faulting":
            ctypes.string_at(8)
        elif self.flaw == "hanging":
            time.sleep(600)


@pytest.fixture
def trials(monkeypatch):
    """The names of the paths that this process has tried."""
    tried, run = [], Trial.run
    monkeypatch.setattr(Trial, "run", lambda self: tried.append(self.path.name) or run(self))
    return tried


@pytest.mark.parametrize(
    ("flaw", "outcome", "detail"),
    [
        ("wrong", "wrong", "1 of 408 values"),
        ("faulting", "faulted", "status -11|CUDA"),
        ("hanging", "hung", "no answer in (4|15) s"),
    ],
)
def test_a_flawed_path_gives_way_and_raises_if_forced(offer, monkeypatch, device, flaw, outcome, detail):
    monkeypatch.delenv("FP8LINEAR_SELF_CHECK", raising=False)  # --twins switches it off, for the real paths' sake
    offer(Flawed("first", flaw, untried=True), Flawed("next"), device=device)
    if flaw == "hanging":
        monkeypatch.setattr(child, "TRIAL_SECONDS", 15 if device == "cuda" else 4)
    with pytest.warns(fl.SlowPathWarning, match=f"falls back to the path 'next'.*first: .*({detail})"):
        chosen = fl.select_path("fp8-block")
    assert chosen.name == "next"
    assert [(each.path, each.outcome) for each in chosen.checks] == [("first", outcome), ("next", "passed")]
    assert chosen.checks[0].detail in chosen.reason

    self_check._verdicts.clear()  # as in another process
    monkeypatch.setattr(child, "run", lambda trial: pytest.fail("the verdict was not kept"))
    with pytest.raises(fl.Error, match=r"'first' was forced, but it .* self-check"):
        fl.select_path("fp8-block", path="first")
    assert torch.ones(1, device=device).item() == 1


def test_no_clock_decides_which_path_serves(offer, monkeypatch):
    offer(Flawed("first", "slow", untried=True), Flawed("next"))
    monkeypatch.setattr(child, "run", Trial.run)
    monkeypatch.setattr(dense, "_CALLS", 1)
    assert fl.select_path("fp8-block", block="channel").name == "first"


def test_the_check_can_be_switched_off(offer, monkeypatch):
    offer(Flawed("wrong", "wrong"))
    monkeypatch.setenv("FP8LINEAR_SELF_CHECK", "off")
    assert fl.select_path("fp8-block", path="wrong").checks == ()
    for mode, message in (("untimed", "wrong result"), ("no", "choose full or off")):
        monkeypatch.setenv("FP8LINEAR_SELF_CHECK", mode)
        with pytest.raises(fl.Error, match=message):
            fl.select_path("fp8-block", path="wrong")


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (torch.OutOfMemoryError("any words"), "unfinished"),
        (MemoryError(), "unfinished"),
        (RuntimeError("an access out of memory that is mapped"), "faulted"),
    ],
)
def test_a_lack_of_memory_is_no_fault_of_the_path(error, outcome):
    assert child.run(Trial(Flawed("first", error), FP8_BLOCK, torch.device("cpu"), sizes=SMALL)).outcome == outcome


@pytest.mark.parametrize("python", ["/nowhere/python", "/bin/false"])
def test_a_child_that_cannot_start_is_no_verdict(offer, monkeypatch, python):
    offer(Flawed("first", untried=True), Flawed("next"))
    monkeypatch.setattr(sys, "executable", python)
    with pytest.warns(fl.SlowPathWarning, match="could not run"):
        assert fl.select_path("fp8-block").name == "next"
    self_check._verdicts.clear()
    monkeypatch.setattr(child, "run", Trial.run)
    assert fl.select_path("fp8-block").name == "first"


def test_an_error_in_this_process_is_judged_by_a_child(offer, monkeypatch):
    offer(Flawed("first"))

    def ruined(self, out):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(Flawed, "spoil", ruined)
    assert fl.select_path("fp8-block").checks[0].passed


def test_ranks_share_one_trial(offer, trials):
    path = Flawed("first", "slow")
    offer(path)
    one = Trial(path, FP8_BLOCK, torch.device("cpu"), every_config=False)
    with ThreadPoolExecutor(8) as pool:
        verdicts = set(pool.map(lambda _: store.recall_or_run(one, Trial.run), range(8)))
    assert (len(verdicts), trials) == (1, ["first"])


@pytest.mark.parametrize("change", ["gpu", "compiler", "source", "damage", "recheck"])
def test_a_verdict_holds_until_something_changes(offer, trials, monkeypatch, tmp_path, change):
    offer(Flawed("first"))
    for _ in range(2):
        self_check._verdicts.clear()
        fl.select_path("fp8-block")
    assert trials == ["first"]
    {
        "gpu": lambda: monkeypatch.setattr(store, "identify", lambda _: "another driver"),
        "compiler": lambda: monkeypatch.setattr(compiler, "version", lambda: (99, 0)),
        "source": lambda: monkeypatch.setattr(store, "_source_digest", lambda: "another release"),
        "damage": lambda: [entry.write_bytes(entry.read_bytes()[:-1]) for entry in tmp_path.rglob("*.bin")],
        "recheck": self_check.forget,
    }[change]()
    self_check._verdicts.clear()
    assert fl.select_path("fp8-block").checks[0].passed
    assert trials == ["first", "first"]


def test_no_cache_is_needed(offer, monkeypatch, tmp_path):
    offer(Flawed("first"))
    (tmp_path / "file").touch()
    monkeypatch.setenv("FP8LINEAR_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert fl.select_path("fp8-block").checks[0].passed


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_callers_modes_and_random_state_are_left_out_of_it(offer, scheme):
    offer(Flawed("first"))
    state = torch.get_rng_state()
    torch.set_default_dtype(torch.bfloat16)  # as vLLM does while it loads
    try:
        with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
            assert fl.select_path(scheme).checks[0].passed
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), state)


@needs_simulator
def test_a_layer_whose_kernel_is_wrong_lands_on_the_next_path(offer, monkeypatch):
    files = twins.FILES | {"mma/mainloop.cuh": twins.FILES["mma/mainloop.cuh"].replace(b"127, 127", b"128, 127")}
    Simulator(monkeypatch, (12, 1), files=files)
    monkeypatch.setattr(trial, "SIZES", SMALL._replace(every_config=(), under_load=()))  # they build many kernels
    monkeypatch.setattr(child, "run", Trial.run)
    monkeypatch.setenv("FP8LINEAR_SELF_CHECK", "full")
    with pytest.warns(fl.SlowPathWarning, match="blackwell-rtx: it gave a wrong result"):
        layer = ones_layer([[0.25]], 128, 128, "cpu")
    assert layer.path == "ada"
    assert (layer(torch.ones(1, 128, dtype=torch.bfloat16)) == 32).all()


@on_each_machine
@pytest.mark.parametrize(
    ("name", "scheme"),
    [(name, scheme) for name in CHIPS for scheme in SCHEMES if name != "cublaslt" or scheme == "mxfp8"],
)
def test_every_path_passes(monkeypatch, device, name, scheme):
    use_path(monkeypatch, device, name)
    sizes = SIZES if device == "cuda" else SMALL
    path, place = PATHS[name], torch.empty(0, device=device).device
    verdict = Trial(path, path.held_scheme(SCHEMES[scheme]), place, every_config=False, sizes=sizes).run()
    assert verdict.passed, verdict.detail


@pytest.mark.parametrize("scheme", ["fp8-block", "mxfp8"])
def test_the_problems_are_exact_on_tensor_cores_that_keep_14_bits(scheme):
    """Which the simulator does not imitate."""
    m, n, k = SIZES.with_bias[2]
    x, weight = exact_tokens(SCHEMES[scheme], m, k), exact_weight(SCHEMES[scheme], SCHEMES[scheme].block, n, k)
    tokens = fl.quantize(x, "fp8-block", block=(1, 128))
    assert torch.equal(tokens.dequantize(), x.float())
    a, b = tokens.codes.double(), PATHS["hopper"].adapt(weight).codes.double()
    b /= b.abs()[b != 0].min()
    assert torch.equal(a, a.round())
    assert torch.equal(b, b.round())
    k_blocks = zip(a.abs().split(128, 1), b.abs().split(128, 1), strict=True)
    assert max((tokens @ rows.T).max() for tokens, rows in k_blocks) < 2**12
