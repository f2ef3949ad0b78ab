from .family import MOST_TOKENS_TO_PREFETCH  # noqa: F401
