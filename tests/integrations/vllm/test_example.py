"""examples/convert_and_serve.py: on a CPU as far as the model that its command loads, and on a GPU all of it."""

import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from ..engines import checkpoints, server
from ..engines.oracle import Oracle
from .models import CPU_ONLY, load

EXAMPLE = str(Path(__file__).parents[3] / "examples" / "convert_and_serve.py")
PROMPT = ["The", "capital", "of", "France", "is"]
WORDS = [*(f"w{number}" for number in range(checkpoints.LLAMA["vocab_size"] - len(PROMPT))), *PROMPT]
TOKENS = [WORDS.index(word) for word in PROMPT]
OWN_SETTINGS = ("quantization", "skip-tokenizer-init")
FLAGS = server.arguments({flag: value for flag, value in server.SMALL_ENGINE.items() if flag not in OWN_SETTINGS})


@pytest.fixture
def source(tmp_path):
    """A small 16-bit Llama with a tokenizer, for hosts that cannot download one."""
    folder = checkpoints.random_model(tmp_path / "source", checkpoints.LLAMA)
    words = Tokenizer(models.WordLevel({word: token for token, word in enumerate(WORDS)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


def likeliest_words(folder):
    """Rounding may reorder the first few."""
    return [WORDS[token] for token in Oracle(folder).logprobs(TOKENS)[-1].topk(3).indices]


@CPU_ONLY
@pytest.mark.usefixtures("attention_without_a_gpu")
def test_it_converts_and_its_command_loads_the_result(source, tmp_path, monkeypatch, capsys, log):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, str(source), str(tmp_path / "fp8"), *FLAGS])
    with pytest.raises(SystemExit, match="Serving needs a CUDA GPU"):
        runpy.run_path(EXAMPLE, run_name="__main__")
    (command,) = re.findall(r"^vllm serve (.*)", capsys.readouterr().out, re.MULTILINE)
    with monkeypatch.context() as patch:
        patch.setattr(current_platform, "device_type", "cpu")  # the parser wants one for its defaults
        asked = make_arg_parser(FlexibleArgumentParser()).parse_args(shlex.split(command))
    assert asked.host == "127.0.0.1"

    model = load(asked.model_tag, flag=asked.quantization)
    assert "8 linear layers run fp8-block" in log()[0]
    with torch.no_grad():
        logits = model.compute_logits(model(torch.tensor(TOKENS), torch.arange(len(TOKENS))))
    assert WORDS[logits[-1].argmax()] in likeliest_words(tmp_path / "fp8")


def run_to_the_end(command, tmp_path):
    """The output of an example that must start an engine on our kernels. No process of it is left."""
    environment = os.environ | server.environment_in(tmp_path)
    with (tmp_path / "log").open("w") as file:
        script = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)
    try:
        with suppress(subprocess.TimeoutExpired):
            script.wait(float(os.environ.get("FP8LINEAR_TEST_TIMEOUT", 300)))
    finally:
        with suppress(ProcessLookupError):
            os.killpg(script.pid, signal.SIGKILL)
    output = (tmp_path / "log").read_text(errors="replace")
    assert script.wait() == 0, output[-6000:]
    assert re.search(r"fp8linear: 8 linear layers run .*on path (?!reference)", output)
    return output


@pytest.mark.gpu
def test_it_converts_serves_and_answers(source, tmp_path):
    output = run_to_the_end([sys.executable, EXAMPLE, source, tmp_path / "fp8", *FLAGS, "--enforce-eager"], tmp_path)
    (first_word,) = re.findall(r"^reply: +(\S+)", output, re.MULTILINE)
    assert first_word in likeliest_words(tmp_path / "fp8")
