import importlib.util

import pytest

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="package", autouse=True)
def _one_rank(tmp_path_factory):
    from .harness import process_group

    with process_group(tmp_path_factory.mktemp("group") / "store"):
        yield
