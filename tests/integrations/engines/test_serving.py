"""`vllm serve --quantization fp8linear` on a GPU. docs/contributing/testing.md lists the environment variables."""

import re

import pytest

import fp8linear as fl
from fp8linear.paths.selection import is_timed

from .oracle import Oracle
from .scenarios import SCENARIOS
from .server import NEW_TOKENS

pytestmark = pytest.mark.gpu


def engines(*names):
    return pytest.mark.parametrize("engine", names or list(SCENARIOS), indirect=True)


@pytest.fixture
def show(request, capsys):
    def show(text):
        with capsys.disabled():
            print(f"\n{request.node.callspec.id}: {text}")

    return show


@engines()
def test_serves_like_the_reference_path(engine, show):
    scenario, log = engine.scenario, engine.log.read_text(errors="replace")
    answers = [*engine.together, engine.alone[0], *engine.short]
    distance, short = engine.oracle.distance(answers), engine.oracle.distance(engine.short)
    dense = (name for name in engine.oracle.layers if ".experts." not in name)
    with engine.oracle.doubled_scale(next(name for name in dense if name.endswith("down_proj"))):
        spoiled = engine.oracle.distance(answers)
    show(f"up in {engine.seconds_to_start:.0f} s; {distance}; bound {scenario.bound}; doubled {spoiled.prefill:.4f}")

    assert [len(answer.tokens) - answer.prompt_length for answer in answers] == [NEW_TOKENS] * 6
    assert scenario.accepts(distance), f"too far from the reference path: {distance}"
    assert short.prefill <= 1.5 * scenario.bound, f"too far from the reference path on a short prompt: {short}"
    assert not scenario.accepts(spoiled), f"the bound lets a doubled scale pass: {spoiled}"

    lines = re.findall(r"fp8linear: \d+ linear layers run .*", log)
    assert len(lines) == scenario.loads, engine.tail
    served = set(re.findall(r"run (\S+) .*?on path (\S+)", " ".join(lines)))
    assert served == {(scheme, fl.select_path(scheme, path=scenario.path).name) for scheme, _ in served}
    assert "on path reference" not in log
    assert all(fact in line for line in lines for fact in scenario.logged), lines
    if "enforce-eager" not in scenario.flags:
        assert ("Dynamo bytecode transform" in log) == scenario.compiles, engine.tail
        if "compilation-config" not in scenario.flags:  # which turns the graphs off
            assert "Graph capturing finished" in log, engine.tail
        if "on path hopper" in lines[0] and scenario.compiles:
            assert bool(re.search(r"of one graph: [1-9]\d* norms, [1-9]\d* gates", log)) == scenario.fused, engine.tail
    if "on path hopper" in lines[0] and scenario.fused_eagerly:
        fused = re.findall(f"fused without the compiler: .*{scenario.fused_eagerly}", log)
        assert len(fused) == scenario.loads, engine.tail

    assert engine.alone[0] == engine.alone[1], "a repeated request got other bits"


@engines()
def test_no_request_waits_for_the_compiler(engine):
    assert engine.kernels_at_start
    assert engine.kernels_at_end == engine.kernels_at_start


@engines("batch_invariant", "batch_invariant_compiled", "qwen3_moe_invariant", "fp8_by_row_invariant")
def test_a_prompt_gets_the_same_bits_alone_and_in_a_batch(engine):
    assert engine.alone[0] == engine.together[1]


@engines(*(name for name, scenario in SCENARIOS.items() if scenario.experts))
def test_our_kernels_serve_the_experts(engine, show):
    scenario, log = engine.scenario, engine.log.read_text(errors="replace")
    assert re.findall(r"(\d+) layers of experts run", log) == [str(scenario.experts)] * scenario.loads, engine.tail
    assert "experts go to" not in log
    with engine.oracle.negated_expert():
        spoiled = engine.oracle.distance(engine.together)
    show(f"with one expert negated {spoiled}")
    assert not scenario.accepts(spoiled)


