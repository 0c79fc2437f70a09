"""Ties a recorder to a run directory: starting or resuming it, and keeping it current."""

from __future__ import annotations

import threading

from ..kernels import cuda
from ..notices import warn
from ..summary import Summary
from . import distributed, scribe
from .recorder import Recorder


class Journal:
    def __init__(self, recorder: Recorder, writer: scribe.Scribe) -> None:
        self._recorder = recorder
        self._scribe = writer
        self._started = self._refused = False
        self._stopped = threading.Event()

    def before_step_ends(self) -> None:
        """Raises if the run exists and was not resumed, which `watch` could not yet know."""
        if not self._started:
            self._refused = True  # stands only if the next line raises
            self._scribe.directory.start(distributed.rank())
            self._start()
        self._scribe.report_failure()

    def resume(self, step: int) -> None:
        self.flush()
        like = Summary.empty(self._recorder.binning.bins, self._recorder.binning.range)
        self._scribe.directory.resume(step, distributed.rank(), distributed.world_size(), like)
        if not self._started:
            self._start()

    def flush(self) -> None:
        self._recorder.drain()
        self._scribe.flush()

    def close(self) -> None:
        """Closes the recorder too."""
        self._stopped.set()
        try:
            if not self._started:
                self._scribe.directory.start(distributed.rank())
        except OSError as error:
            self._scribe.flush(stop=True)  # first, so that the open step joins no one else's run
            self._recorder.close()
            if self._recorder.catalog.fired and not self._refused:
                warn(f"nothing was written: {error}")
        else:
            self._recorder.close()
            self._scribe.flush(stop=True)

    def _start(self) -> None:
        self._started = True
        threading.Thread(target=self._keep_current, name="layerscope-timer", daemon=True).start()

    def _keep_current(self) -> None:
        while not self._stopped.wait(scribe.PERIOD / 2) and threading.main_thread().is_alive():
            cuda.ignore_captures_on_this_thread()
            self._recorder.send_ended_steps()
