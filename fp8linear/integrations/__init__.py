"""The only importers of vLLM and transformers."""
