"""Submitting requests, progressing them in call order, and waiting for them. Every kernel here needs the GIL."""
