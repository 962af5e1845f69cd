"""Connecting the hosts of a new job: selecting the transport and the network interface, and starting Gloo."""
