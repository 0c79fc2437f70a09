"""Which step is open, and which sites record in it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from ..data.sites import Site
from ..hooks.intervals import Intervals
from ..kernels.whole import Call


@dataclasses.dataclass
class Switch:
    on: bool = True


@dataclasses.dataclass(eq=False)
class Gate:
    """See `hooks.listener.Gate`."""

    interval: int
    in_graphs: Switch | None
    is_capturing: Callable[[], bool]
    is_due: bool = False
    """Whether the open step is one of its steps. In a pause it is then still not on."""
    on: bool = False
    awake: bool = False
    is_paused: bool = False
    has_recorded: bool = False
    """Whether one of its steps has ended."""

    def wanted(self) -> bool:
        """A graph must hold the kernels even if it is captured in a step that is skipped, and they
        must have been loaded in a step before it.
        """
        return self.on or (self.awake and (not self.has_recorded or self.is_capturing()))


@dataclasses.dataclass(frozen=True)
class Moment:
    """All that the gates depend on."""

    step: int = 0
    is_paused: bool = False
    can_capture: bool = False
    """Whether a graph may be captured or warmed up in any step, so that hooks must stay awake."""
    is_asleep: bool = False
    """Whether hooks do nothing at all."""
    all_in: range = range(0)
    """Steps in which every site records, whatever its interval."""

    def is_due(self, interval: int) -> bool:
        return self.step % interval == 0 or self.step in self.all_in

    def is_on(self, interval: int) -> bool:
        return self.is_due(interval) and not (self.is_paused or self.is_asleep)


class Schedule:
    def __init__(self, intervals: Intervals) -> None:
        self.now = Moment()
        self.is_capturing: Callable[[], bool] = lambda: False
        self.gates: dict[int, Gate] = {}
        self.any_gate = Gate(0, None, lambda: self.is_capturing())
        self._intervals = intervals
        self.can_sharpen = intervals.is_automatic
        # All intervals share one switch, so that compiled code has no more than two variants.
        self._in_graphs = Switch() if intervals.skips_in_graphs else None
        self.named_in_graphs = self._in_graphs if intervals.skips_all_named else None

    @property
    def step(self) -> int:
        return self.now.step

    def gate(self, site: Site) -> Gate:
        interval = self._intervals.of(site)
        if interval not in self.gates:
            in_graphs = self._in_graphs if interval > 1 else None
            gate = Gate(interval, in_graphs, self.any_gate.is_capturing)
            vars(gate).update(_state(gate, self.now, False))
            self.gates.setdefault(interval, gate)
            for function, *arguments in self.going_to(self.now, False):
                function(*arguments)
        return self.gates[interval]

    def going_to(self, moment: Moment, ends_step: bool) -> list[Call]:
        states = {gate: _state(gate, moment, ends_step) for gate in list(self.gates.values())}
        calls: list[Call] = [(vars(gate).update, state) for gate, state in states.items()]
        either = {key: any(state[key] for state in states.values()) for key in ("on", "awake")}
        either["has_recorded"] = all(state["has_recorded"] for state in states.values())
        calls += [(vars(self.any_gate).update, either), (setattr, self, "now", moment)]
        if self._in_graphs:
            rare = [state for gate, state in states.items() if gate.in_graphs]
            is_needed = any(state["is_due"] or not state["has_recorded"] for state in rare)
            calls.append((setattr, self._in_graphs, "on", is_needed or not rare))
        return calls


def _state(gate: Gate, moment: Moment, ends_step: bool) -> dict[str, Any]:
    on = moment.is_on(gate.interval)
    has_recorded = gate.has_recorded or (ends_step and gate.is_due)
    return {
        "is_due": moment.is_due(gate.interval),
        "on": on,
        "awake": (on or moment.can_capture or not has_recorded) and not moment.is_asleep,
        "is_paused": moment.is_paused,
        "has_recorded": has_recorded,
    }
