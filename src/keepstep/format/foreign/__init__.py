"""Other programs' checkpoints, presented as keepstep's own are."""
