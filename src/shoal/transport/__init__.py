"""The layers that carry bytes between ranks, and the operating system facilities that they use."""
