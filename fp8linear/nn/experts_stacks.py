from ..ops.functional import quantize_stack

__all__ = ["quantize_stack"]
