"""Takes batches as they reach the host and files them, off the training thread."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from ..history import MODES, History
from .archive import Archive
from .batch import Batch
from .catalog import Catalog
from .scribe import Scribe

_MAX_BACKLOG = 3  # batches on the host that the thread has not filed yet


class Collector:
    def __init__(self, catalog: Catalog, budget: int) -> None:
        self.archives = {mode: Archive(budget) for mode in MODES}
        """To be used after `drain` only."""
        self._catalog = catalog
        self.scribes: list[Scribe] = []
        self._in_flight: deque[Batch] = deque()
        self._backlog: deque[Future[None]] = deque()
        self._thread = ThreadPoolExecutor(1, "layerscope")  # starts with its first job

    def receive(self, batches: list[Batch]) -> None:
        """Never waits for the device."""
        self._in_flight += batches
        while self._in_flight and self._in_flight[0].has_arrived():
            self._backlog.append(self._thread.submit(self._file, self._in_flight[0]))
            self._in_flight.popleft()
        while self._backlog and (self._backlog[0].done() or len(self._backlog) > _MAX_BACKLOG):
            self._backlog.popleft().result()

    def drain(self, batches: list[Batch]) -> None:
        """Waits until these and all earlier batches are filed."""
        self._in_flight += batches
        while self._backlog:
            self._backlog[0].exception()  # an interrupt here must leave the job on the list
            self._backlog.popleft().result()
        while self._in_flight:
            self._in_flight[0].has_arrived(wait=True)
            self._file(self._in_flight.popleft())

    def read(self, batch: Batch) -> list[History]:
        """Of a batch that has arrived."""
        return [kept for part in batch.histories() if (kept := self._catalog.vet(part))]

    def close(self) -> None:
        self._thread.shutdown()

    def _file(self, batch: Batch) -> None:
        for part in self.read(batch):
            self.archives[part.mode].add(part)
            for scribe in self.scribes:
                scribe.add(part)
