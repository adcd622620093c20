"""For tests that must start several interpreters, each of which imports a framework."""


def starting_quickly(variables):
    """Not for a test of what happens as a process exits: its last collection is skipped."""
    return {**variables, "KEEPSTEP_TEST_QUICK_EXIT": "1"}
