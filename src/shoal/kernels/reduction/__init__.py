"""Generating the vector loop of a reduction for each dtype and op."""
