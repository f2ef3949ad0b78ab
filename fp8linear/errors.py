"""The exception and the warnings that fp8linear raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """The base of every error that fp8linear raises on purpose. Its message names the cause and the cure."""


class SlowPathWarning(UserWarning):
    """A layer on a GPU runs in plain PyTorch, or a better path than its own has failed its self-check."""


class UnquantizedWarning(UserWarning):
    """Weights that one would expect in 8 bits are held in 16 or 32."""


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Put the name of a layer, tensor or file in front of any `Error` raised inside."""
    try:
        yield
    except Error as error:
        if subject:
            error.args = (f"{subject}: {error}",)
        raise
