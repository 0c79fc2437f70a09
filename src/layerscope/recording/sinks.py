"""Where ended steps go. The run directory is a sink too; see storage/directory.py."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from ..data.channels import FIELDS, Totals, add_totals, not_active_from
from ..data.checkpoints import Checkpoint, Position
from ..data.history import MODES, History
from ..data.merging import merge
from ..notices import report_repeated_totals
from .archive import Archive

_UNCUT_CHECKPOINTS = 16
_CHECKPOINT_BYTES = 1024  # what one costs besides its numbers


class Sink(Protocol):
    """One thread at a time calls it."""

    def write(self, history: History) -> None:
        """It holds some ended steps, or else the channel totals since the last rollback."""

    def checkpoint(self, checkpoint: Checkpoint) -> None: ...

    def rewind(self, position: Position) -> None:
        """Forgets what came after that moment, which is about to be repeated."""

    def flush(self) -> None: ...

    def close(self) -> None: ...


class Subscriber:
    """A user's function, which hears of ended steps only."""

    def __init__(self, function: Callable[[History], object]) -> None:
        self._function = function

    def write(self, history: History) -> None:
        if len(history.steps):
            self._function(history)

    def checkpoint(self, checkpoint: Checkpoint) -> None:
        """What it has been told cannot be taken back, so it needs none."""

    def rewind(self, position: Position) -> None:
        """It hears of repeated steps again."""

    def flush(self) -> None:
        """It keeps nothing."""

    def close(self) -> None:
        """Whatever the function writes to is the user's to close."""


class Contents(NamedTuple):
    parts: list[History]
    channels: dict[str, Totals]


class Memory:
    """What `monitor.history()` reads. Checkpoints get an eighth of the budget on top."""

    def __init__(self, budget: int) -> None:
        self._archive, self._budget = Archive(budget), budget
        self._start = Checkpoint(Position(0), {}, None)  # where the last rollback went
        self._channels: dict[str, Totals] = {}  # since then
        self._checkpoints: dict[Position, Checkpoint] = {}  # each holds all that came before it
        self._checkpoint_bytes = 0

    def contents(self) -> Contents:
        return Contents(self._archive.parts, self._since_ever(self._channels))

    def totals_since_rollback(self) -> dict[str, Totals]:
        return dict(self._channels)

    def write(self, history: History) -> None:
        if len(history.steps):
            self._archive.add(history)
        else:
            self._channels[history.mode] = history.channels

    def checkpoint(self, checkpoint: Checkpoint) -> None:
        position, start = checkpoint.position, self._start
        restored = start.evaluation if start.position.step == position.step else None
        parts = [part for part in (restored, checkpoint.evaluation) if part is not None]
        evaluation = merge(parts) if parts else None
        self._keep(Checkpoint(position, self._since_ever(checkpoint.channels), evaluation))

    def rewind(self, position: Position) -> None:
        step, (parts, channels) = position.step, self.contents()
        for later in [at for at in self._checkpoints if at > position]:
            self._forget(later)
        saved = self._checkpoints[max(self._checkpoints)] if self._checkpoints else None
        if saved is not None and saved.position.step == step:
            self._start = saved
        elif all(part.last_steps[-1] < step for part in parts):
            self._start = Checkpoint(Position(step), dict(channels), None)
        elif any(part.steps[0] < step for part in parts) and any(channels.values()):
            report_repeated_totals(step)
            kept = {mode: not_active_from(totals, step) for mode, totals in channels.items()}
            self._start = Checkpoint(Position(step), kept, None)
        else:
            self._start = Checkpoint(Position(step), {}, None)
        self._archive.drop_from(step)
        if self._start.evaluation is not None:
            self._archive.add(self._start.evaluation)
        self._channels = {}
        self._keep(self._start)

    def flush(self) -> None:
        """Nothing waits."""

    def close(self) -> None:
        """It can still be read."""

    def _since_ever(self, channels: Mapping[str, Totals]) -> dict[str, Totals]:
        both = self._start.channels, channels
        return {mode: add_totals(one.get(mode, {}) for one in both) for mode in MODES}

    def _keep(self, checkpoint: Checkpoint) -> None:
        """It is the latest."""
        if checkpoint.position in self._checkpoints:
            self._forget(checkpoint.position)
        self._checkpoints[checkpoint.position] = checkpoint
        self._checkpoint_bytes += _size(checkpoint)
        while len(self._checkpoints) > 2 and self._checkpoint_bytes > max(
            self._budget / 8, 1 << 20
        ):
            self._forget(next(iter(self._checkpoints)))
        self._archive.cuts = [at.step for at in self._checkpoints][-_UNCUT_CHECKPOINTS:]

    def _forget(self, position: Position) -> None:
        self._checkpoint_bytes -= _size(self._checkpoints.pop(position))


def _size(checkpoint: Checkpoint) -> int:
    widths = (len(one) for totals in checkpoint.channels.values() for one in totals.values())
    evaluation = 0 if checkpoint.evaluation is None else checkpoint.evaluation.nbytes
    return _CHECKPOINT_BYTES + 8 * len(FIELDS) * sum(widths) + evaluation
