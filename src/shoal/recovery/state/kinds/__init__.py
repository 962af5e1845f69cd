"""The `Kind` of each category of objects: how a snapshot captures its instances, and how they are restored."""
