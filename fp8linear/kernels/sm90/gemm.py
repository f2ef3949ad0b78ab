from .kernel import PREFETCH_BYTES  # noqa: F401
