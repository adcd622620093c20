"""Where a run's time went, from its launch records. It needs no framework."""
