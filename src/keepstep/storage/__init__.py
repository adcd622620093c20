"""Bytes on a disk. Internal."""
