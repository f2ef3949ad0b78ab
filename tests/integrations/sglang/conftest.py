import gc
import importlib.util
import logging
import os
from functools import cache

import pytest

# Without SGLANG_HOST_IP, SGLang opens a socket toward a public address to learn its own.
os.environ.update(SGLANG_HOST_IP="127.0.0.1", HOST_IP="127.0.0.1", SGLANG_RUST_BUILD_MODE="never")


@pytest.fixture(scope="package")
def sglang(tmp_path_factory):
    """The module `harness`, in a process that has become SGLang's only rank."""
    if importlib.util.find_spec("sglang") is None:
        pytest.skip("needs SGLang: make test-sglang")
    from . import harness

    with harness.one_rank(tmp_path_factory.mktemp("group") / "store"):
        gc.freeze()
        yield harness


@pytest.fixture(scope="package")
def stored(tmp_path_factory):
    """Gives a model's folder in a format, and that of the same values in 16 bits."""
    from . import models

    return cache(lambda *key: models.write_pair(tmp_path_factory.mktemp("model"), *key))


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "sglang.fp8linear")
    return lambda: "\n".join(line for line in caplog.messages if line.startswith("fp8linear:"))
