"""A checkpoint's tensors: which of them form 8-bit weights, and what is wrong with them."""
