"""The background thread that takes ended steps to a run directory or a dashboard."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

from ..history import MODES, History
from ..merging import merge
from ..notices import first_line, warn
from .archive import Archive

PERIOD = 10.0  # seconds between writes
_PATIENCE = 5.0  # how long the training waits, once, for a disk that has stopped answering
_FLUSH_PATIENCE = 120.0
_MAX_CELLS = 1 << 16  # sites times steps, in one write


class Scribe:
    """While the disk fails, steps wait within a budget, merging into windows if they must."""

    def __init__(
        self,
        label: str,
        write: Callable[[History], object],
        flushed: Callable[[], object],
        budget: int,
    ) -> None:
        self._label, self._write, self._flushed = label, write, flushed
        self._budget = budget
        self._waiting = {mode: Archive(budget) for mode in MODES}
        self._in_hand: deque[History] = deque()  # the thread's alone
        self._changed = threading.Condition()
        self._asked = self._answered = 0  # flushes
        self._failure: str | None = None
        self._reported = self._stopping = False
        threading.Thread(target=self._work, name="layerscope-writer", daemon=True).start()

    def add(self, part: History) -> None:
        """Waits for a working disk that is behind, so that no step is merged needlessly."""

        def has_room() -> bool:
            return bool(self._failure) or self._waiting[part.mode].nbytes <= self._budget / 2

        with self._changed:
            if not self._changed.wait_for(has_room, _PATIENCE):
                self._failure = "it does not answer"
            self._waiting[part.mode].add(part)
            self._changed.notify_all()

    def flush(self, stop: bool = False) -> None:
        with self._changed:
            self._asked += 1
            self._stopping = stop
            self._changed.notify_all()
            if not self._changed.wait_for(lambda: self._answered == self._asked, _FLUSH_PATIENCE):
                self._failure = "it does not answer"
        self._reported = False
        self.report_failure()

    def report_failure(self) -> None:
        """From the training thread, once for each spell of failures."""
        failure, reported = self._failure, self._reported
        self._reported = failure is not None
        if failure and not reported:
            warn(
                f"cannot write to {self._label}: {failure}. The training goes on; steps "
                "stay in memory, and are written if it recovers"
            )

    def _is_due(self) -> bool:
        backlog = max(archive.nbytes for archive in self._waiting.values())
        return self._asked > self._answered or (
            not self._failure and backlog > min(self._budget / 4, 32 << 20)
        )

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(self._is_due, PERIOD)
                asked, stopping = self._asked, self._stopping
            failure = None
            try:
                self._write_what_is_in_hand()
                with self._changed:
                    self._in_hand += (part for a in self._waiting.values() for part in a.parts)
                    self._waiting = {mode: Archive(self._budget) for mode in MODES}
                    self._changed.notify_all()
                self._write_what_is_in_hand()
            except Exception as error:
                failure = first_line(error)
            if asked > self._answered:
                self._flushed()
            with self._changed:
                self._failure, self._answered = failure, asked
                self._changed.notify_all()
            if stopping:
                return

    def _write_what_is_in_hand(self) -> None:
        while self._in_hand:
            parts, cells = [], 0
            for part in self._in_hand:
                if cells >= _MAX_CELLS or part.mode != self._in_hand[0].mode:
                    break
                parts.append(part)
                cells += len(part) * len(part.steps)
            self._write(merge(parts))
            for _ in parts:
                self._in_hand.popleft()
