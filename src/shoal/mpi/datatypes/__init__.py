"""Datatypes, reduction ops and buffer specifications: how a call describes memory. Nothing here communicates."""
