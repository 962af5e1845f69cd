"""Queries of the operating system about control groups, the CPU topology and processes."""
