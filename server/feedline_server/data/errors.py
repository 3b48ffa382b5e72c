"""What can go wrong with data, worded for the person who owns it."""


class DataError(Exception):
    """Data cannot be prepared or opened. The message names the place, the cause and the fix."""


class Forbidden(DataError):
    """A path lies outside the folders that the server may read."""


class Unreachable(DataError):
    """A remote file or a worker could not be had, though it may be later."""


def changed(name: str, how: str = "has changed") -> DataError:
    """The error for a file that is no longer what was listed."""
    return DataError(
        f"{name} {how} since the job listed it, and training cannot go on without repeating or "
        "losing samples. Put it back as it was, or swap the source for the data as it is now."
    )
