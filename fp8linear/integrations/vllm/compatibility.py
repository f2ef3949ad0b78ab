"""Whether the flag can serve on the installed vLLM. Importing this module does not import vLLM."""

from ...serving.compatibility import Verdict
from .engine import INTERFACE

__all__ = ["NEWEST", "Verdict", "refusal", "verdict"]

NEWEST, verdict, refusal = INTERFACE.newest, INTERFACE.verdict, INTERFACE.refusal
