"""What can go wrong with data, worded for the person who owns it."""


class DataError(Exception):
    """Data cannot be prepared or opened. The message names the place, the cause and the fix."""


class Forbidden(DataError):
    """A path lies outside the folders that the server may read."""
