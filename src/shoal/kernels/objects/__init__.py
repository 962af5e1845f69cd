"""Serializing Python objects, and the collectives that transfer them."""
