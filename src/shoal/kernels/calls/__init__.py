"""A request's plan (its validated call), counts, buffers and completion. Every kernel here needs the GIL."""
