"""Where ended steps go besides memory: the run directory and any subscribers."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
from collections.abc import Callable

from ..history import History
from ..kernels.streams import streams_of
from ..notices import first_line, warn
from ..summary import Summary
from . import distributed, scribe
from .recorder import Recorder

_TICKS_BETWEEN_CHANNELS = 4


class Outlets:
    def __init__(
        self, recorder: Recorder, path: str | os.PathLike[str] | None, budget: int
    ) -> None:
        self._recorder = recorder
        self._budget = budget
        self._scribes = recorder.collector.scribes
        self._stopped = threading.Event()
        self._writing_channels = threading.Lock()
        self._directory = None
        self._claimed = self._refused = False
        self._left_to_training = False  # the timer was due, and could not use the device
        if path is not None:
            from ..storage.directory import RunDirectory  # which brings in pyarrow

            self._directory = RunDirectory(path)
            atexit.register(self.close)

    def add(
        self,
        label: str,
        write: Callable[[History], object],
        flushed: Callable[[], object] = lambda: None,
    ) -> None:
        if not self._scribes:
            atexit.register(self.close)
            threading.Thread(
                target=self._keep_current, name="layerscope-timer", daemon=True
            ).start()
        describe = self._recorder.catalog.describe
        self._scribes.append(
            scribe.Scribe(label, lambda part: write(describe(part)), flushed, self._budget)
        )

    def before_step_ends(self) -> None:
        """Raises if the run exists and was not resumed, which `watch` could not yet know."""
        if self._directory and not self._claimed:
            self._refused = True  # stands only if the next line raises
            self._directory.start(distributed.rank())
            self._claim()
        if self._left_to_training:
            self._left_to_training = False
            self._recorder.send_ended_steps()
        for one in self._scribes:
            one.report_failure()

    def resume(self, step: int) -> None:
        self.flush()
        if self._directory:
            like = Summary.empty(self._recorder.binning.bins, self._recorder.binning.range)
            self._directory.resume(step, distributed.rank(), distributed.world_size(), like)
            self._claim()

    def flush(self, stop: bool = False) -> None:
        if self._scribes:
            self._recorder.drain()
            self._write_channels(settled=True)
        for one in self._scribes:
            one.flush(stop)

    def close(self) -> None:
        """Closes the recorder too."""
        self._stopped.set()
        if self._recorder.catalog.fired and not self._refused:
            try:
                self.before_step_ends()
            except OSError as error:
                warn(f"nothing was written: {error}")
        atexit.unregister(self.close)  # not before: claiming the directory registers it
        self._recorder.close()
        self.flush(stop=True)

    def _claim(self) -> None:
        if self._directory and not self._claimed:
            self._claimed, self._refused = True, False
            self.add(str(self._directory.path), self._directory.append, self._directory.seal)

    def _write_channels(self, settled: bool) -> None:
        if self._directory and self._claimed and self._recorder.channels:
            with self._writing_channels, contextlib.suppress(OSError):  # the scribe tells of it
                for mode, channels in self._recorder.channels.read(settled).items():
                    self._directory.write_channels(mode, channels)

    def _keep_current(self) -> None:
        ticks = 0
        while not self._stopped.wait(scribe.PERIOD / 2) and threading.main_thread().is_alive():
            ticks += 1
            try:
                self._left_to_training = not all(
                    streams_of(device).prepare_thread() for device in self._recorder.devices()
                )
                if not self._left_to_training:
                    self._recorder.send_ended_steps()
                    if ticks % _TICKS_BETWEEN_CHANNELS == 0:
                        self._write_channels(settled=False)
            except Exception as error:
                self._left_to_training = True
                warn(f"could not fetch the latest steps in the background: {first_line(error)}")
