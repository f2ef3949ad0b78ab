"""The `mma.sync` kernel of csrc/mma, for every GPU from Ampere on."""
