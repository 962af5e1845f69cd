"""Creating a job: from the launcher's environment variables to a group of all the ranks.

Every API calls `join`, which reads this process's rank with `launchers` and selects a rendezvous method. `connect`
then has the ranks exchange their rank info (`discovery`), share a file on each host (`rendezvous`) and connect the
hosts (`network`). An `attempt.BootstrapAttempt` times all of that, and reports a failure to every rank.
"""
