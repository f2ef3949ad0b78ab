"""Whether a layer qualifies for the operators that fuse a norm or a SwiGLU into it."""

from .ops.fused import can_fuse

__all__ = ["can_fuse"]
