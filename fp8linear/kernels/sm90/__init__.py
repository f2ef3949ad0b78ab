"""The `wgmma` kernels of csrc/sm90, for Hopper."""
