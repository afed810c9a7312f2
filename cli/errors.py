"""Failures that the command reports as a message, with no traceback."""


class RunError(Exception):
    """The run cannot start or go on, for a reason that its user can mend."""


class DataError(RunError):
    """A data file is at fault. The message starts with its path."""

    def __init__(self, path: object, cause: str) -> None:
        super().__init__(f"{path}: {cause}")
