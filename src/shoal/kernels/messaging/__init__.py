"""Point-to-point messages: the channels that carry them, and their matching with receives."""
