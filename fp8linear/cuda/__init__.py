"""Devices, the run-time compiler with its cache, and kernel launches. Nothing here knows about quantization."""
