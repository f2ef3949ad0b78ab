"""The PyTorch modules that hold 8-bit weights, and putting them in the place of a model's own."""
