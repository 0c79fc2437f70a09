"""The state that all hooks share: the step, whether it is recorded, and every device's rows."""

from __future__ import annotations

import dataclasses
import threading

import torch

from ..history import History, empty_history, last_eval_backward
from ..kernels.binning import Binning
from ..kernels.dispatch import RowWriter
from ..kernels.gate import Unreadable
from ..kernels.streams import streams_of
from ..merging import merge
from ..notices import warn
from ..sites import Site
from .batch import Batch, Owner
from .catalog import Catalog
from .channel_book import ChannelBook
from .collector import Collector
from .pool import Pool
from .scaling import LossScale


class Recorder:
    def __init__(
        self,
        catalog: Catalog,
        collector: Collector,
        binning: Binning,
        every: int,
        buffer_bytes: int,
        loss_scale: LossScale | None,
        channels: ChannelBook | None,
    ) -> None:
        self.catalog = catalog
        self.binning = binning
        self.loss_scale = loss_scale
        self.channels = channels
        self.step = 0
        self.on = True
        """Whether this step is recorded."""
        self.awake = True
        """False if hooks can return at once: the step is skipped, and no graph can be captured."""
        self.closed = False
        self._has_recorded = False
        self._pools: dict[torch.device, Pool] = {}
        self._every = every
        self._buffer_bytes = buffer_bytes
        self.collector = collector
        self._warned: set[Site] = set()
        self._lock = threading.RLock()

    def wanted(self) -> bool:
        """Whether hooks must hand their tensors on, though the kernels may be switched off.

        A graph must hold the kernels even if it is captured in a step that is skipped, and they
        must have been loaded in the step before it.
        """
        if self.on or not self.awake:
            return self.on
        return not self._has_recorded or any(p.streams.is_capturing() for p in self._pools.values())

    def pool(self, device: torch.device) -> Pool:
        if device in self._pools:
            return self._pools[device]
        if streams_of(device).is_capturing():
            raise Unreadable("a CUDA graph is being captured; run one warm-up step first")
        # Room for both modes, on a warm-up stream and a capture stream.
        page_rows = 4 * len(self.catalog.watched) + 64
        with self._lock:
            self._pools.setdefault(
                device, Pool(device, self.binning, page_rows, self._buffer_bytes)
            )
            if self.channels:
                self.channels.reserve(self._pools[device])
            self._switch()
            return self._pools[device]

    def new_writer(self, owner: Owner, device: torch.device) -> RowWriter:
        with self._lock:
            if not self.catalog.fired:
                self.catalog.learn_ranks()
            self.catalog.fired[owner] = None
            return self.pool(device).new_writer(owner)

    def devices(self) -> list[torch.device]:
        return list(self._pools)

    def device_bytes(self) -> int:
        return sum(pool.nbytes for pool in self._pools.values())

    def skip(self, site: Site, reason: str) -> None:
        if site not in self._warned:
            self._warned.add(site)
            warn(f"skipping the {site.kind} of {site.name!r}: {reason}")

    def end_step(self) -> None:
        with self._lock:
            self.collector.receive(self._advance())

    def send_ended_steps(self) -> None:
        """From a timer, so that they reach the disk even if the training hangs."""
        if self._lock.acquire(blocking=False):
            try:
                if not self.closed:
                    self.collector.receive(self._ended_steps())
            finally:
                self._lock.release()

    def drain(self) -> None:
        """Waits until every ended step is on the host."""
        with self._lock:
            self.collector.drain(self._ended_steps())

    def skip_to(self, step: int) -> None:
        """Between steps, for a trainer whose own count has moved on by more than one."""
        with self._lock:
            self.step = max(self.step, step)
            self._switch()

    def go_to(self, step: int) -> None:
        """Forgets `step` and those after it, which are about to be repeated."""
        with self._lock:
            self.drain()
            for archive in self.collector.archives.values():
                archive.drop_from(step)
            self.step = step
            self._switch()

    def history(self, mode: str | None) -> History:
        with self._lock:
            open_step = [batch for pool in self._pools.values() for batch in pool.peek(self.step)]
            self.drain()
            parts = {name: archive.parts for name, archive in self.collector.archives.items()}
            fired = list(self.catalog.fired)
            channels = self.channels.read() if self.channels else {}
        for batch in open_step:
            batch.has_arrived(wait=True)
            for part in self.collector.read(batch):
                parts[part.mode].append(part)
        mode = mode or ("eval" if parts["eval"] and not parts["train"] else "train")
        # An empty part at the front sets the order, which no one device's part knows.
        present = {site for part in parts[mode] for site in part}
        order = tuple(owner.site for owner in fired if owner.mode == mode and owner.site in present)
        front = dataclasses.replace(
            empty_history(self.binning.bins, self.binning.range, mode), _sites=order
        )
        history = self.catalog.describe(merge([front, *parts[mode]]))
        return dataclasses.replace(
            history,
            channels=channels.get(mode, {}),
            _last_eval_backward=last_eval_backward(parts["eval"]),
        )

    def close(self) -> None:
        """Ends the open step and moves everything to the host."""
        with self._lock:
            full = self._advance()
            self.closed = True
            self._switch()
            self.collector.drain(full + self._ended_steps())
            self.collector.close()
            self._pools = {}

    def _advance(self) -> list[Batch]:
        pools = self._pools.values() if self.on else ()
        full = [batch for pool in pools for batch in pool.end_step(self.step)]
        self._has_recorded |= self.on
        self.step += 1
        self._switch()
        return full

    def _ended_steps(self) -> list[Batch]:
        return [batch for pool in self._pools.values() for batch in pool.take()]

    def _switch(self) -> None:
        self.on = not self.closed and self.step % self._every == 0
        can_capture = any(pool.streams.can_capture for pool in self._pools.values())
        self.awake = self.on or (not self.closed and (can_capture or not self._has_recorded))
        for pool in self._pools.values():
            if self.channels:
                pool.enable(self.step + 1 if self.on else 0)
            elif pool.streams.can_capture:
                pool.enable(int(self.on))
