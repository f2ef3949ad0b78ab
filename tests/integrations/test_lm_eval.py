"""The recipes of docs/choosing.md, as they are written there, but on a tiny model and a local task."""

import json
import re
import shlex
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import fp8linear as fl
from fp8linear.checkpoint.convert import convert

from ..support.forks import output_of
from .engines.checkpoints import SMALL_QWEN3, random_model

pytestmark = pytest.mark.skipif(not find_spec("lm_eval"), reason="needs lm-eval")

PAGE = Path(__file__).parents[2] / "docs/choosing.md"
QUESTIONS = torch.randint(1, 256, (16, 40), generator=torch.Generator().manual_seed(0))
CHOICES = [7, 8, 9]
WITHOUT_STOCK_TASKS = """
import functools, lm_eval.tasks as tasks
tasks.TaskManager.__init__ = functools.partialmethod(tasks.TaskManager.__init__, include_defaults=False)
"""  # whose thousands of files take long to index


def words(tokens):
    return " ".join(f"w{token}" for token in tokens)


def recipe(language, **replacements):
    (text,) = (each for each in re.findall(rf"(?s)```{language}\n(.*?)```", PAGE.read_text()) if "arc_easy" in each)
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, str(new))
    return text


@pytest.fixture
def source(tmp_path):
    folder = random_model(tmp_path / "source", SMALL_QWEN3)
    tokenizer = Tokenizer(models.WordLevel({f"w{number}": number for number in range(256)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w0").save_pretrained(folder)
    return folder


@pytest.fixture
def task(tmp_path):
    rows = [json.dumps({"question": words(tokens)}) for tokens in QUESTIONS.tolist()]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    settings = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": [words([token]) for token in CHOICES],
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "task.yaml").write_text(json.dumps(settings))
    return tmp_path / "task.yaml"


@torch.no_grad()
def distance(samples, model):
    """Of the harness's log-likelihoods from the model's own."""
    ordered = sorted(samples, key=lambda sample: sample["doc_id"])
    found = torch.tensor([[float(score) for score, _ in sample["filtered_resps"]] for sample in ordered])
    return float((found - model(QUESTIONS).logits[:, -1].float().log_softmax(-1)[:, CHOICES]).square().mean().sqrt())


def test_through_transformers(source, task):
    program = recipe("python", **{"HuggingFaceTB/SmolLM2-135M-Instruct": source, "arc_easy": task})
    program += "import json; print(json.dumps(results['samples']['local'], default=float))"
    *table, samples = output_of(WITHOUT_STOCK_TASKS + program, HF_HUB_OFFLINE=1).splitlines()
    assert any(re.match(r"\|local *\|.*\|acc", row) for row in table)
    quantized = fl.load_model(source, scheme="int8-rotated", block="channel")
    assert distance(json.loads(samples), quantized) < 0.2 * distance(json.loads(samples), fl.load_model(source))


@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
def test_through_vllm(source, task, tmp_path):
    """vLLM rounds to BF16 at other places than transformers does, which leaves some distance."""
    convert(source, tmp_path / "fp8", "fp8-block")
    _, *arguments = shlex.split(recipe("sh", **{"Qwen/Qwen3-8B-FP8": tmp_path / "fp8", "arc_easy": task, "\\\n": ""}))
    program = "import tests.integrations.vllm.cpu_engine, lm_eval.__main__; lm_eval.__main__.cli_evaluate()"
    arguments += ["--log_samples", "--output_path", tmp_path / "out"]
    log = output_of(
        WITHOUT_STOCK_TASKS + program,
        *arguments,
        HF_HUB_OFFLINE=1,
        VLLM_ENABLE_V1_MULTIPROCESSING=0,
        CUDA_VISIBLE_DEVICES=-1,
    )
    assert "fp8linear: 4 linear layers run fp8-block" in log
    (file,) = tmp_path.glob("out/*/samples_*.jsonl")
    samples = [json.loads(line) for line in file.read_text().splitlines()]
    assert distance(samples, fl.load_model(tmp_path / "fp8")) < 0.6 * distance(samples, fl.load_model(source))
