"""`shoal run --hosts`: the launcher starts an agent on each host through ssh or srun, and each agent starts ranks."""
