"""Times every kernel config on a GPU, and fits the cost models to the timings. See docs/cost-models.md."""
