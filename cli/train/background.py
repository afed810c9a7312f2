"""Keeps reading and writing off the thread that feeds the devices."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")

_AHEAD = 3


def load_ahead(
    load: Callable[[int], Result], steps: Iterable[int], threads: int
) -> Generator[Result, None, None]:
    """`map`, a few steps ahead of its reader. An error comes out at its own step."""
    # With two, one batch's last files and its transfer overlap the next batch's first files.
    pool, loading = ThreadPoolExecutor(min(threads, 2)), deque[Future[Result]]()
    try:
        for step in steps:
            loading.append(pool.submit(load, step))
            if len(loading) > _AHEAD:
                yield loading.popleft().result()
        while loading:
            yield loading.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class Worker(ThreadPoolExecutor):
    """Runs one job at a time. A job's error comes out of the next call here."""

    def __init__(self) -> None:
        super().__init__(1)
        self._job: Future[None] | None = None

    def start(self, job: Callable[..., None], *arguments: Any) -> None:
        self.wait()
        self._job = self.submit(job, *arguments)

    def check(self) -> None:
        if self._job and self._job.done():
            self.wait()

    def wait(self) -> None:
        job, self._job = self._job, None
        if job:
            job.result()
