"""How quantized weights are stored: the format that a model gets, and what stock loaders make of it."""
