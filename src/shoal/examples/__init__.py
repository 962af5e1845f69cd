"""Programs to run with `python -m`, and to copy."""
