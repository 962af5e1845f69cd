"""The name under which the backend is registered with torch."""

BACKEND_NAME = "shoal"
