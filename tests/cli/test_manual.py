"""The manual's examples run as they are written. A folder with a tiny model stands in for each Hub id."""

import pytest
from typer.main import get_command

import fp8linear as fl
from fp8linear.cli import app

from ..support.docs import ROOT, commands, examples

NEED_A_GPU = ("verify", "warm", "bench")


@pytest.fixture
def _hub_ids(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3-8B"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).symlink_to(model)
    fl.save_model(fl.load_model(model, scheme="fp8-block"), "Qwen/Qwen3-8B-FP8")


@pytest.mark.usefixtures("_hub_ids")
@pytest.mark.parametrize(
    "pages",
    [
        ["README.md"],
        ["docs/pytorch.md", "docs/converting.md"],  # the second merges the adapter that the first saves
        ["docs/api.md"],
        ["docs/choosing.md", "docs/gpus.md"],
        ["docs/formats.md", "docs/troubleshooting.md"],
    ],
    ids=" ".join,
)
def test_the_examples_run(pages, run):
    for page in pages:
        scope, count = {}, 0
        for example in examples(ROOT / page):
            if isinstance(example, str) and "lm_eval" not in example:  # which has a test of its own
                exec(compile(example, page, "exec"), scope)
                count += 1
            elif example[0] == "fp8linear" and example[1] not in NEED_A_GPU:
                outcome = run(*example[1:])
                assert outcome.status == 0, (example, outcome.err)
                count += 1
        assert count, page


@pytest.mark.parametrize("words", commands("fp8linear"), ids=" ".join)
def test_every_command_parses(words):
    name, *arguments = words
    assert get_command(app).commands[name].make_context(name, arguments).params
