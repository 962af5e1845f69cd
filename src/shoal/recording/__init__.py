"""Recording every call's input (`--record`), comparing two recorded runs (`shoal diff`), and `--check-finite`."""
