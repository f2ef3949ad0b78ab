"""benchmarks/serve.py, with stand-ins for vLLM's engine."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks import serve, serve_loads, serve_models
from benchmarks.serve import Engine

VLLM = """
import os, time
from types import SimpleNamespace as Fields

class LLM:
    def __init__(self, folder, **settings):
        if settings.get("hf_overrides", {}).get("fp8linear"):
            raise ValueError("no such option")
    def collective_rpc(self, method):
        return [[["gemm", 64, 320.0], ["norm", 32, 64.0]] if method == "end_trace" else 8.5]
    def generate(self, prompts, sampling, use_tqdm):
        if sampling.max_tokens > 3:  # not a warm-up
            os.mkdir(os.environ["CARD"])  # fails if another engine is being timed
            time.sleep(0.005)
            os.rmdir(os.environ["CARD"])
        return [Fields(outputs=[Fields(token_ids=[place // 2])]) for place in range(len(prompts))]
"""
SAMPLING = """
from types import SimpleNamespace as SamplingParams
RequestOutputKind = SamplingParams(DELTA=1, FINAL_ONLY=2)
"""


def test_engines_are_timed_in_turn_and_one_that_fails_stops_no_other(tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").write_text(VLLM)
    (tmp_path / "vllm/sampling_params.py").write_text(SAMPLING)
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "benchmarks.serve",
            'dense:block:ours:{"a": 1}',
            "dense:block",
            "--kernels",
            "--mixed",
            "--logs",
            tmp_path,
        ],
        cwd=Path(serve.__file__).parents[1],
        env=os.environ | {"PYTHONPATH": str(tmp_path), "CARD": str(tmp_path / "card")},
        capture_output=True,
        text=True,
        timeout=120,
    )
    lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    speeds, steps = lines[::2], lines[1::2]
    assert [result["engine"] for result in speeds] == ["dense:block:stock", "dense:block:ours"], done.stderr
    assert all(0 < result["decode_16"] <= 16 * 96 / 0.005 for result in speeds)
    assert [(each["decode_64_us"], each["prefill_us"], each["distinct_tokens"]) for each in steps] == [
        (12, 384, 0.5)
    ] * 2
    assert "10.0 µs  83%     2 × gemm" in done.stdout
    assert 'dense:block:ours:{"a": 1} failed' in done.stderr
    assert "no such option" in done.stderr
    assert done.returncode == 1


class SteppingEngine:
    """A step takes 10 ms, and 50 more if it reads a long prompt. It gives each request one token."""

    def __init__(self):
        self.now, self.left, self.delay, self.most, self.tokens = 0.0, {}, 0.0, 0, 0

    def add_request(self, name, prompt, tokens):
        self.left[name] = tokens
        self.delay = max(self.delay, 0.05 * (len(prompt["prompt_token_ids"]) == serve_loads.LONG_PROMPT))
        self.most, self.tokens = max(self.most, len(self.left)), self.tokens + tokens

    def has_unfinished_requests(self):
        return bool(self.left)

    def step(self):
        self.now, self.delay = self.now + 0.01 + self.delay, 0.0
        served, self.left = self.left, {name: left - 1 for name, left in self.left.items() if left > 1}
        token = [SimpleNamespace(token_ids=[0])]
        return [SimpleNamespace(request_id=name, outputs=token, finished=name not in self.left) for name in served]


def test_the_mixed_load_sees_long_prompts_hold_up_the_others(monkeypatch):
    engine = SteppingEngine()
    monkeypatch.setattr(serve_loads, "perf_counter", lambda: engine.now)
    monkeypatch.setattr(serve_loads, "_greedy", lambda tokens, streamed: tokens)
    found = serve_loads.mixed_load(engine, range(9))
    expected = {
        "first_token_p50_ms": 10,
        "first_token_p99_ms": 60,
        "between_tokens_p50_ms": 10,
        "between_tokens_p99_ms": 60,
    }
    assert found == pytest.approx(expected | {"mixed": engine.tokens / engine.now})
    assert engine.most == serve_loads.CLIENTS


def test_peft_loads_the_adapter_onto_every_projection(tmp_path):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96, "head_dim": 4, "vocab_size": 8}
    model = serve_models.MODELS["lora"]
    model = model._replace(config=model.config | sizes)
    serve_models.write_adapter(model, tmp_path)
    base = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**model.config))
    loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    assert [weight.any() for name, weight in loaded.named_parameters() if "lora_B" in name] == [True] * 14


def test_a_card_takes_the_four_dense_engines_or_two_of_another_model():
    engines = [engine for text in serve.DEFAULT[:4] for engine in serve.parse_engines(text)]
    groups = [[engine.model for engine in group] for group in serve.in_groups(engines, 78)]
    assert groups == [["dense"] * 4, ["hybrid"] * 2, ["moe"] * 2]


def test_a_ratio_above_one_is_a_gain_for_rates_and_for_latencies():
    stock = {"prefill": 1000, "first_token_p50_ms": 30, "prefill_us": 900}
    ours = {"prefill": 1250, "first_token_p50_ms": 20, "prefill_us": 450}
    text = serve.table({Engine("moe", "block", "stock"): stock, Engine("moe", "block", "ours"): ours})
    assert text.splitlines()[-1] == "| moe:block:ours | 1,250 (1.25×) | 20.00 (1.50×) | 450 (2.00×) |"
