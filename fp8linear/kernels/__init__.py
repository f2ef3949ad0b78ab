"""The host side of csrc/: packing weights, choosing a config, and launching. One folder for each kernel family."""
