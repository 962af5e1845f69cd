"""The compiled decoder, which starts a call without running Python if a similar call has been validated."""
