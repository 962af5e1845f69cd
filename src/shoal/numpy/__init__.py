"""The NumPy frontend: `shoal.init`, `shoal.spawn` and `shoal.Group`."""
