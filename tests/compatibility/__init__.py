"""The two promises to users of a released commit: their programs keep working, and their files keep opening.

These tests use only names that the released docs show, and nothing from the rest of tests/. Each folder of `stored/`
was written by the commit that it is named after. Never write one again with later code.
"""
