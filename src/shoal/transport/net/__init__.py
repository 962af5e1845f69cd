"""The transports between hosts."""
