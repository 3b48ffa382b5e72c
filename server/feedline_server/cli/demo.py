"""`feedline demo`."""


def demo() -> None:
    """Try it."""
