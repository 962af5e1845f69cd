"""Several hosts on one machine, and benchmarks of shoal against Open MPI and Gloo across them."""
