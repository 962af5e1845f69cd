"""The backend of groups that span hosts, and the network that all such groups of a job share."""
