"""Displaying text that comes from a user's program."""


def escape_control_characters(text: str) -> str:
    """Return `text` with every unprintable character but the newline escaped, so that it cannot control a terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
