"""Escaping of terminal output."""


def escape_unprintable(line: str) -> str:
    """Escape control characters, which file and class names may contain."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
