"""Turns a missing optional package into advice."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_train_extra(purpose: str) -> Iterator[None]:
    """Wraps imports of packages that only the `train` extra installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f'{purpose} needs {error.name}, from the train extra: pip install "handgrad[train]"'
        raise ModuleNotFoundError(advice, name=error.name) from error
