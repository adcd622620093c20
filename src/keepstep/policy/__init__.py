"""When to save and what to keep: pure functions, with no clock and no I/O. Internal."""
