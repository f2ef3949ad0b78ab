"""What 8-bit tensors are: the schemes, the `Quantized` matrix, and the arithmetic on them in plain PyTorch."""
