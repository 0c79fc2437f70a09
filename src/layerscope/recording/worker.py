"""A background thread that does jobs in order. Signals never interrupt it."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from ..notices import first_line, notify

Result = TypeVar("Result")

_NAME = "layerscope"


def is_worker_thread() -> bool:
    return threading.current_thread().name == _NAME


class Worker:
    """`tick` is called about every `period` seconds.

    It uses only a SimpleQueue and bare locks, which an interrupt cannot leave held. Where there is
    no thread, as after `stop`, in a forked child or while Python exits, a job runs at once.
    """

    def __init__(self, tick: Callable[[], object], period: float) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._work, args=(tick, period), name=_NAME, daemon=True
        )
        with contextlib.suppress(RuntimeError):
            self._thread.start()

    @property
    def submit(self) -> Callable[[Callable[[], object]], None]:
        """Takes a job, and does not wait for it. With a thread, this function is native."""
        return self._jobs.put if self._thread.is_alive() else _attempt

    @property
    def backlog(self) -> int:
        return self._jobs.qsize()

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def call(self, job: Callable[[], Result], patience: float | None = None) -> Result:
        """Waits for the job, which comes after all earlier ones. It may raise TimeoutError."""
        if self.is_current or not self._thread.is_alive():
            return job()
        outcome: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()

        def run() -> None:
            try:
                outcome.put((job(), None))
            except Exception as error:
                outcome.put((None, error))

        self._jobs.put(run)
        deadline = time.monotonic() + (patience or float("inf"))
        while time.monotonic() < deadline:
            try:
                result, error = outcome.get(timeout=0.05)
            except queue.Empty:
                if not self._thread.is_alive() and outcome.empty():  # it was stopped meanwhile
                    return job()
                continue
            if error is not None:
                raise error
            return result
        raise TimeoutError

    def stop(self) -> None:
        """The thread ends after the jobs that it already has."""
        self._jobs.put(None)

    def _work(self, tick: Callable[[], object], period: float) -> None:
        due = time.monotonic() + period
        while True:
            with contextlib.suppress(queue.Empty):
                job = self._jobs.get(timeout=max(due - time.monotonic(), 0))
                if job is None:
                    return
                _attempt(job)
                del job  # or it would keep its buffers until the next one
            if time.monotonic() >= due:
                _attempt(tick)
                due = time.monotonic() + period


def _attempt(job: Callable[[], object]) -> None:
    try:
        job()
    except Exception as error:
        notify(f"some records may be missing, since a background job failed: {first_line(error)}")
