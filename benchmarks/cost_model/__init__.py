"""Times every kernel config on a GPU, and fits the cost models to the timings. See docs/contributing/kernels.md.

The .jsonl files are sweeps of an H100 80GB HBM3, with `--within` 1.25 to 1.5, and the shipped constants are fitted to
them. tests/cost_model/test_shipped.py judges the constants by those timings, so another card's may fail it.
"""
