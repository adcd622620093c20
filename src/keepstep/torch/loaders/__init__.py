"""Keeping the place in a loader. Internal."""
