"""The use of torch's private API, and the patches that shoal applies to torch."""
