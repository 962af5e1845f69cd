"""Monitoring and diagnosis: which rank waits for which, which has exited, and the message of each failure."""
