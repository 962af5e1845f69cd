"""The communicator: call order, requests, progress, the plan cache and object serialization."""
