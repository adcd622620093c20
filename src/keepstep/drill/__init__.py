"""``keepstep drill``: does a script resume exactly? This side runs it, and needs no framework."""
