"""Reading and writing checkpoints, with no model in memory. Nothing here imports transformers or vLLM."""
