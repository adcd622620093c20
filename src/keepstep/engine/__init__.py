"""Taking, keeping and reading checkpoints, for any framework. Internal."""
