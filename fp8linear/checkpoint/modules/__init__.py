"""Saving any `nn.Module` as a checkpoint, and filling one from it."""
