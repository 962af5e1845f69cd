"""Validation of the arguments of `torch.distributed` calls, and their translation into shoal's calls."""
