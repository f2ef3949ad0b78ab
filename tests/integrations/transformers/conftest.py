from ...checkpoint.conftest import original  # noqa: F401
