"""Every error that the client raises."""


class FeedlineError(Exception):
    """The root of the tree."""


class InvalidError(FeedlineError):
    """An argument, a spec or its data is wrong, or past one of the server's limits."""


class NotFoundError(FeedlineError):
    """There is no such job, source, change or step."""


class AccessError(FeedlineError):
    """The token is missing or wrong, or the server does not allow what was asked."""


class ConflictError(FeedlineError):
    """The job's state forbids it. For a step that is too early, `earliest_step` is the first."""

    earliest_step: int | None = None


class StaleError(ConflictError):
    """The batches that were trained on are not those that the job's log gives."""


class UnavailableError(FeedlineError):
    """The server or its store stayed out of reach, or made no progress, for the whole timeout."""


class NoLengthError(InvalidError, TypeError):
    """The job has no epochs. To `list` and progress bars, a TypeError means just that."""
