from typing import NamedTuple

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from fp8linear.cli import main

from ..checkpoint.models import build


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(capsys):
    """Run a command in this process. Any exception but an exit fails the test, as a traceback would."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main([str(argument) for argument in arguments])
        return Outcome(ending.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def model(tmp_path):
    """The folder of a tiny 16-bit Llama in two shards, with a tokenizer whose words are w0 to w95."""
    folder = tmp_path / "model"
    build("llama").save_pretrained(folder, max_shard_size="400KB")
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(96)}, unk_token="w3"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder
