"""Comparisons of shoal with MPI, Gloo and DeepSpeed. See README.md in this directory."""
