"""Timing of collectives, for `shoal bench` and for the comparisons in the repository's `benchmarks/`.

`case`, `operands`, `timing`, `frontend` and `worker` also run in each MPI's environment, so they may need only NumPy.
"""
