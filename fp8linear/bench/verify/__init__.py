"""`fp8linear verify`: one model in stock vLLM and under the flag, on the same GPUs."""
