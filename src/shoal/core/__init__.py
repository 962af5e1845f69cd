"""The definitions that every layer uses: calls, dtypes, call checksums, failures, errors, polling and threads."""
