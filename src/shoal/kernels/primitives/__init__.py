"""Building blocks of the other kernels: clocks, event counts, lists, hashes and copies."""
