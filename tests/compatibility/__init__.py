"""The two promises to users of the released commit 8975370: their programs keep working, and their files keep opening.

These tests stay for good. They use only released names and nothing from the rest of tests/, so a copy of this folder
also passes against a checkout of that commit. Never rewrite `stored/` with later code.
"""
