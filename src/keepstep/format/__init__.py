"""Nested state as JSON and named byte ranges, and the files that hold them. Internal."""
