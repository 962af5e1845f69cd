"""Communication between hosts: running schedules, moving packets, and calling UCX."""
