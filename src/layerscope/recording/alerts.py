"""The sink that diagnoses a run while it goes on, and tells what it finds.

Twice a second the new rows are screened, which takes microseconds. The rules themselves run if
that finds something, and else after every few dozen steps.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, Literal

from ..analysis.diagnosis.findings import Finding
from ..analysis.diagnosis.live import LiveDiagnosis
from ..data.checkpoints import Checkpoint, Position
from ..data.history import MODES, History
from ..hooks import shards
from ..notices import first_line, notify
from .device import Unscreened
from .recorder import Recorder
from .screen import Screen
from .worker import Worker

Choice = bool | Literal["raise"] | Callable[[Finding], object]
KeepEvidence = Callable[[Finding, History], str]
"""It returns a sentence that says where the evidence is."""

_PERIOD = 0.5  # seconds
_CHECK_EVERY = 36  # recorded steps
_MOST_LAG = 10  # steps that the training may run ahead of a check
_PATIENCE = 60.0  # seconds
_SHARP_STEPS = 8
_MOST_LINES = 8  # about one fault, from all ranks


class TrainingFault(RuntimeError):
    """`monitor.step()` raises it under `alerts="raise"`. The run has been flushed by then."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


def checked_choice(alerts: Any) -> Choice:
    if not (isinstance(alerts, bool) or callable(alerts) or alerts == "raise"):
        raise ValueError(f"alerts must be True, False, 'raise' or a function, got {alerts!r}")
    return alerts


class Alerts:
    def __init__(self, choice: Choice, recorder: Recorder, keep: KeepEvidence | None) -> None:
        self.listeners: list[Callable[[Finding], object]] = [choice] if callable(choice) else []
        self._logs, self._raises = not callable(choice), choice == "raise"
        self._recorder, self._keep = recorder, keep
        self._screens: dict[object, Screen] = defaultdict(Screen)
        self._diagnoses = {mode: LiveDiagnosis() for mode in MODES}
        self._arrived: deque[History] = deque()
        self._faults: deque[Finding] = deque(maxlen=1)
        self._wanted = self._checked = -1  # the steps up to which a check is wanted, and was made
        self._unchecked = 0  # recorded steps
        self._is_fetch_due = self._is_sharpening_due = self._is_closed = False
        self._worker = Worker(self._tick, _PERIOD)
        self._teller = Worker(lambda: None, 3600)  # a slow listener must not hold the checks up
        recorder.screen = self._screen

    def before_step_ends(self) -> None:
        if self._is_sharpening_due:
            self._is_sharpening_due = False
            # Reading a Partial tensor is a collective, which one rank alone must not start.
            if not shards.has_met_partial():
                self._recorder.record_all_for(_SHARP_STEPS)
        self._unchecked += self._recorder.any_gate.on

    def after_step(self, step: int) -> Finding | None:
        """Returns an error that is to be raised. It never waits for a device."""
        if self._unchecked >= _CHECK_EVERY:
            self._unchecked, self._wanted, self._is_fetch_due = 0, step, True
        if self._is_fetch_due:
            self._fetch()
        elif self._unchecked == _MOST_LAG and self._wanted > self._checked:
            # With very short steps this thread would outrun the check, so it waits briefly.
            self._recorder.catch_up()
            with contextlib.suppress(TimeoutError):
                self._worker.call(lambda: None, _PERIOD)
        return self._faults.pop() if self._faults else None

    def write(self, history: History) -> None:
        if len(history.steps):
            self._arrived.append(history)
            if self._wanted > self._checked:
                self._worker.submit(self._check)

    def checkpoint(self, checkpoint: Checkpoint) -> None:
        """What has been told cannot be taken back, so it needs none."""

    def rewind(self, position: Position) -> None:
        parts = self._take_arrived()

        def go_back() -> None:
            self._judge(parts)
            for diagnosis in self._diagnoses.values():
                diagnosis.rewind(position.step)
            self._wanted = self._checked = position.step - 1
            self._faults.clear()

        self._worker.submit(go_back)

    def flush(self) -> None:
        self._wait(self._check)

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._wait(lambda: self._judge(self._take_arrived(), is_last=True))
            self._worker.stop()
            self._teller.stop()

    def _wait(self, job: Callable[[], None]) -> None:
        with contextlib.suppress(TimeoutError):
            self._worker.call(job, _PATIENCE)
            self._teller.call(lambda: None, _PATIENCE)

    def _tick(self) -> None:
        if not self._is_closed:
            self._recorder.in_background(self._recorder.screen_ended, _PERIOD / 2)

    def _screen(self, found: list[Unscreened]) -> None:
        """On the pipeline's thread."""
        for device, labels, steps, rows in found:
            if self._screens[device].is_suspicious(labels, rows):
                self._wanted, self._is_fetch_due = max(self._wanted, steps[-1]), True
        if self._is_fetch_due:
            self._worker.submit(lambda: self._recorder.in_background(self._fetch, _PERIOD / 2))

    def _fetch(self) -> None:
        self._is_fetch_due = False
        self._recorder.pass_on_ended()

    def _take_arrived(self) -> list[History]:
        return [self._arrived.popleft() for _ in range(len(self._arrived))]

    def _check(self) -> None:
        self._judge(self._take_arrived())

    def _judge(self, parts: list[History], is_last: bool = False) -> None:
        try:
            for mode, diagnosis in self._diagnoses.items():
                news = diagnosis.news([part for part in parts if part.mode == mode], is_last)
                # Beside a training, evaluations are few and far apart, and have no trends.
                is_aside = mode == "eval" and self._diagnoses["train"].window is not None
                for finding in news:
                    if not is_aside or finding.code in ("non_finite", "wrong_mode"):
                        assert diagnosis.window is not None
                        self._tell(finding, diagnosis.window)
        except Exception as error:
            notify(f"alerts could not judge some steps: {first_line(error)}")
        finally:
            self._checked = max([self._checked, *(int(part.last_steps[-1]) for part in parts)])

    def _tell(self, finding: Finding, window: History) -> None:
        self._is_sharpening_due = True
        if shards.world_size() > 1:
            rank, message = shards.rank(), finding.message
            message = message if f"on rank {rank}" in message else f"On rank {rank}: {message}"
            finding = dataclasses.replace(finding, message=message, rank=rank)
        if self._is_first_to_tell(finding):
            evidence = ""
            try:
                evidence = f" {self._keep(finding, window)}" if self._keep else ""
            except Exception as error:
                notify(f"could not save an incident: {first_line(error)}")
            if self._logs:
                level = logging.ERROR if finding.severity == "error" else logging.WARNING
                logging.getLogger("layerscope").log(level, "layerscope: %s%s", finding, evidence)
        for listener in self.listeners:
            self._teller.submit(functools.partial(_call, listener, finding))
        if self._raises and finding.severity == "error" and not self._faults:
            self._faults.append(finding)

    def _is_first_to_tell(self, finding: Finding) -> bool:
        """Ranks count in the process group's key-value store, which is no collective."""
        fault = f"{self._recorder.pauses.number}/{finding.code}/{finding.step // 64}"
        try:
            first = shards.agreed(f"{fault}/{finding.kind}/{finding.name}", str(shards.rank()))
            return first == str(shards.rank()) and shards.counted(fault) <= _MOST_LINES
        except RuntimeError:  # the rank that held the store has gone
            return True


def _call(listener: Callable[[Finding], object], finding: Finding) -> None:
    try:
        listener(finding)
    except Exception as error:
        notify(f"the function for alerts raised on '{finding}': {first_line(error)}")
