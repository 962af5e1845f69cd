"""The collective algorithms between hosts: pure functions that build one rank's schedule (its steps) for a call."""
