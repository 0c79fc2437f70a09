"""Ended steps on the host, within a budget."""

from __future__ import annotations

from ..history import History
from ..merging import merge


class Archive:
    """Past its budget the oldest steps merge into windows, so totals, extremes and NaNs survive.

    Windows take up to half of the budget and double in width when they outgrow it. They begin at
    multiples of a power of two, so that those of different ranks nest.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._old: list[History] = []
        self._recent: list[History] = []
        self._window = 2

    @property
    def parts(self) -> list[History]:
        return self._old + self._recent

    @property
    def nbytes(self) -> int:
        return _size(self.parts)

    def add(self, part: History) -> None:
        self._append(self._recent, part, 1)
        while self.nbytes > self._budget:
            if _size(self._old) > self._budget / 2 and self._can_widen():
                self._window *= 2
                old, self._old = self._old, []
                while old:
                    self._append(self._old, old.pop(0), self._window)
            elif self._recent:
                self._append(self._old, self._recent.pop(0), self._window)
            else:
                break  # a single window is larger than the budget

    def drop_from(self, step: int) -> None:
        self._old, self._recent = (
            [kept for part in parts if len((kept := part.select(steps=(0, step))).steps)]
            for parts in (self._old, self._recent)
        )

    def _can_widen(self) -> bool:
        return sum(len(part.steps) for part in self._old) > 1

    def _append(self, parts: list[History], part: History, window: int) -> None:
        """Small parts are joined, since each has a cost of its own that the budget does not see."""
        if parts and (
            parts[-1]._nbytes < min(self._budget / 32, 1 << 20)
            or (window > 1 and len(parts[-1].steps) < 8)
        ):
            part = merge([parts.pop(), part], window)
        elif window > 1:
            part = merge([part], window)
        parts.append(part)


def _size(parts: list[History]) -> int:
    return sum(part._nbytes for part in parts)
