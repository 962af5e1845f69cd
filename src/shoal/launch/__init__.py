"""Starting and supervising the ranks of a job. `ranks.run_ranks` is the entry point."""