@engines(*(name for name, scenario in SCENARIOS.items() if scenario.small))
def test_on_hopper_our_kernels_run_the_routers(engine):
    """A step has one token or hundreds, so both the GEMMs and a kernel of its own come to choose the experts."""
    scenario, log = engine.scenario, engine.log.read_text(errors="replace")
    is_on = is_timed(None) and fl.select_path("fp8-block").has_kernels
    assert re.findall(r"(\d+) small layers", log) == [str(scenario.small)] * scenario.loads * is_on, engine.tail
    assert "stays with the engine" not in log
    for kernel, expected in (
        ("small_linear ", is_on),
        ("small_linear .*NORMS=1", is_on and scenario.joins_norms),
        ("moe_choose ", is_on),
        ("sm90_decode_gemm .*LOGITS=", is_on and "on path hopper" in log),
    ):
        assert bool(re.search(f"^{kernel}", engine.launched, re.MULTILINE)) == expected, (kernel, engine.launched)


@engines("shared_norms")
def test_on_hopper_the_layers_on_both_sides_of_a_norm_share_it(engine):
    """Its layers are wide enough for that to pay with the two longer prompts."""
    is_on = fl.select_path("fp8-block").name == "hopper"
    for half in ("FEEDS=1", "DIVIDES=1"):
        assert bool(re.search(f"^sm90_prefill_gemm .*{half}", engine.launched, re.MULTILINE)) == is_on, engine.launched


@engines(*(name for name, scenario in SCENARIOS.items() if scenario.adapter))
def test_an_adapter_changes_only_the_requests_that_name_it(engine, show):
    base = Oracle(engine.model)
    distance = base.distance(engine.without_adapter)
    show(f"without the adapter {distance}")
    assert engine.scenario.accepts(distance)
    assert not engine.scenario.accepts(base.distance(engine.together))
    assert engine.scenario.accepts(base.distance(engine.mixed[::2]))
    assert engine.scenario.accepts(engine.oracle.distance(engine.mixed[1::2]))
    is_on = is_timed(None) and fl.select_path("fp8-block").has_kernels
    assert bool(re.search("^lora_expand ", engine.launched, re.MULTILINE)) == is_on, engine.launched


@engines("draft_model", "mtp")
def test_a_draft_proposes_tokens(engine, show):
    """A model that drafts for itself should agree with itself, but for near ties. A random MTP layer should not."""
    proposed, accepted = engine.draft_tokens
    show(f"{accepted:.0f} of {proposed:.0f} draft tokens accepted")
    assert proposed > 0
    if engine.scenario.drafts_itself:
        assert accepted > 0.7 * proposed
    else:
        assert "builds them in 16 bits: model.layers.2.eh_proj.weight" in engine.log.read_text(errors="replace")


@engines("refined", "refined_tp2", "refined_reloaded", "refined_mtp")
def test_the_sampler_gets_refined_logits(engine):
    """The gap between two BF16 logits of about one is a multiple of 2^-10. Between FP32 ones it seldom is."""
    log, answer = engine.log.read_text(errors="replace"), engine.alone[0]
    assert log.count("the output head is refined") == engine.scenario.flags.get("tensor-parallel-size", 1), engine.tail
    assert "output head is served in 16 bits" not in log
    best = [sorted(step.values())[-2:] for step in answer.logprobs[answer.prompt_length :]]
    gaps = [(first - second) * 2**10 for second, first in best]
    assert sum(abs(gap - round(gap)) for gap in gaps) > 0.1 * len(gaps)


@engines("refined_mtp", "head_mtp")
def test_a_draft_runs_with_the_8_bit_head(engine):
    assert engine.draft_tokens[0] > 0
    assert "output head is served in 16 bits" not in engine.log.read_text(errors="replace")


@engines("reloaded", "reloaded_directly", "refined_reloaded")
def test_the_answers_were_others_before_the_reload(engine):
    assert engine.oracle.distance(engine.before_reload).prefill > 10 * engine.scenario.bound


@engines("offloaded")
def test_weights_that_are_quantized_on_load_are_offloaded(engine):
    log = engine.log.read_text(errors="replace")
    assert "Total CPU offloaded parameters" in log
    assert "CPU offloading skips weights" not in log
