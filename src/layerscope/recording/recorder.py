"""The state that all hooks share: the step, whether it is recorded, and every device's rows."""

from __future__ import annotations

import dataclasses
import threading

import torch

from ..history import MODES, History, empty_history, merge
from ..kernels import cuda
from ..kernels.binning import Binning
from ..kernels.dispatch import RowWriter
from ..kernels.gate import Unreadable
from ..notices import warn
from ..sites import Site, execution_order
from .batch import Batch, Owner
from .collector import Collector
from .pool import Pool


class Recorder:
    def __init__(
        self,
        binning: Binning,
        every: int,
        expected_sites: int,
        buffer_bytes: int,
        history_bytes: int,
    ) -> None:
        self.binning = binning
        self.step = 0
        self.on = True
        """Whether this step is recorded."""
        self.awake = True
        """False if hooks can return at once: the step is skipped, and no graph can be captured."""
        self.closed = False
        self.pools: dict[torch.device, Pool] = {}
        self._every = every
        # Room for both modes, on a warm-up stream and a capture stream.
        self._page_rows = 4 * expected_sites + 64
        self._buffer_bytes = buffer_bytes
        self._collector = Collector(history_bytes)
        self._fired: dict[Owner, None] = {}
        self._warned: set[Site] = set()
        self._lock = threading.RLock()

    def wanted(self) -> bool:
        """A graph must hold the kernels even if it is captured in a step that is skipped."""
        return self.on or (self.awake and cuda.is_capturing())

    def pool(self, device: torch.device) -> Pool:
        with self._lock:
            if device not in self.pools:
                if device.type == "cuda" and cuda.is_capturing():
                    raise Unreadable("a CUDA graph is being captured; run one warm-up step first")
                self.pools[device] = Pool(device, self.binning, self._page_rows, self._buffer_bytes)
                self._switch()
            return self.pools[device]

    def new_writer(self, owner: Owner, device: torch.device, unscale: bool) -> RowWriter:
        with self._lock:
            self._fired[owner] = None
            return self.pool(device).new_writer(owner, unscale)

    def skip(self, site: Site, reason: str) -> None:
        if site not in self._warned:
            self._warned.add(site)
            warn(f"skipping the {site.kind} of {site.name!r}: {reason}")

    def end_step(self) -> None:
        with self._lock:
            full: list[Batch] = []
            if self.on:
                full = [batch for pool in self.pools.values() for batch in pool.end_step(self.step)]
            self.step += 1
            self._switch()
            self._collector.receive(full)

    def history(self, mode: str | None) -> History:
        with self._lock:
            pools = self.pools.values()
            open_step = [batch for pool in pools for batch in pool.peek(self.step)]
            self._collector.drain([batch for pool in pools for batch in pool.take()])
            parts = {name: self._collector.parts(name) for name in MODES}
            fired = list(self._fired)
        for batch in open_step:
            batch.has_arrived(wait=True)
            for part in batch.histories():
                parts[part.mode].append(part)
        mode = mode or ("eval" if parts["eval"] and not parts["train"] else "train")
        # An empty part at the front sets the order, which no one device's part knows.
        present = {site for part in parts[mode] for site in part}
        order = [owner.site for owner in fired if owner.mode == mode and owner.site in present]
        empty = empty_history(self.binning.bins, self.binning.range, mode)
        return merge(
            [dataclasses.replace(empty, _sites=tuple(execution_order([order]))), *parts[mode]]
        )

    def close(self) -> None:
        """Ends the open step and moves everything to the host."""
        with self._lock:
            self.end_step()
            self.closed = True
            self._switch()
            self._collector.drain([batch for pool in self.pools.values() for batch in pool.take()])
            self._collector.close()
            self.pools = {}

    def _switch(self) -> None:
        self.on = not self.closed and self.step % self._every == 0
        self.awake = self.on or (not self.closed and any(d.type == "cuda" for d in self.pools))
        for pool in self.pools.values():
            pool.enable(self.on)
