"""The backends, which run a group's collectives on one host or on several."""
