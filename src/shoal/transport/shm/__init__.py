"""Shared memory between the ranks of one Linux host. All of a job's shared memory is in one memfd, the job file."""
