"""Limits of the format. Writers and readers hold to the same ones."""

MAX_MANIFEST_BYTES = 128 << 20
MAX_TENSORS = 400_000
MAX_NESTING = 64
MAX_DIMENSIONS = 64
MAX_HEADER_BYTES = 100_000_000
"""The safetensors library refuses a longer header."""
