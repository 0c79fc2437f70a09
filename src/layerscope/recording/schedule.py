"""Which step is open, and whether it is recorded."""

from __future__ import annotations

from ..kernels.whole import Call


class Schedule:
    """It is the hooks' gate too."""

    def __init__(self, every: int) -> None:
        self.step = 0
        self.on = True
        self.awake = True
        self.has_recorded = False
        """Whether a recorded step has ended."""
        self._every = every

    def records(self, step: int) -> bool:
        return step % self._every == 0

    def going_to(self, step: int, has_recorded: bool, can_capture: bool) -> Call:
        """Hooks stay awake in a skipped step where a graph may be captured or warmed up in it."""
        on = self.records(step)
        awake = on or can_capture or not has_recorded
        changes = {"step": step, "on": on, "awake": awake, "has_recorded": has_recorded}
        return vars(self).update, changes

    def stop(self) -> None:
        self.on = self.awake = False
