"""Text from a user's file, made fit to show."""


def plain(text: object) -> str:
    """With control characters spelled out, so that a name cannot move the cursor or fake a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))
