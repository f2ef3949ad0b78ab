from ..architecture.defaults import UNKNOWN
from ..write.engines import Target

__all__ = ["UNKNOWN", "Target"]
