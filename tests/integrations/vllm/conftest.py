import gc
import importlib.util
import logging

import pytest

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="package", autouse=True)
def _one_rank(tmp_path_factory):
    from .harness import process_group

    with process_group(tmp_path_factory.mktemp("group") / "store"):
        gc.freeze()  # vLLM collects garbage after every load, which would go through all its imports each time
        yield


@pytest.fixture(scope="package")
def source(tmp_path_factory):
    from ..engines.checkpoints import SMALL_QWEN3, random_model

    return random_model(tmp_path_factory.mktemp("source"), SMALL_QWEN3)


@pytest.fixture
def attention_without_a_gpu(monkeypatch):
    from .models import use_plain_attention

    use_plain_attention(monkeypatch)


@pytest.fixture
def log(caplog, monkeypatch):
    logger = logging.getLogger("vllm.fp8linear")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, logger.name)
    return lambda: [line for line in caplog.messages if line.startswith("fp8linear:")]


@pytest.fixture(scope="module")
def experts_workspace():
    from .expert_layers import experts_workspace

    with experts_workspace():
        yield
