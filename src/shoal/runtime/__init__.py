"""A job is a set of ranks that start together. This package joins jobs, creates their groups and leaves them."""
