from .choice import *  # noqa: F403
from .packed import PackedModule

QUANTIZED = PackedModule
