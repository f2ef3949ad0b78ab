"""A layer of routed experts on grouped GEMMs: what it shares between kernel families. csrc/moe is its other side."""
