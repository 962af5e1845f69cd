"""NCCL and RCCL: their collectives, their communicators, and the watchdog that aborts communicators after a failure."""
