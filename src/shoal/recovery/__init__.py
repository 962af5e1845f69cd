"""Recovery from the death of a rank: in-memory snapshots, a replacement process, and a bit-exact replay."""
