"""The time that recovery from a killed rank takes, and its overhead while no rank fails."""
